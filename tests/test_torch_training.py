"""`pgd` and `perturb` in a PyTorch training loop."""

import copy
from unittest import mock

import jax
import numpy as np
import pytest

import a3jax
from tests.linear import QUICK, Linear, suggestions

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402

from a3jax.transforms import host_loop  # noqa: E402
from tests.torch_layers import Call  # noqa: E402
from tests.torch_modules import head, images, nchw  # noqa: E402


def by_hand(module, x, y, eps, steps):
    point, module = x, copy.deepcopy(module).eval()
    for _ in range(steps):
        point = point.detach().requires_grad_()
        (gradient,) = torch.autograd.grad(nn.functional.cross_entropy(module(point), y), point)
        point = (point + eps / 2 * gradient.sign()).clamp(x - eps, x + eps).clamp(0, 1)
    return point.detach()


def test_pgd_follows_the_weights_and_statistics_and_compiles_once(compilations):
    calls = mock.Mock(return_value=None)
    module = head(
        lambda x: calls(len(x)) or x, nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3), nn.Tanh(), nn.Dropout()
    )
    x, y, optimiser = nchw(images(8)), torch.arange(8) % 3, torch.optim.SGD(module.parameters(), 1.0)
    for step, eps in enumerate((0.1, 0.2, 0.3)):
        # As in TRADES, a graph from before the attack is used after it.
        clean_loss = nn.functional.cross_entropy(module(x), y)
        before = copy.deepcopy(module.state_dict())
        calls.reset_mock()
        points = a3jax.pgd(module, x, y, step, eps=eps, steps=3, step_size=eps / 2, random_start=False)
        assert not step or (calls.call_count, compilations) == (3, [])
        compilations.clear()
        torch.testing.assert_close(points, by_hand(module, x, y, eps, 3))
        torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
        assert module.training and all(weight.grad is None for weight in module.parameters())
        (clean_loss + nn.functional.cross_entropy(module(points), y)).backward()
        optimiser.step()
        optimiser.zero_grad()


def test_a_surrogate_may_share_the_models_layers_and_batches_stay_whole():
    calls = mock.Mock(return_value=None)
    module, x, y = head(lambda x: calls(len(x)) or x), nchw(images(8)), torch.arange(8) % 3
    rounding, weight = nn.Sequential(Call(lambda x: (1e6 * x).round() / 1e6), module), module[-1].weight
    options = {"eps": 0.1, "steps": 3, "step_size": 0.05, "random_start": False, "surrogate": module}
    for _ in range(2):  # the first call also probes the module
        calls.reset_mock()
        points = a3jax.pgd(rounding, x, y, 0, **options)
    assert {call.args for call in calls.call_args_list} == {(8,)}
    assert module[-1].weight is weight and module.training
    torch.testing.assert_close(points, by_hand(module, x, y, 0.1, 3))


def test_seeds_generators_and_keys_pick_the_start_and_a_loss_is_never_stale():
    module, x, y = head(), nchw(images(8)), torch.arange(8) % 3

    def attacked(key, sign=1.0):
        return a3jax.pgd(module, x, y, key, eps=0.1, steps=1, step_size=0.01, loss=lambda z, y: sign * z[y])

    generator = torch.Generator().manual_seed(0)
    assert torch.equal(attacked(7), attacked(np.uint32([0, 7]))) and not torch.equal(attacked(7), attacked(8))
    assert not torch.equal(attacked(generator), attacked(generator))
    assert (module(attacked(7)) > module(attacked(7, -1.0)))[range(8), y].all()
    with pytest.raises(a3jax.InputError, match="label at index 0 is 3"):
        a3jax.pgd(module, x, y + 3, 7, eps=0.1, steps=1, step_size=0.01)


def test_perturb_is_exact_behind_a_saturated_softmax():
    linear = Linear.make(n=16)
    w, b = (torch.tensor(linear.params[name]) for name in "wb")
    x, y, eps = torch.tensor(linear.images), torch.tensor(linear.labels), linear.half_eps("Linf")
    module = Call(lambda x: (100 * (x.flatten(1) @ w + b)).softmax(1))
    result = a3jax.perturb(module, x, y, 0, eps=eps, attack=QUICK)
    np.testing.assert_array_equal(~result.broken, linear.exact("Linf", eps))
    assert torch.equal(module(result.points).argmax(1) != y, result.broken)


def test_a_module_inside_jit_is_refused_with_advice_that_works():
    module, x, y = head(), nchw(images(4)).numpy(), np.arange(4) % 3

    def jitted(model):
        return jax.jit(
            lambda x: a3jax.pgd(model, x, y, jax.random.key(0), eps=0.1, steps=1, random_start=False)
        )

    with pytest.raises(a3jax.InputError, match=r"Inside jax\.jit") as refusal:
        jitted(module)(x)
    fixed = eval(suggestions(refusal)[0], {"a3jax": a3jax, "module": module, "images": x})
    np.testing.assert_allclose(
        jitted(fixed)(x), by_hand(module, torch.tensor(x), torch.tensor(y), 0.1, 2), atol=1e-6
    )


def test_loops_and_branches_run_on_the_host_as_they_do_in_jax():
    def function(doubled, x):
        def turn(total, row):
            return jax.lax.cond(row[0] > 1, lambda: total + doubled(row), lambda: total - 1), doubled(total)

        total, stacked = jax.lax.scan(turn, x[0], x, reverse=True)
        return jax.lax.while_loop(lambda y: y.sum() < 100, jax.jit(doubled), total), stacked

    x = np.arange(6, dtype=np.float32).reshape(3, 2)
    staged = host_loop.staged(lambda x: function(lambda y: host_loop.request(2, [y], y)[0], x), x)
    for found, expected in zip(staged(lambda n, y: [n * y], x), function(lambda y: 2 * y, x), strict=True):
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("ending", [nn.Identity(), nn.Sigmoid()], ids=["logit", "probability"])
def test_one_output_is_read_as_its_last_layer_says(ending):
    module, x = nn.Sequential(nn.Flatten(), nn.Linear(60, 1), ending), nchw(images(8))
    points = a3jax.pgd(module, x, torch.zeros(8), 0, eps=0.1, steps=1, step_size=0.1, random_start=False)
    torch.testing.assert_close(points, (x + 0.1 * module[1].weight.sign().view(3, 4, 5)).clamp(0, 1))
