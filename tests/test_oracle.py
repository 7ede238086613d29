"""Each part of AutoAttack against pyautoattack, on a small nonlinear model."""

import jax.numpy as jnp
import numpy as np
import pytest

import a3jax

torch = pytest.importorskip("torch", reason="needs the oracle extra")
pytest.importorskip("pyautoattack", reason="needs the oracle extra")

from experiments import compare_oracle  # noqa: E402

pytestmark = pytest.mark.usefixtures("wide_batches")


RADII = {"Linf": 0.015, "L2": 0.07, "L1": 0.22}


def robust_on_both_sides(attack, norm, eps, count=60, side=4, **oracle_options):
    rng = np.random.default_rng(0)
    first, second = rng.normal(size=(3 * side**2, 32)).astype("f"), rng.normal(size=(32, 10)).astype("f")
    images = rng.random((count, side, side, 3), "f")

    def model(x):
        return jnp.abs((x.reshape(len(x), -1) - 0.5) @ first) @ (second - second.mean(0))

    class Twin(torch.nn.Module):
        def forward(self, x):
            hidden = (x.permute(0, 2, 3, 1).flatten(1) - 0.5) @ torch.tensor(first)
            return hidden.abs() @ torch.tensor(second - second.mean(0))

    problem = images, np.asarray(model(images)).argmax(1), norm, eps
    ours = a3jax.evaluate(model, *problem, attack, progress=False)
    return ours.robust, compare_oracle.oracle_robust(Twin(), *problem, ours.attack, **oracle_options)


@pytest.mark.parametrize(
    ("part", "norm"),
    [
        *(("apgd-ce", norm) for norm in RADII),
        ("apgd-dlr", "L2"),
        ("apgd-t", "Linf"),
        ("apgd-t", "L1"),
        ("fab", "L2"),
        ("fab", "L1"),
        ("fab-t", "Linf"),
    ],
)
def test_breaks_what_the_oracle_breaks(norm, part):
    ours, theirs = robust_on_both_sides(part, norm, RADII[norm])
    assert 10 < theirs.sum() < 50
    # Random starts differ, so a local optimum may go either way.
    assert np.sum(ours & ~theirs) <= (2 if part.startswith("apgd") else 0)


@pytest.mark.parametrize(("norm", "eps"), [("Linf", 0.015), ("L2", 0.3), ("L1", 1.4)])
def test_square_breaks_as_many_as_the_oracle_with_as_many_queries(norm, eps):
    # The oracle's first tiles need a side of at least five.
    ours, theirs = robust_on_both_sides(a3jax.attacks.square(200), norm, eps, count=200, side=15, queries=200)
    assert 40 < theirs.sum() < 170
    # The draws differ, so only the counts can agree. Their gap varies by about three between seeds.
    assert ours.sum() <= theirs.sum() + 8
