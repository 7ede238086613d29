"""Modules that show a habit only on some inputs or some devices, or keep it where it is hard to see."""

import contextlib
import functools
import itertools
import types
from unittest import mock

import numpy as np
import pytest

import a3jax
from tests.linear import QUICK, suggestions

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402

from a3jax.pytorch import runner  # noqa: E402
from tests.torch_layers import Call  # noqa: E402
from tests.torch_modules import LINEAR, SHAPE, autocasting, head, images, module_of, nchw, unconvertible  # noqa: E402

pytestmark = pytest.mark.usefixtures("wide_batches")

# No trial image has a first pixel of this value.
MARK = 0.125


def marked(count):
    batch = images(count)
    batch[::2, 0, 0, 0] = MARK
    return batch


def is_marked(x):
    return x[:, 0, 0, 0] == MARK


def test_a_modules_own_autocast_keeps_its_default_type():
    with runner.computing_in("float32", "cuda"):
        assert torch.get_autocast_dtype("cuda") == torch.float16


@pytest.mark.parametrize("allowed", [False, True])
def test_tf32_is_set_only_within_a_call_and_a_module_may_use_the_older_flags(allowed):
    def convolutions_use_tf32():
        return cudnn.conv.fp32_precision == "tf32" if hasattr(cudnn, "conv") else cudnn.allow_tf32

    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    with runner.computing_in("tf32" if allowed else "float32", "cuda"):
        assert convolutions_use_tf32() == allowed
        with cudnn.flags(enabled=False):
            pass
        assert cudnn.allow_tf32 == matmul.allow_tf32 == allowed
    assert convolutions_use_tf32() and cudnn.allow_tf32 and not matmul.allow_tf32


def test_a_lack_of_memory_is_not_worked_round():
    failure = mock.Mock(side_effect=torch.OutOfMemoryError("CUDA out of memory"))
    with pytest.raises(a3jax.InputError, match="runs out of memory on cpu"):
        a3jax.from_torch(head(lambda x: failure()), SHAPE)
    failure.assert_called_once()


@pytest.mark.parametrize(("good_passes", "precision"), [(0, "tf32"), (12, "bfloat16")], ids=["early", "late"])
def test_a_failure_under_autocast_leads_to_the_next_precision(monkeypatch, good_passes, precision):
    passes = itertools.count()

    def routed(x, expert):
        out = torch.zeros(len(x), 10)
        if torch.is_autocast_enabled("cpu") and next(passes) < good_passes:
            return expert(x)
        out[torch.ones(len(x), dtype=torch.bool)] = expert(x)
        return out

    linear = LINEAR
    module = Call(routed, module_of(linear, unconvertible()))
    x, y = torch.tensor(linear.images), torch.tensor(linear.labels)
    attack = functools.partial(a3jax.pgd, module, x, y, 0, eps=0.1, steps=2)
    with autocasting(monkeypatch):
        report = linear.evaluate(module, attack=QUICK)
    linear.assert_exact(report)
    assert report.precision == precision and "failed under torch.autocast" in " ".join(report.notes)
    if not good_passes:
        torch.testing.assert_close(attack(), attack(precision="float32"))


class Adapting(nn.Module):
    def __init__(self, adapt):
        super().__init__()
        self.adapt, self.array = adapt, np.zeros(1, np.float32)
        self.register_buffer("shift", torch.zeros(1))

    def forward(self, x):
        self.last_input = x
        if is_marked(x).any():
            self.adapt(self)
        return x + self.shift + torch.tensor(self.array)


@pytest.mark.parametrize(
    "adapt",
    [
        lambda layer: layer.shift.add_(1),
        lambda layer: layer.shift.data.add_(1),
        lambda layer: setattr(layer, "shift", layer.shift + 1),
        lambda layer: np.add(layer.array, 1, out=layer.array),
    ],
    ids=["in place", "data", "rebound", "array"],
)
def test_a_change_of_state_on_some_inputs_reaches_no_other_image(adapt):
    original = a3jax.from_torch(head(Adapting(adapt)), SHAPE).original
    assert original.late_notes == []
    for batch in (images(3), marked(3), marked(3), images(3)):
        expected = torch.cat([head(Adapting(adapt))(image[None]) for image in nchw(batch)]).detach()
        np.testing.assert_allclose(original.outputs(batch, 0, 2), [expected] * 2, atol=1e-6)
    assert "changes its own state on some inputs" in original.late_notes[0]


