"""Bounds, masks, targets and surrogate models, against closed forms and a linear programme."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize

import a3jax
from a3jax import InputError, attacks
from a3jax.cli.main import main
from tests.linear import ORDERS, QUICK, Linear, codes

pytestmark = pytest.mark.usefixtures("wide_batches")

MEAN, STD = np.float32([0.49, 0.48, 0.45]), np.float32([0.25, 0.1, 0.5])
MASK = np.random.default_rng(1).random((60, 4, 4, 1)) < 0.4


def rescaled(shift, scale):
    """The same classifier on (x - shift) / scale, and the bounds of that."""
    base = Linear.make()
    shift, scale = (np.broadcast_to(np.float32(a), (4, 4, 3)).ravel() for a in (shift, scale))
    params = {"w": base.params["w"] * scale[:, None], "b": base.params["b"] + shift @ base.params["w"]}
    return Linear(params, ((base.images.reshape(60, -1) - shift) / scale).reshape(-1, 4, 4, 3), base.labels)


# With bounds for each channel and a mask, the cases of one norm share their compiled programs.
ZEROS, FREE = np.zeros(3, np.float32), np.ones_like(MASK)
CASES = {
    "levels": (rescaled(0, 1 / 255), {"bounds": (ZEROS, ZEROS + 255.0001)}),
    "per-channel": (rescaled(MEAN, STD), {"bounds": (-MEAN / STD, (1 - MEAN) / STD)}),
    "infinite": (Linear.make(), {"bounds": (ZEROS - math.inf, ZEROS + math.inf)}),
}
# Two numbers as bounds and no mask, or a mask and no bounds, take other paths.
PLAIN_CASES = {
    "two-levels": (rescaled(0, 1 / 255), {"bounds": (0, 255.0001)}),
    "two-infinities": (Linear.make(), {"bounds": (-math.inf, math.inf)}),
    "mask-alone": (Linear.make(), {"mask": MASK}),
}


def clear_eps(distances):
    """A radius that about half the images survive, in the widest gap between their distances."""
    middle = np.sort(distances[np.isfinite(distances)])[15:40]
    place = np.argmax(middle[1:] / middle[:-1])
    return float(np.sqrt(middle[place] * middle[place + 1]))


def assert_admissible(points, linear, norm, eps, bounds=(0, 1), mask=True):
    offsets = np.asarray(points, float) - linear.images
    assert (np.linalg.norm(offsets.reshape(60, -1), ORDERS[norm], axis=1) <= eps * (1 + 1e-5) + 1e-7).all()
    assert ((points >= bounds[0] - 1e-6) & (points <= bounds[1] + 1e-6)).all()
    assert not np.where(mask, 0, offsets).any()


@pytest.mark.parametrize(
    ("norm", "case"),
    [
        *((norm, "per-channel") for norm in ORDERS),
        *(("Linf", case) for case in PLAIN_CASES),
        ("L2", "infinite"),
        ("L1", "levels"),
    ],
)
def test_the_default_attack_and_minimal_distances_equal_the_closed_form(norm, case):
    linear, conditions = (CASES | PLAIN_CASES)[case]
    if case in CASES:
        conditions = conditions | {"mask": MASK if case == "per-channel" else FREE}
    exact = linear.minimal_distances(norm, **conditions)
    report = linear.evaluate(norm=norm, eps=(eps := clear_eps(exact)), budget=100, **conditions)
    np.testing.assert_array_equal(report.robust, exact > eps)
    assert_admissible(report.adversarial, linear, norm, eps, **conditions)
    assert a3jax.verify(report, linear.model)

    found = a3jax.minimal_distances(
        linear.model, linear.images, linear.labels, norm, progress=False, **conditions
    )
    np.testing.assert_allclose(found.distances, exact, rtol=2e-4, atol=1e-4 * np.median(exact) * 10)
    assert (found.distances >= exact * (1 - 1e-5)).all()
    assert_admissible(found.adversarial, linear, norm, np.nan_to_num(found.distances), **conditions)


@pytest.mark.parametrize("norm", ORDERS)
def test_every_kind_of_kernel_keeps_to_a_mask_and_bounds(norm):
    linear, conditions = CASES["per-channel"]
    conditions = conditions | {"mask": MASK}
    exact = linear.minimal_distances(norm, **conditions)
    eps = clear_eps(exact)
    for attack, share in [
        (attacks.fab_targeted(8), 1),
        (attacks.apgd_targeted(20), 0.9),
        (attacks.square(150), 0.5),
    ]:
        report = linear.evaluate(norm=norm, eps=eps, attack=attack, **conditions)
        assert_admissible(report.adversarial, linear, norm, eps, **conditions)
        assert report.rejected_points == 0
        assert np.sum(report.status == "broken") >= share * np.sum((exact > 0) & (exact < eps))


def test_bounds_that_are_never_reached_do_as_infinite_ones():
    linear = Linear.make()

    def wavy(x):
        return linear.logits(x + 0.05 * jnp.sin(20 * x))

    def search(width):
        options = {"bounds": (ZEROS - width, ZEROS + width), "mask": FREE, "budget": 60, "progress": False}
        return a3jax.minimal_distances(wavy, linear.images, linear.labels, "L1", **options).distances

    np.testing.assert_allclose(search(1000), search(math.inf), rtol=1e-3)


def targeted_distances(linear, targets, norm):
    """The nearest point of the target's region. Under L2 the same constraints get a quadratic objective."""
    w, b, distances = linear.params["w"].T.astype(float), linear.params["b"], []
    for x, target in zip(linear.images.reshape(60, -1).astype(float), targets, strict=True):
        leads, slack, eye = w - w[target], (b[target] - b) - (w - w[target]) @ x, np.eye(48)
        box = list(zip(-x, 1 - x, strict=True))
        if norm == "L2":
            keeps = {
                "type": "ineq",
                "fun": lambda d, a=leads, s=slack: s - a @ d,
                "jac": lambda d, a=leads: -a,
            }
            best = optimize.minimize(
                lambda d: (d @ d, 2 * d), 0 * x, jac=True, bounds=box, constraints=keeps, tol=1e-12
            )
            distances.append(best.fun**0.5)
            continue
        sizes = np.ones((48, 1)) if norm == "Linf" else eye
        rows = np.block([[leads, np.zeros((10, sizes.shape[1]))], [eye, -sizes], [-eye, -sizes]])
        cost, free = np.r_[0 * x, np.ones(sizes.shape[1])], [(0, None)] * sizes.shape[1]
        distances.append(optimize.linprog(cost, rows, np.r_[slack, np.zeros(96)], bounds=box + free).fun)
    return np.where(linear.logits(linear.images).argmax(1) == linear.labels, distances, 0)


