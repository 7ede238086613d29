"""The examples of docs/extending.md, and the messages for mistakes in a user's own code."""

import dataclasses
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import a3jax
from a3jax import InputError, attacks, kernels
from tests.linear import Linear
from tests.test_conditions import MASK

pytestmark = pytest.mark.usefixtures("wide_batches")

PAGE = (Path(__file__).parents[1] / "docs/extending.md").read_text(encoding="utf-8")
EXAMPLES = re.findall(r"```python\n(.*?)```", PAGE, re.S)


@pytest.fixture(scope="module")
def page():
    exec("\n".join(EXAMPLES), names := {"__name__": __name__})
    return names


def perturb(linear, **options):
    arguments = linear.model, linear.images, linear.labels, jax.random.key(0)
    return jax.jit(lambda: a3jax.perturb(*arguments, **options))()


def test_the_examples_use_public_names_and_each_adaptation_pays(page):
    assert set(re.findall(r"(?:from|import) (a3jax\S*)", PAGE)) == {"a3jax"}
    for module, name in re.findall(r"\b(a3jax|attacks|kernels)\.(\w+)", "".join(EXAMPLES)):
        assert name in page[module].__all__
    assert len(EXAMPLES[1].splitlines()) < 30
    robust = {name: report.robust_count for name, report in page.items() if isinstance(report, a3jax.Report)}
    assert robust["loss_report"] < robust["plain_report"]
    assert robust["bpda_report"] < robust["fooled"]
    assert max(robust["momentum_report"], robust["schedule_report"]) <= robust["loss_report"] + 1
    assert robust["shadow_report"] < page["shadow_report"].clean_count


def test_a_users_kernel_loss_and_threat_reach_the_closed_form_with_a_mask(page, tmp_path):
    linear, temperature = Linear.make(classes=2), 1.0
    slopes = (linear.params["w"] @ [-1, 1]).reshape(4, 4, 3) * (1 - 2 * linear.labels)[:, None, None, None]
    gains = np.maximum(-slopes, 0) * np.minimum(linear.images, 0.2) * MASK
    exact = linear.worst_margins("Linf", 0) + gains.sum(axis=(1, 2, 3)) < 0

    def gap(logits, label):
        return (logits[1 - label] - logits[label]) / temperature

    attack = attacks.Restarts("mine", page["Momentum"](steps=1, loss=gap))
    options = {"norm": page["Shadow"], "eps": 0.2, "attack": attack, "mask": MASK}
    report = linear.evaluate(**options, out_dir=tmp_path)
    assert 5 < exact.sum() < 50
    np.testing.assert_array_equal(report.robust, exact)
    assert a3jax.verify(tmp_path, linear.model)
    assert not report.is_standard
    np.testing.assert_array_equal(perturb(linear, **options).broken, ~exact)

    assert "0x" not in report.attack_settings
    assert linear.evaluate(**options, out_dir=tmp_path).seconds == report.seconds
    temperature = 2.0
    with pytest.raises(InputError, match="differs in attack_settings"):
        linear.evaluate(**options, out_dir=tmp_path)


def test_the_default_attack_is_exact_under_a_users_threat(page, linear):
    report = linear.evaluate(norm="shadow", eps=0.06, budget=100)
    exact = linear.worst_margins("Linf", 0.06, bounds=(0, linear.images)) < 0
    assert 5 < exact.sum() < 50
    np.testing.assert_array_equal(report.robust, exact)


def kernel_with(decorate=kernels.traced_fields, **changes):
    methods = {
        "passes": lambda self, classes: [True, False],
        "init": lambda self, threat, task, start, key: (kernels.Query(start, task.aim()), jnp.float32(0)),
        "step": lambda self, threat, task, query, state, reply, index: (query, state),
    }
    return decorate(type("Mine", (kernels.Kernel,), {"__module__": __name__} | methods | changes))()


def test_a_kernel_may_keep_a_random_key_in_its_state(linear):
    def step(self, threat, task, query, key, reply, index):
        key, draw = jax.random.split(key)
        return query._replace(point=task.clean + jax.random.normal(draw, task.clean.shape)), key

    def init(self, threat, task, start, key):
        return kernels.Query(start, task.aim()), key

    few, many = (
        linear.evaluate(attack=attacks.Restarts("mine", kernel_with(init=init, step=step, passes=passes)))
        for passes in (lambda *_: [False] * 2, lambda *_: [False] * 30)
    )
    assert np.mean((many.best_margin > few.best_margin + 1e-4)[many.robust]) > 0.8


def test_a_kernel_that_forgets_to_project_is_projected():
    def step(self, threat, task, query, state, reply, index):
        return query._replace(point=query.point + 9 * jnp.sign(reply.gradient)), state

    linear, careless = (
        Linear.make(classes=2),
        kernels.traced_fields(type("Careless", (kernels.Pgd,), {"step": step})),
    )
    linear.assert_exact(linear.evaluate(attack=attacks.Restarts("mine", careless(1))))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"decorate": lambda cls: cls}, "needs the decorator"),
        ({"__annotations__": {"mode": str}, "mode": "fast"}, "Mine.mode must be a number"),
        ({"__annotations__": {"loss": str}, "loss": "hinge"}, "'hinge' is unknown"),
        ({"passes": lambda self, classes: 10}, "list of booleans"),
        ({"passes": kernels.Kernel.passes}, "would never be called"),
        ({"init": lambda self, threat, task, start, key: start}, r"Mine.init must return \(Query"),
        ({"init": lambda s, threat, task, start, key: (kernels.Query(start, "margin"), None)}, "task.aim"),
        (
            {"step": lambda s, t, task, query, *_: (query._replace(point=query.point[0]), 0.0)},
            "gives the point",
        ),
        ({"step": lambda s, t, task, query, *_: (query, query.point)}, r"state float32\[4, 4, 3\]"),
        (
            {"step": lambda s, t, k, query, state, reply, i: (query, state) if reply.loss > 0 else 0},
            "jnp.where in place",
        ),
        ({"step": lambda s, t, task, *_: jnp.zeros(task.label)}, "class constant"),
    ],
)
def test_a_mistake_in_a_kernel_is_named(linear, changes, cause):
    attack = attacks.Restarts("mine", kernel_with(**changes))
    with pytest.raises(InputError, match=cause):
        linear.evaluate(attack=attack)
    with pytest.raises(InputError, match=cause):
        perturb(linear, eps=0.1, attack=attack)


def test_mistakes_in_a_threat_a_loss_or_a_schedule_are_named(linear):
    class Flat(a3jax.Threat):
        name = "flat"
        length = staticmethod(jnp.abs)

    class Unsummed(Flat):
        name = "unsummed"
        project = staticmethod(jnp.minimum)

    @dataclasses.dataclass(frozen=True)
    class Masked(attacks.Attack):
        name: str = "masked"

        def rounds(self, ledger):
            yield attacks.Round(self.name, 0, "", (attacks.Tries(ledger.best_margin < 0, (kernels.Pgd(),)),))

    mistakes = {
        "Flat must define project": {"norm": Flat},
        "Unsummed.length must return one number": {"norm": Unsummed},
        "must return a scalar": {"attack": attacks.apgd(loss=lambda logits, label: logits)},
        "np.flatnonzero": {"attack": Masked()},
    }
    for cause, options in mistakes.items():
        with pytest.raises(InputError, match=cause):
            linear.evaluate(eps=0.1, **options)
    with pytest.raises(InputError, match="taken by a built-in"):
        type("Mine", (a3jax.Threat,), {"name": "l2"})