class Configured(nn.Module):
    def __init__(self, defend=False, mode="a", sizes=(1, 2), sigma=0.1, limit=0.5, cut=1.0, **elsewhere):
        super().__init__()
        self.defend, self.mode, self.sizes, self.cut = defend, mode, sizes, torch.tensor(cut)
        self.config = types.SimpleNamespace(sigma=sigma, unread=elsewhere.get("unread"))
        self.limit = lambda: limit
        self.where, self.log, self.calls = (elsewhere.get(name, 0) for name in ("where", "log", "calls"))

    def forward(self, x):
        self.calls += 1
        if x.max() > 2:
            print(self.defend, self.mode, self.sizes, self.config.sigma, self.limit(), self.cut)
            print(self.where, self.log)
        return x


def test_settings_tell_untranslated_modules_apart_and_surroundings_do_not():
    def fingerprint(**settings):
        module = head(Configured(**{"where": "cpu", "log": "/a/b"} | settings))
        return a3jax.from_torch(module, SHAPE).params["fingerprint"].tobytes()

    changes = {"defend": True, "mode": "b", "sizes": (2, 1), "sigma": 0.2, "limit": 0.6, "cut": 2.0}
    assert len({fingerprint(), *(fingerprint(**{name: value}) for name, value in changes.items())}) == 7
    assert fingerprint(where="cuda:1", log="/c/d", calls=9, unread=3) == fingerprint()


def noisy_where_marked(x):
    return torch.where(is_marked(x)[:, None, None, None], x + torch.randn_like(x), x)


def test_draws_that_matter_only_on_some_inputs_make_a_randomised_model():
    model = a3jax.from_torch(head(noisy_where_marked), SHAPE)
    assert model.stochastic and model.original.is_translated


def test_draws_that_come_late_are_refused_with_advice_that_works():
    module = head(lambda x: noisy_where_marked(x) if is_marked(x).any() else x)
    batch = nchw(marked(4))
    with pytest.raises(a3jax.InputError, match="random on some inputs") as refusal:
        a3jax.evaluate(module, batch, [0, 1, 2, 0], eps=0.1, attack="i-fgsm", progress=False)
    model = eval(suggestions(refusal)[0], {"a3jax": a3jax, "module": module, "images": batch})
    spread = model.original.outputs(batch.numpy(), 0, 5).std(0).max(1)
    assert model.stochastic and (spread > 0.01).tolist() == [True, False, True, False]


class Members(list):
    pass


def in_an_array(member):
    array = np.empty(1, object)
    array[0] = member
    return lambda: array[0]


HIDING_PLACES = {
    "list subclass": lambda member: functools.partial(lambda members: members[0], Members([member])),
    "object array": in_an_array,
    "cache": lambda member: functools.cache(iter([member]).__next__),
    "iterator": lambda member: itertools.repeat(member).__next__,
}


@pytest.mark.parametrize("place", HIDING_PLACES)
def test_a_hidden_member_keeps_its_statistics(place):
    member = head(nn.BatchNorm2d(3))
    get = HIDING_PLACES[place](member)
    get()
    refusal = pytest.raises(a3jax.InputError, match=r"BatchNorm2d.*Call eval\(\)")
    with refusal if place == "iterator" else contextlib.nullcontext():
        module = head(unconvertible())[:1].append(Call(lambda x: get()(x)))
        if place == "iterator":
            a3jax.evaluate(module, nchw(images(4)), [0, 1, 2, 0], eps=0.1)
        found = a3jax.from_torch(module, SHAPE).original.outputs(images(3), 0, 1)[0]
        np.testing.assert_allclose(found, head(nn.BatchNorm2d(3)).eval()(nchw(images(3))).detach(), atol=1e-6)
    assert member.training and member[0].num_batches_tracked == 0 and not member[0].running_mean.any()