@pytest.mark.parametrize("norm", ORDERS)
def test_targets_equal_a_linear_programmes_answer(linear, norm):
    targets = (linear.labels + 1 + np.arange(60) % 9) % 10
    exact = targeted_distances(linear, targets, norm)
    report = linear.evaluate(norm=norm, eps=(eps := clear_eps(exact)), targets=targets)
    np.testing.assert_array_equal(report.robust, exact > eps)
    broken = report.status == "broken"
    np.testing.assert_array_equal(linear.logits(report.adversarial).argmax(1)[broken], targets[broken])
    assert report.robust_count > linear.exact(norm, eps).sum()
    assert a3jax.verify(report, linear.model)
    assert "miss their target" in str(
        a3jax.verify(dataclasses.replace(report, targets=(targets + 1) % 10), linear.model)
    )

    found = a3jax.minimal_distances(
        linear.model, linear.images, linear.labels, norm, targets=targets, progress=False
    )
    np.testing.assert_allclose(found.distances, exact, rtol=0.01, atol=1e-4)


def test_a_surrogate_leads_the_search_and_the_model_keeps_the_verdict(linear):
    def on_the_host(x):
        return jax.pure_callback(linear.logits, jax.ShapeDtypeStruct((len(x), 10), np.float32), x)

    with pytest.raises(InputError, match="surrogate"):
        linear.evaluate(on_the_host, attack=QUICK)
    # Its own predictions are all wrong, and its gradients right.
    report = linear.evaluate(
        on_the_host, attack=QUICK, surrogate=lambda x: linear.logits(x) + 50 * np.eye(10)[0]
    )
    linear.assert_exact(report)
    assert "no-gradients" not in codes(report)
    assert "with gradients from a surrogate model" in str(report)
    with pytest.raises(InputError, match="surrogate has 3 classes"):
        linear.evaluate(surrogate=lambda x: linear.logits(x)[:, :3])


def test_conditions_are_saved_checked_and_part_of_a_runs_identity(tmp_path):
    linear, given = CASES["per-channel"]
    given = given | {"mask": MASK, "targets": (linear.labels + 1) % 10, "surrogate": linear.model}
    options = {"eps": 1.0, "attack": "pgd-5", "out_dir": tmp_path}
    report, saved = linear.evaluate(**options, **given), a3jax.load_report(tmp_path)
    assert (saved.status == "broken").any()
    assert str(saved) == str(report) == str(linear.evaluate(**options, **given))
    np.testing.assert_equal((saved.bounds, saved.mask, saved.targets), tuple(given.values())[:3])
    assert not saved.is_standard
    assert a3jax.verify(tmp_path, linear.model, linear.images, linear.labels)
    assert "or the mask" in str(a3jax.verify(dataclasses.replace(saved, mask=~MASK), linear.model))
    changes = {"bounds": (-9, 9), "mask": None, "targets": (linear.labels + 2) % 10, "surrogate": None}
    for name, value in changes.items():
        with pytest.raises(InputError, match=f"differs in the {name}"):
            linear.evaluate(**options, **given | {name: value})

    with np.load(tmp_path / "arrays.npz") as arrays:
        edited = dict(arrays) | {"mask": MASK | True}
    np.savez(tmp_path / "arrays.npz", **edited)
    with pytest.raises(InputError, match=r"damaged.*mask"):
        a3jax.load_report(tmp_path)


