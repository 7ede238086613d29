"""What makes two runs the same one. Other hardware is acted out with another batch size."""

import contextlib
import dataclasses
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import a3jax
from a3jax import InputError, attacks, publish
from a3jax.core.settings import as_data
from a3jax.engine import platform
from a3jax.engine.model import TracedModel
from a3jax.engine.verdict import Verdict
from a3jax.evaluation.identity.code_digest import code_digest
from a3jax.evaluation.identity.model_identity import Predictions
from tests.crashes import assert_keeps, crash_at_step, saved_witnesses
from tests.linear import QUICK, Linear, apply

pytestmark = pytest.mark.usefixtures("wide_batches")

OTHER_MODEL = "differs in the model or its weights"
BLIND = attacks.Restarts("corner", a3jax.kernels.RandomCorner())


@contextlib.contextmanager
def elsewhere(jax_version=None):
    """The program has another hash, and its outputs are rounded differently."""
    outputs = TracedModel._outputs
    other = dataclasses.replace(platform.CPU, verdict_batch=12, batch_range=(32, 32))
    with pytest.MonkeyPatch.context() as patch, platform.acting_as(other):
        patch.setattr(TracedModel, "_outputs", lambda *a, **k: outputs(*a, **k) * np.float32(1 + 2e-6))
        patch.setattr(jax, "__version__", jax_version or jax.__version__)
        yield


def rows(*reports):
    return sum(len(block.rows) for block in publish.table(reports).blocks)


def test_a_run_resumes_on_other_hardware_and_another_jax_but_not_with_another_model(linear, tmp_path):
    unbroken = linear.evaluate(attack=QUICK)
    crash_at_step(linear, tmp_path, 5, attack=QUICK)

    @jax.custom_jvp
    def reversed_slope(x):
        return x

    reversed_slope.defjvp(lambda x, dx: (x[0], -dx[0]))
    other_rule = a3jax.Classifier(lambda params, x: apply(params, reversed_slope(x)), linear.params)
    # It rejects one late image, by putting its second class first.
    gap = np.diff(np.sort(linear.logits(linear.images))[:, -2:]).ravel()
    assert gap.argmin() > 4

    def rejecting(params, x):
        logits = apply(params, x)
        is_unsure = jnp.abs(jnp.diff(jnp.sort(logits)[:, -2:])[:, 0] - gap.min()) < 1e-4
        return jnp.where(is_unsure[:, None] & (logits == logits.max(1, keepdims=True)), -9, logits)

    with elsewhere("99.0"):
        for other in (Linear.make(1).model, other_rule, a3jax.Classifier(rejecting, linear.params)):
            with pytest.raises(InputError, match=OTHER_MODEL):
                linear.evaluate(other, attack=QUICK, out_dir=tmp_path)
        resumed = linear.evaluate(attack=QUICK, out_dir=tmp_path)
        assert a3jax.verify(unbroken, linear.model).same_fingerprint
    assert resumed.model_fingerprint != unbroken.model_fingerprint
    np.testing.assert_array_equal(resumed.adversarial, unbroken.adversarial)
    assert linear.evaluate(attack=QUICK, out_dir=tmp_path).seconds == resumed.seconds
    assert rows(unbroken, a3jax.load_report(tmp_path)) == 1


def test_predictions_from_a_rough_pass_agree_within_its_doubt_and_no_further():
    def predictions(shift, doubt):
        outputs = np.float32([[3, 1, 0], [2, 2.001, -5]]) + np.float32([shift, 0, 0])
        return Predictions.of(Verdict(outputs, outputs.argmax(1), np.ones(2), doubt), randomised=False)

    exact = predictions(0, 0)
    assert [exact.agree(predictions(0.01, doubt), False) for doubt in (0.02, 0.005, 0)] == [
        True,
        False,
        False,
    ]


def test_a_threshold_that_no_clean_image_reaches_makes_another_model_on_any_hardware(linear, tmp_path):
    def model(threshold):
        return a3jax.Classifier(lambda params, x: jnp.maximum(apply(params, x), threshold), linear.params)

    linear.evaluate(model(-90.0), attack=BLIND, out_dir=tmp_path)
    with elsewhere(), pytest.raises(InputError, match=OTHER_MODEL):
        linear.evaluate(model(-80.0), attack=BLIND, out_dir=tmp_path)


@pytest.mark.parametrize("jax_version", [None, "99.0"])
def test_the_noise_of_a_randomised_model_counts_on_any_hardware(linear, tmp_path, jax_version):
    def model(noise):
        def noisy(params, images, key):
            return apply(params, images) + noise * jax.random.normal(key, (len(images), 10))

        return a3jax.Classifier(noisy, linear.params, stochastic=True)

    first = linear.evaluate(model(0.02), attack=BLIND, out_dir=tmp_path)
    with elsewhere(jax_version):
        assert linear.evaluate(model(0.02), attack=BLIND, out_dir=tmp_path).seconds == first.seconds
        with pytest.raises(InputError, match=OTHER_MODEL):
            linear.evaluate(model(0.5), attack=BLIND, out_dir=tmp_path)
        assert rows(first, linear.evaluate(model(0.5), attack=BLIND)) == 2


