"""The default attack's strength on real models."""

import numpy as np
import pytest

import a3jax
from a3jax import attacks, demo
from experiments.reference import Setting


def on_digits(attack):
    images, labels = (array[::4] for array in demo.load_digits())
    return a3jax.evaluate(demo.load_model(), images, labels, eps=0.15, attack=attack, progress=False)


@pytest.fixture(scope="module")
def default():
    return on_digits(attacks.A3Plus(budget=10))


def test_it_beats_pgd_at_the_same_cost(default):
    pgd = on_digits(attacks.pgd(20, 1))
    assert default.backward_passes < pgd.backward_passes
    assert default.robust_count < pgd.robust_count


def test_the_secants_of_relus_do_better_than_the_true_gradient(default):
    plain = on_digits(attacks.A3Plus(budget=10, smoothing=False))
    assert default.robust_count < plain.robust_count - 3
    assert np.mean((default.best_margin > plain.best_margin)[default.robust & plain.robust]) > 0.9


def test_the_endgame_breaks_the_nearest_misses(reference_dir):
    # Each of these has been broken, by a margin of about 0.01, and 20-step tries hardly ever get there.
    setting, ids = Setting("cifar10_resnet20_pgd_at", "Linf", "8/255", 10_000), [3772, 4595, 9608]
    images, labels = (array[ids] for array in setting.data())
    report = a3jax.evaluate(setting.load(), images, labels, eps=8 / 255, budget=700, progress=False)
    assert report.robust_count <= 1


def test_it_keeps_up_with_fab_where_l2_gradients_mislead(reference_dir):
    # Here APGD leaves 81 images, and pyautoattack's targeted FAB leaves 9.
    setting = Setting("mnist_madry_tiny", "L2", "1.5", 100)
    assert setting.evaluate().robust_count <= 9
