"""Attack policies, read off a ledger without running a model."""

import itertools

import numpy as np
import pytest

import a3jax
from a3jax import attacks, kernels
from a3jax.attacks import adi
from a3jax.attacks.osd import Keep
from a3jax.core.threat import L1, L2, Linf
from a3jax.engine.ledger import Ledger, Problem
from a3jax.engine.model import Verdict
from a3jax.engine.rounds import cost_of
from a3jax.kernels import Bias

pytestmark = pytest.mark.usefixtures("wide_batches")


def make_ledger(n=10_000, classes=10, threat=None, survivors=None):
    logits, labels = np.zeros((n, classes), np.float32), np.zeros(n, np.int32)
    correct = (np.arange(n) < (n if survivors is None else survivors)).astype(float)
    return Ledger(Problem(threat or Linf(0.1), n, classes), labels, Verdict(logits, labels, correct), logits)


def table(rounds, survivors=10_000):
    """Rows of (share, ODI steps, attack steps, restarts), one for each stage."""
    rows = []
    for _, group in itertools.groupby((r for r in rounds if r.stage != "corner"), lambda r: r.stage):
        first, *rest = group
        odi_steps = first.kernels[1].steps if len(first.kernels) == 3 else 0
        rows.append((len(first.ids) / survivors, odi_steps, first.kernels[-1].steps, 1 + len(rest)))
    return [list(column) for column in zip(*rows, strict=True)]


def biases(rounds):
    return [r.kernels[1].bias for r in rounds if len(r.kernels) == 3]


def fell(ledger, ids, restart, direction=(0, 0), to_odi=False):
    ledger.correct[ids], ledger.fell_to[ids], ledger.fell_in_restart[ids] = 0, "a3", restart
    ledger.fell_with_direction[ids], ledger.fell_to_odi_steps[ids] = direction, to_odi


def after_stage_1(ledger, **how):
    """A3's rounds, when 500 images fall in stage 1."""
    rounds = attacks.A3().rounds(ledger)
    opening = list(itertools.islice(rounds, 3))
    fell(ledger, np.arange(how.pop("count", 500)), opening[-1].restart, **how)
    return opening + list(rounds)


def test_released_schedule():
    assert table(attacks.A3().rounds(make_ledger())) == [
        [1, 1, 1, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2, 0.1, 0.1, 0.065, 0.03],
        [0, *[7] * 12],
        [8, 15, 15, 32, 37, 37, 42, 47, 52, 57, 57, 62, 67],
        [*[1] * 10, 4, 4, 50],
    ]


def test_released_schedule_costs_what_was_published():
    # 3.14M backward passes on a model with 9,271 robust images.
    for attack in (attacks.A3(), attacks.PaperA3()):
        assert attack.cost(make_ledger().problem, 9271).backward == pytest.approx(3.14e6, rel=0.02)


@pytest.mark.parametrize("name", sorted(set(attacks.ATTACKS) - {"a3-plus"}))
@pytest.mark.parametrize("classes", [3, 10, 1000])
def test_a_declared_cost_is_that_of_the_rounds_when_nothing_falls(name, classes):
    ledger = make_ledger(n=400, classes=classes, survivors=300)
    for part in attacks.ATTACKS[name].parts(ledger.problem):
        rounds = list(part.rounds(ledger))
        gradients = (len(r.ids) * cost_of(r.kernels, classes).backward for r in rounds)
        assert part.cost(ledger.problem, 300).backward == sum(gradients)
        assert set(map(type, part.kernels(ledger.problem))) <= {type(k) for r in rounds for k in r.kernels}


def test_masked_branch_starts_when_odi_steps_break_five_percent():
    assert table(after_stage_1(make_ledger(), to_odi=True, count=499), 9501)[0][3] == pytest.approx(
        0.7, abs=1e-3
    )
    rounds = after_stage_1(make_ledger(), to_odi=True)
    assert [column[3:] for column in table(rounds, 9500)] == [
        [1, 1, 1, 1, 1, 1, 1, 0.8, 0.5, 0.5],
        [10, 15, 15, *[10] * 7],
        [15, 20, 25, 20, 25, 28, 30, 35, 45, 55],
        [10, 1, 1, 1, 1, 1, 1, 5, 5, 20],
    ]
    drawn = biases(rounds)
    assert drawn[2] == Bias(-0.1, 0.5, (3, 0), (0.8, 0))
    assert (drawn[-1].true_low, drawn[-1].true_high, drawn[-1].weights) == (0, 0, (0.8, 0))


def test_directions_follow_the_observed_signs_and_cycle_through_ranks():
    drawn = biases(after_stage_1(make_ledger(), direction=(0.3, -0.2)))
    assert drawn[0] == Bias()
    assert drawn[1] == Bias(-0.1, 0.5, (2, 0), (-0.8, 0))
    assert [bias.ranks[0] for bias in drawn[1:11]] == [2, 3, 4, 5, 6, 7, 8, 9, 1, 2]
    assert drawn[10] == Bias(-0.8, 0.1, (2, 3), (-0.8, 0.8))
    assert biases(attacks.A3().rounds(make_ledger()))[1] == Bias(-0.5, 0.1, (2, 0), (0.8, 0))