def test_uint8_with_bounds_0_to_255_is_taken_as_it_is():
    linear = CASES["levels"][0]
    images, options = linear.images.round().astype(np.uint8), {"bounds": (0, 255), "attack": QUICK}
    report = linear.evaluate(images=images, eps=(eps := Linear.make().half_eps("Linf")) * 255, **options)
    np.testing.assert_array_equal(report.robust, Linear.make().exact("Linf", eps))
    assert a3jax.verify(report, linear.model, images, linear.labels)
    assert "eps-in-other-units" in codes(linear.evaluate(images=images, eps=8 / 255, **options))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"bounds": (0, 0.5)}, r"Image \d+ holds 1 at .* outside the bounds \[0, 0.5\]"),
        ({"bounds": (0, np.float32([1e7, 1, 0.9]))}, r"holds 1 at \(\d, \d, 2\)"),
        ({"bounds": (1, 0)}, "lower bound must lie below"),
        ({"bounds": (0, math.nan)}, "lower bound must lie below"),
        ({"bounds": 255}, r"bounds must be \(low, high\)"),
        ({"bounds": ("0", "1")}, "not numbers"),
        ({"bounds": (np.zeros(5), 1)}, r"bound has the shape \(5,\)"),
        ({"bounds": (0, 255)}, "no pixel exceeds 1"),
        ({"bounds": (-1, 1), "images": np.zeros((60, 4, 4, 3), np.uint8)}, "uint8, whose scale"),
        ({"bounds": (-1, 1), "eps": 3}, r"whole pixel range \[-1, 1\]"),
        (
            {"mask": np.ones((60, 4, 4), bool)},
            r"mask has the shape .* Did you mean the shape \(60, 4, 4, 1\)",
        ),
        ({"mask": np.full((4, 4, 1), 0.5)}, "mask must hold booleans"),
        ({"targets": Linear.make().labels}, "target at index 0 equals its label"),
        ({"targets": np.full(60, 10)}, "target at index 0 is 10"),
        ({"targets": np.zeros(3)}, "60 images and 3 targets"),
    ],
)
def test_bad_conditions_are_refused_by_name(linear, arguments, cause):
    arguments = {"images": linear.images, "labels": linear.labels, "eps": 0.1} | arguments
    with pytest.raises(InputError, match=cause):
        a3jax.evaluate(linear.model, **arguments)
    with pytest.raises(InputError, match=cause):
        a3jax.perturb(linear.model, key=jax.random.key(0), **arguments)


def load_rescaled():
    return CASES["per-channel"][0].model


def load_rounded():
    return lambda x: load_rescaled()(jnp.round(x * 1024) / 1024)


def test_the_command_line_takes_the_conditions(tmp_path, capsys):
    linear, given = CASES["per-channel"]
    targets = (linear.labels + 1) % 10
    np.savez(tmp_path / "data.npz", images=linear.images, labels=linear.labels)
    for name, array in {"bounds": given["bounds"], "mask": MASK, "targets": targets}.items():
        np.save(tmp_path / name, array)
    model, out = f"--model={__name__}:load_rounded", tmp_path / "run"
    flags = [model, f"--data={tmp_path}/data.npz", f"--surrogate={__name__}:load_rescaled", "--noprogress"]
    flags += [f"--{name}={tmp_path}/{name}.npy" for name in ("bounds", "mask", "targets")]
    assert main(["evaluate", *flags, "--eps=1", "--attack=pgd-5", f"--out={out}"]) == 0
    assert main(["verify", str(out), model, f"--data={tmp_path}/data.npz"]) == 0
    assert "change nothing outside the mask, and are given their target class" in capsys.readouterr().out
    assert set(a3jax.load_report(out).conditions) == {"bounds", "mask", "targets", "surrogate"}

    assert main(["distances", *flags[:4], "--bounds=-inf,inf", "--budget=20", f"--out={tmp_path}/near"]) == 0
    assert "Minimal L2 distances, seed 0, with inputs in [-inf, inf]" in capsys.readouterr().out
    assert main(["verify", f"{tmp_path}/near", model]) == 0
    assert main(["evaluate", *flags[:2], "--eps=1", "--bounds=0,1,2"]) == 1
    assert "--bounds" in capsys.readouterr().err