def test_callbacks_that_give_labels_are_told_apart_by_a_single_late_image(linear, tmp_path):
    swapped = []

    def labels(images):
        classes = linear.logits(np.asarray(images)).argmax(1)
        for image in swapped:
            classes = np.where((images == linear.images[image]).all((1, 2, 3)), (classes + 1) % 10, classes)
        return np.eye(10, dtype=np.float32)[classes]

    def model(x):
        return jax.pure_callback(labels, jax.ShapeDtypeStruct((len(x), 10), np.float32), x)

    crash_at_step(linear, tmp_path / "stopped", 1, model=model, attack=BLIND)
    first = linear.evaluate(model, attack=BLIND, out_dir=tmp_path / "finished")
    with elsewhere():
        assert linear.evaluate(model, attack=BLIND, out_dir=tmp_path / "finished").seconds == first.seconds
    swapped.append(50)
    for folder in ("stopped", "finished"):
        with pytest.raises(InputError, match=OTHER_MODEL):
            linear.evaluate(model, attack=BLIND, out_dir=tmp_path / folder)
    second = linear.evaluate(model, attack=BLIND)
    assert (second.model_fingerprint, rows(first, second)) == (first.model_fingerprint, 2)
    assert "The model is the same" not in str(publish.compare(first, second))


def test_the_layout_of_the_images_is_no_part_of_a_run(linear, tmp_path):
    mask, high = np.arange(48).reshape(4, 4, 3) % 5 > 0, np.float32([1, 1.5, 2])
    last = {"attack": QUICK, "mask": mask, "bounds": (0, high)}
    first = {
        "attack": QUICK,
        "model": a3jax.Classifier(lambda params, x: apply(params, x.transpose(0, 2, 3, 1)), linear.params),
        "images": linear.images.transpose(0, 3, 1, 2),
        "mask": mask.transpose(2, 0, 1),
        "bounds": (0, high.reshape(3, 1, 1)),
    }
    crash_at_step(linear, tmp_path, 4, **last)
    witnesses = {image: point.transpose(2, 0, 1) for image, point in saved_witnesses(tmp_path).items()}
    finished = linear.evaluate(out_dir=tmp_path, **first)
    assert_keeps(finished, witnesses)
    again = linear.evaluate(out_dir=tmp_path, **last)
    assert again.seconds == finished.seconds
    np.testing.assert_array_equal(again.adversarial, finished.adversarial.transpose(0, 2, 3, 1))
    assert a3jax.verify(again, linear.model, linear.images, linear.labels)
    assert finished.description.differences(linear.evaluate(**last).description) == {}


ATTACK_FILE = """
import dataclasses
import numpy as np
from a3jax import attacks

RESTARTS = {"many": 2}

def limit():
    return RESTARTS["many"] - flags.spare

@dataclasses.dataclass(frozen=True)
class Mine(attacks.Attack):
    pattern: np.ndarray = dataclasses.field(repr=False)
    name: str = "mine"

    def rounds(self, ledger):
        for restart in range(limit()):
            yield attacks.Round(self.name, restart, "", (attacks.Tries(ledger.survivors, (corner,)),))
"""


def own_attack(text=ATTACK_FILE, middle=0, **flags):
    names = {
        "__name__": __name__,
        "corner": BLIND.base,
        "flags": types.SimpleNamespace(**{"spare": 0} | flags),
    }
    exec(text, names)
    pattern = np.zeros((32, 32, 3))
    pattern[16, 16, 1] = middle
    return names["Mine"](pattern)


def test_a_users_attack_is_known_by_its_code_its_arrays_and_the_values_that_it_reads(linear, tmp_path):
    first = linear.evaluate(attack=own_attack(), out_dir=tmp_path)
    same = own_attack("# A comment\n\n" + ATTACK_FILE, unread="another folder")
    assert linear.evaluate(attack=same, out_dir=tmp_path).seconds == first.seconds
    for other in (
        own_attack(middle=1),
        own_attack(spare=1),
        own_attack(ATTACK_FILE.replace("ledger.survivors", "ledger.survivors[:1]")),
        own_attack(ATTACK_FILE.replace('"many": 2', '"many": 3')),
    ):
        with pytest.raises(InputError, match="differs in attack_settings"):
            linear.evaluate(attack=other, out_dir=tmp_path)


def test_code_is_followed_through_closures_wrappers_and_objects():
    def makers(value):
        class Plain:
            def __init__(self):
                self.own = self

        plain, array, members = Plain(), np.full(2000, value), {value, "a"}
        plain.value = value
        return [
            lambda: value,
            jax.jit(lambda x: x * value),
            jax.tree_util.Partial(max, value),
            plain,
            lambda x=array: x,
            lambda x=members: x,
        ]

    digests = [[code_digest(made) for made in makers(value)] for value in (1, 1, 2)]
    assert digests[0] == digests[1]
    assert not set(digests[0]) & set(digests[2])


def test_a_setting_is_the_same_however_it_is_written():
    assert as_data(attacks.A3Plus(budget=np.float32(20))) == as_data(attacks.A3Plus(budget=20))
    assert as_data(a3jax.kernels.Pgd(loss="margin")) == as_data(a3jax.kernels.Pgd())


def test_a_stopped_run_of_an_earlier_version_keeps_its_witnesses_and_a_finished_one_is_refused(
    linear, tmp_path, monkeypatch
):
    crash_at_step(linear, tmp_path, 5, attack=QUICK)
    witnesses = saved_witnesses(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(attacks.Restarts, "revision", 7)
        report = linear.evaluate(attack=QUICK, out_dir=tmp_path)
    assert_keeps(report, witnesses)
    assert "saved under another plan" in str(report)
    with pytest.raises(InputError, match=r"the version of mt-pgd \(7 there, 1 now\)"):
        linear.evaluate(attack=QUICK, out_dir=tmp_path)
