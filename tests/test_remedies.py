"""Models that a3jax can't take as they are. The code that each refusal suggests is run."""

import textwrap

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.ode import odeint
from PIL import Image

import a3jax
from a3jax.core.images import Images
from a3jax.evaluation.inputs.opening import open_model
from tests.linear import QUICK, suggestions

pytestmark = pytest.mark.usefixtures("wide_batches")


def test_a_model_that_needs_a_second_argument(linear):
    def model(images, train):
        return linear.logits(0 * images if train else images)

    with pytest.raises(a3jax.InputError, match=r"(?s)'train'.*second argument") as refusal:
        linear.evaluate(model)
    linear.assert_exact(linear.evaluate(eval(suggestions(refusal)[0], {"model": model}), attack=QUICK))


def test_a_model_that_calls_pil(linear):
    def preprocess(batch):
        pictures = [Image.fromarray((255 * image).round().astype(np.uint8)) for image in batch]
        return np.float32([np.asarray(picture.convert("RGB")) for picture in pictures]) / 255

    with pytest.raises(a3jax.InputError, match=r"PIL.*pure_callback") as refusal:
        linear.evaluate(lambda x: linear.logits(preprocess(x)))
    names = {"jax": jax, "np": np, "preprocess": preprocess, "network": linear.logits}
    exec(textwrap.dedent(str(refusal.value).partition("pass this:\n")[2]), names)
    eps = np.round(linear.half_eps("Linf") * 255) / 255
    linear.assert_exact(linear.evaluate(names["model"], eps=eps, attack=QUICK))


def test_an_adaptive_solver_over_the_batch(linear):
    def model(images):
        ends = odeint(lambda x, t: jnp.sin(9 * x), images, jnp.float32([0, 1]), rtol=1e-2, atol=1e-2)[-1]
        return linear.logits(ends)

    with pytest.raises(a3jax.InputError, match=r"adaptive ODE solver.*vmap") as refusal:
        linear.evaluate(model)
    mended = eval(suggestions(refusal)[0], {"jax": jax, "model": model})
    assert open_model(mended, Images(linear.images), linear.labels, seed=0).classes == 10


def test_a_model_that_branches_on_its_input(linear):
    with pytest.raises(a3jax.InputError, match=r"branches in Python.*jnp\.where"):
        linear.evaluate(lambda x: linear.logits(x / 255 if x.max() > 1 else x))
