"""Each part of AutoAttack against pyautoattack, on a small nonlinear model."""

import jax.numpy as jnp
import numpy as np
import pytest

import a3jax
from a3jax import attacks

torch = pytest.importorskip("torch", reason="needs the oracle extra")
pyautoattack = pytest.importorskip("pyautoattack", reason="needs the oracle extra")

pytestmark = pytest.mark.usefixtures("wide_batches")

RADII = {"Linf": 0.015, "L2": 0.07, "L1": 0.22}


class Twins(torch.nn.Module):
    """One network in both libraries, with images that it labels itself."""

    def __init__(self, norm, eps, count=60, side=4):
        super().__init__()
        rng = np.random.default_rng(0)
        self.first, second = (
            rng.normal(size=(3 * side**2, 32)).astype("f"),
            rng.normal(size=(32, 10)).astype("f"),
        )
        self.second, self.norm, self.eps = second - second.mean(0), norm, eps
        self.images = rng.random((count, side, side, 3), "f")
        self.labels = np.array(self.in_jax(self.images)).argmax(1)

    def in_jax(self, x):
        return jnp.abs((x.reshape(len(x), -1) - 0.5) @ self.first) @ self.second

    def forward(self, x):
        hidden = (x.permute(0, 2, 3, 1).flatten(1) - 0.5) @ torch.tensor(self.first)
        return hidden.abs() @ torch.tensor(self.second)

    def withstand_ours(self, attack):
        problem = self.in_jax, self.images, self.labels, self.norm, self.eps
        return a3jax.evaluate(*problem, attack, progress=False).robust

    def withstand_theirs(self, part, queries=5000):
        """With standard settings and one restart."""
        oracle = pyautoattack.AutoAttack(self, norm=self.norm, eps=self.eps, seed=0, version="standard")
        oracle.attacks_to_run, oracle.verbose = [part], False
        oracle.apgd.n_restarts, oracle.apgd_targeted.n_target_classes = 1, 9
        oracle.square.n_queries = queries
        inputs, labels = torch.tensor(self.images).permute(0, 3, 1, 2).contiguous(), torch.tensor(self.labels)
        adversarial, _ = oracle.run_standard_evaluation(inputs, labels)
        return (self(adversarial).argmax(1) == labels).numpy()


@pytest.mark.parametrize(
    ("part", "norm"),
    [
        *(("apgd-ce", norm) for norm in RADII),
        ("apgd-dlr", "L2"),
        ("fab", "L2"),
        ("fab", "L1"),
        ("fab-t", "Linf"),
    ],
)
def test_breaks_what_the_oracle_breaks(norm, part):
    twins = Twins(norm, RADII[norm])
    ours, theirs = twins.withstand_ours(part), twins.withstand_theirs(part)
    assert 10 < theirs.sum() < 50
    # Random starts differ, so a local optimum may go either way.
    assert np.sum(ours & ~theirs) <= (2 if part.startswith("apgd") else 0)


@pytest.mark.parametrize(("norm", "eps", "count"), [("Linf", 0.03, 1000), ("L1", 0.4, 500)])
def test_targeted_apgd_breaks_what_the_oracle_breaks_and_a_weaker_one_does_not(norm, eps, count):
    # Most images fall to one step at one target, so it takes many to tell a sound attack from a weak one.
    twins = Twins(norm, eps, count)
    theirs = twins.withstand_theirs("apgd-t")
    full, *weaker = (
        np.sum(twins.withstand_ours(attack) & ~theirs)
        for attack in ("apgd-t", attacks.apgd_targeted(steps=3), attacks.apgd_targeted(targets=1))
    )
    assert full <= 8 < min(weaker)


@pytest.mark.parametrize(("norm", "eps"), [("Linf", 0.015), ("L2", 0.3), ("L1", 1.4)])
def test_square_breaks_as_many_as_the_oracle_with_as_many_queries(norm, eps):
    # The oracle's first tiles need a side of at least five.
    twins = Twins(norm, eps, count=200, side=15)
    ours, theirs = twins.withstand_ours(attacks.square(200)), twins.withstand_theirs("square", queries=200)
    assert 40 < theirs.sum() < 170
    # The draws differ, so only the counts can agree. Their gap varies by about three between seeds.
    assert ours.sum() <= theirs.sum() + 8 < twins.withstand_ours(attacks.square(40)).sum()