def test_many_classes_ignore_the_signs_and_scale_the_bias():
    drawn = biases(after_stage_1(make_ledger(classes=100), direction=(0.3, -0.2)))
    assert drawn[1] == Bias(-5, 1, (2, 0), (8, 0))
    assert max(bias.ranks[0] for bias in drawn) == 14

    rounds = list(attacks.A3().rounds(make_ledger(n=200, classes=1000)))
    _, _, steps, restarts = table(rounds)
    assert (steps[0], steps[-1], restarts[0], restarts[-2], restarts[-1]) == (18, 77, 2, 5, 32)
    assert max(bias.ranks[0] for bias in biases(rounds)) == 20


def test_few_survivors_are_all_kept_and_get_ten_more_restarts():
    shares, _, _, restarts = table(attacks.A3().rounds(make_ledger(survivors=999)), 999)
    assert set(shares) == {1}
    assert restarts == [*[11] * 10, 14, 14, 60]


def test_restarts_shrink_once_the_gradients_are_spent():
    ledger = make_ledger()
    rounds = attacks.A3().rounds(ledger)
    assert list(itertools.islice(rounds, 6))[-1].kernels[-1].steps == 37
    ledger.meter.charge(attacks.Passes(0, 1000 * len(ledger)))
    assert {r.kernels[-1].steps for r in rounds} == {15}


def test_only_linf_looks_at_a_corner():
    assert next(attacks.A3().rounds(make_ledger())).kernels == [kernels.RandomCorner()]
    assert next(attacks.A3().rounds(make_ledger(threat=L2(1.0)))).stage == "stage 0/12"


def test_paper_schedule():
    shares, odi_steps, steps, _ = table(attacks.PaperA3().rounds(make_ledger()))
    assert shares[:13] == [1, 0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2, 0.1, 0.065, 0.03, 0.03]
    assert steps[:7] == [25, 30, 35, 40, 45, 50, 50]
    assert set(odi_steps) == {7}


def test_osd_ranks_all_survivors_and_keeps_its_floor():
    ledger = make_ledger(n=1000, survivors=800)
    ledger.best_margin = -np.random.default_rng(0).random(1000)
    nearest = np.argsort(-ledger.best_margin[:800])
    assert Keep(0.25, 100).choose(ledger).tolist() == sorted(nearest[:200])
    assert Keep(0.03, 100).choose(ledger).tolist() == sorted(nearest[:100])
    assert len(Keep(0.03, 900).choose(ledger)) == 800


def test_r_adi_reverses_adi():
    ledger = make_ledger()
    assert biases(attacks.adi_pgd().rounds(ledger))[:2] == [Bias(), Bias(-0.5, 0.1, weights=(0.8, 0))]
    assert biases(attacks.r_adi_pgd().rounds(ledger))[:2] == [Bias(), Bias(-0.1, 0.5, weights=(-0.8, 0))]


def test_observer_sums_only_the_named_restart():
    ledger = make_ledger()
    rounds = attacks.A3().rounds(ledger)
    *_, earlier, observed = itertools.islice(rounds, 3)
    fell(ledger, [0, 1], observed.restart, (0.5, -0.5))
    fell(ledger, [2], observed.restart, (-0.9, 0.9))
    fell(ledger, [3, 4, 5], earlier.restart, (-1, 1))
    assert biases([next(rounds)]) == [adi.Signs(1, -1).bias(2)]


@pytest.mark.parametrize("base", [attacks.ifgsm, attacks.pgd, attacks.odi, attacks.mt_pgd, attacks.apgd_ce])
def test_adi_and_osd_combine_with_any_base_attack(linear, base):
    attack = base(steps=20, restarts=5).with_adi(10).with_osd(attacks.Osd(floor=1))
    rounds = list(attack.rounds(make_ledger(n=1000)))
    assert [len(r.ids) for r in rounds] == [1000, 900, 800, 700, 600]
    assert all(r.kernels[1].steps == 10 and type(r.kernels[2]) is type(attack.base) for r in rounds)
    report = linear.evaluate(attack=attack)
    assert report.attack == f"{base().name}+adi+osd"
    assert 0 <= report.robust_count - linear.exact("Linf", report.eps).sum() <= 2


@pytest.mark.parametrize(
    ("version", "threat", "expected"),
    [
        ("standard", Linf(0.1), {"apgd-ce": 1, "apgd-t": 9, "fab-t": 9, "square": 1}),
        ("standard", L1(1.0), {"apgd-ce": 5, "apgd-t": 5, "fab-t": 9, "square": 1}),
        ("plus", L2(1.0), {"apgd-ce": 5, "apgd-dlr": 5, "fab": 5, "square": 1, "apgd-t": 9, "fab-t": 9}),
        ("rand", Linf(0.1), {"apgd-ce": 1, "apgd-dlr": 1}),
    ],
)
def test_autoattack_cascades(version, threat, expected):
    names = [r.attack for r in attacks.AutoAttack(version).rounds(make_ledger(threat=threat))]
    assert [(name, len(list(group))) for name, group in itertools.groupby(names)] == list(expected.items())


@pytest.mark.parametrize("build", [lambda: attacks.pgd(restarts=0), lambda: attacks.Osd((1.5,))])
def test_impossible_settings_are_refused(build):
    with pytest.raises(a3jax.InputError):
        build()
