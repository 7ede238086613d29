"""Each part of AutoAttack against pyautoattack, on a small nonlinear model."""

import jax.numpy as jnp
import numpy as np
import pytest

import a3jax

torch = pytest.importorskip("torch", reason="needs the oracle extra")
pytest.importorskip("pyautoattack", reason="needs the oracle extra")

from experiments import compare_oracle  # noqa: E402


@pytest.mark.parametrize(("norm", "eps"), [("Linf", 0.015), ("L2", 0.07), ("L1", 0.22)])
@pytest.mark.parametrize("part", ["apgd-ce", "apgd-dlr", "fab", "fab-t"])
def test_breaks_what_the_oracle_breaks(norm, eps, part):
    rng = np.random.default_rng(0)
    first, second = rng.normal(size=(48, 32)).astype("f"), rng.normal(size=(32, 10)).astype("f")
    images = rng.random((60, 4, 4, 3), "f")

    def model(x):
        return jnp.abs((x.reshape(len(x), -1) - 0.5) @ first) @ (second - second.mean(0))

    class Twin(torch.nn.Module):
        def forward(self, x):
            hidden = (x.permute(0, 2, 3, 1).flatten(1) - 0.5) @ torch.tensor(first)
            return hidden.abs() @ torch.tensor(second - second.mean(0))

    labels = np.asarray(model(images)).argmax(1)
    ours = a3jax.evaluate(model, images, labels, norm, eps, part, progress=False).robust
    theirs = compare_oracle.oracle_robust(Twin(), images, labels, norm, eps, part)
    assert 10 < theirs.sum() < 50
    # Random starts differ, so a local optimum may go either way.
    assert np.sum(ours & ~theirs) <= (2 if part.startswith("apgd") else 0)
