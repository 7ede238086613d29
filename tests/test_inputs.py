"""Arguments as users really pass them: each gets the right answer or a refusal that names the cause."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import a3jax
from a3jax import demo
from tests.linear import QUICK, Linear, apply, assert_witnesses, codes

pytestmark = pytest.mark.usefixtures("wide_batches")


def read_only_map(images, folder):
    np.save(folder / "images.npy", images)
    return np.load(folder / "images.npy", mmap_mode="r")


@pytest.mark.parametrize(
    "convert",
    [
        lambda x, _: np.round(x * 255).astype(np.uint8),
        lambda x, _: x.astype(np.float64),
        lambda x, _: x.reshape(len(x), -1),
        lambda x, _: jnp.asarray(x),
        lambda x, _: np.asfortranarray(x),
        read_only_map,
    ],
    ids=["uint8", "float64", "flat", "jax", "fortran", "memory-map"],
)
def test_images_in_any_form(linear, convert, tmp_path):
    images = convert(linear.images, tmp_path)
    before = np.array(images)
    report = linear.evaluate(images=images, attack=QUICK)
    linear.assert_exact(report)
    assert_witnesses(report, linear.images.reshape(images.shape), linear.logits)
    np.testing.assert_array_equal(images, before)


@pytest.mark.parametrize(
    "convert",
    [lambda y: np.eye(10)[y], lambda y: y[:, None], lambda y: y.astype(float), np.uint8, list, jnp.asarray],
    ids=["one-hot", "column", "floats", "uint8", "list", "jax"],
)
def test_labels_in_any_form(linear, convert):
    linear.assert_exact(linear.evaluate(labels=convert(linear.labels), attack=QUICK))


def replaced(array, index, value):
    array = array.astype(type(value))
    array[index] = value
    return array


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, y: {"images": (x - 0.5) * 4}, r"from -2 to 2\. .*standardised.*inside the model"),
        (lambda x, y: {"images": x * 255}, r"from 0 to 255\. Divide them by 255"),
        (lambda x, y: {"images": x * 1.00001}, "np.clip"),
        (lambda x, y: {"images": (x * 255).astype(int)}, "int64"),
        (lambda x, y: {"images": x.transpose(0, 3, 1, 2)}, "NCHW"),
        (lambda x, y: {"images": replaced(x, (17, 1, 2, 0), np.nan)}, r"Image 17 holds nan at \(1, 2, 0\)"),
        (lambda x, y: {"images": x[:0], "labels": y[:0]}, "no images"),
        (lambda x, y: {"images": x[:59]}, "59 images and 60 labels"),
        (lambda x, y: {"images": iter(x)}, "Pass a NumPy or JAX array"),
        (lambda x, y: {"images": [x[0], x[1, 1:]]}, "one array"),
        (lambda x, y: {"labels": replaced(y, 7, 10)}, "index 7 is 10.* 10 classes"),
        (lambda x, y: {"labels": replaced(y, 7, -1)}, "index 7 is -1"),
        (lambda x, y: {"labels": replaced(y, 7, 2.5)}, "index 7 is 2.5"),
        (lambda x, y: {"labels": replaced(y, 7, np.nan)}, "index 7 is nan"),
        (lambda x, y: {"labels": np.eye(10)[y] * 0.9 + 0.01}, "not one-hot"),
        (lambda x, y: {"labels": y.astype(str)}, "class numbers"),
        (lambda x, y: {"eps": 8}, "8/255"),
        (lambda x, y: {"eps": -0.1}, "negative"),
        (lambda x, y: {"eps": np.nan}, "finite"),
        (lambda x, y: {"eps": "8/255"}, "one number"),
        (lambda x, y: {"norm": "L3", "eps": 0.1}, "Linf, L2, L1"),
        (lambda x, y: {"attack": "auto-attack"}, "Did you mean 'autoattack'"),
        (lambda x, y: {"attack": []}, "attack must be"),
        (lambda x, y: {"attack": "a3", "norm": "L1"}, "not defined for L1"),
        (lambda x, y: {"attack": a3jax.attacks.pgd(steps=0)}, "PGD steps"),
        (lambda x, y: {"batch_size": 0}, "batch size"),
        (lambda x, y: {"seed": 1.5}, "seed"),
        (lambda x, y: {"model": {"w": 1}}, "can't be called"),
        (lambda x, y: {"model": linen.Dense(10)}, r"Classifier\(module.apply"),
        (lambda x, y: {"model": lambda x: (x.sum((1, 2)), None)}, "returns a tuple"),
        (lambda x, y: {"model": lambda x: x.sum((1, 2, 3))}, "the model has 2 classes"),
        (lambda x, y: {"model": lambda x: x.reshape(4, 48)}, "fixed batch size"),
        (lambda x, y: {"model": lambda x: x}, "logits shaped"),
        (lambda x, y: {"model": lambda x: np.asarray(x).sum((1, 2))}, "jax.numpy in place of NumPy"),
        (lambda x, y: {"model": lambda x: jnp.full((len(x), 10), jnp.nan)}, "NaN for every"),
    ],
)
def test_refusals(linear, change, message):
    with pytest.raises(a3jax.InputError, match=message):
        linear.evaluate(**change(linear.images, linear.labels))


def test_eps_has_no_default(linear):
    with pytest.raises(ValueError, match="No eps"):
        a3jax.evaluate(linear.model, linear.images, linear.labels)


def test_layouts_for_a_convolutional_model():
    images, labels = (array[:4] for array in demo.load_digits())
    model, options = demo.load_model(), {"eps": 0.0, "progress": False}
    with pytest.raises(a3jax.InputError, match=r"NCHW.*transpose\(0, 2, 3, 1\)"):
        a3jax.evaluate(model, images.transpose(0, 3, 1, 2), labels, **options)
    with pytest.raises(a3jax.InputError, match="the model takes NCHW"):
        a3jax.evaluate(lambda x: model(x.transpose(0, 2, 3, 1)), images, labels, **options)
    report = a3jax.evaluate(model, images[..., 0], labels, **options)
    assert (report.clean_accuracy, report.adversarial.shape) == (1, (4, 28, 28))


def test_channels_first_is_fine_when_the_model_is_too():
    linear = Linear.make(shape=(3, 4, 4))
    linear.assert_exact(linear.evaluate(attack=QUICK))


@pytest.mark.parametrize("attack", [None, "a3", "autoattack", "autoattack-plus"])
def test_degenerate_evaluations_give_valid_reports(linear, attack):
    untouched = linear.evaluate(eps=0, attack=attack)
    assert untouched.robust_accuracy == untouched.clean_accuracy == 0.9

    hopeless = linear.evaluate(labels=linear.logits(linear.images).argmin(1), attack=attack)
    assert (hopeless.clean_accuracy, hopeless.robust_interval[0], codes(hopeless)) == (0, 0, {"near-chance"})

    flattened = linear.evaluate(eps=0.9, attack=attack)
    assert (flattened.robust_count, flattened.findings) == (0, [])
    assert_witnesses(flattened, linear.images, linear.logits)


def test_one_image(linear):
    eps = linear.half_eps("Linf")
    for index in range(4):
        one = Linear(linear.params, linear.images[index : index + 1], linear.labels[index : index + 1])
        one.assert_exact(one.evaluate(eps=eps))


def test_a_radius_that_covers_the_box_is_flagged(linear):
    assert codes(linear.evaluate(norm="L2", eps=128, attack=QUICK)) == {"eps-covers-everything"}


@pytest.mark.parametrize(("side", "expected"), [(1, set()), (4, {"eps-covers-everything"})])
def test_an_unlimited_change_within_a_mask_is_not_flagged(linear, side, expected):
    mask = np.zeros((4, 4, 1), bool)
    mask[:side, :side] = True
    report = linear.evaluate(eps=1, mask=mask, attack=QUICK)
    np.testing.assert_array_equal(report.robust, linear.worst_margins("Linf", 1, mask=mask) < 0)
    assert codes(report) == expected


def test_plain_functions_linen_and_params_with_other_leaves(linear):
    variables = {"params": {"kernel": linear.params["w"], "bias": linear.params["b"]}}
    models = [
        lambda x: apply(linear.params, x),
        jax.jit(lambda x: apply(linear.params, x)),
        a3jax.Classifier(lambda v, x: linen.Dense(10).apply(v, x.reshape(len(x), -1)), variables),
        a3jax.Classifier(lambda p, x: p["call"](p, x), {**linear.params, "call": apply, "name": "mine"}),
    ]
    for model in models:
        linear.assert_exact(linear.evaluate(model, attack=QUICK))


class TrainingNet(nnx.Module):
    def __init__(self, params):
        rngs = nnx.Rngs(0)
        self.norm, self.dropout = nnx.BatchNorm(48, epsilon=0.0, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
        self.w, self.b = nnx.Param(jnp.asarray(params["w"])), nnx.Param(jnp.asarray(params["b"]))

    def __call__(self, x):
        return self.dropout(self.norm(x.reshape(len(x), -1))) @ self.w[...] + self.b[...]


def test_an_nnx_module_in_training_mode_is_evaluated_in_inference_mode_and_left_alone(linear):
    module = TrainingNet(linear.params)
    report = linear.evaluate(module, attack=QUICK)
    linear.assert_exact(report)
    assert report.findings == []
    assert not module.dropout.deterministic
    assert not module.norm.use_running_average
    assert not module.norm.mean[...].any()
    np.testing.assert_array_equal(module(linear.images), TrainingNet(linear.params)(linear.images))

    with pytest.raises(a3jax.InputError, match="inference mode"):
        linear.evaluate(lambda x: module(x), attack=QUICK)


def test_a_bfloat16_model_gets_float32_witnesses(linear):
    def model(images):
        return apply(jax.tree.map(jnp.bfloat16, linear.params), images.astype(jnp.bfloat16))

    report = linear.evaluate(model, attack=QUICK)
    assert_witnesses(report, linear.images, jax.jit(model))
    assert abs(report.robust_count - linear.exact("Linf", report.eps).sum()) <= 3


def test_jax_settings_change_nothing(linear):
    expected = linear.evaluate(attack=QUICK)
    with jax.enable_x64(True), jax.default_prng_impl("rbg"):
        report = linear.evaluate(attack=[QUICK, attacks_of_every_kernel()])
    np.testing.assert_array_equal(report.adversarial, expected.adversarial)


def test_minimal_distances_are_found_in_64_bit_mode(linear):
    with jax.enable_x64(True):
        found = a3jax.minimal_distances(linear.model, linear.images, linear.labels, progress=False)
    np.testing.assert_allclose(found.distances, linear.minimal_distances("L2"), rtol=2e-4, atol=1e-4)


def attacks_of_every_kernel():
    attacks = a3jax.attacks
    return [
        attacks.odi(2, 1),
        attacks.apgd_ce(2),
        attacks.fab(2),
        attacks.square(2),
        attacks.A3Plus(budget=20),
    ]
