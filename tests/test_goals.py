"""A reject class, top-k and goal functions, against linear programmes and closed forms."""

import collections
import dataclasses
import itertools
import json
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import optimize, special

import a3jax
from a3jax import InputError, attacks, publish, sweep
from a3jax.cli.main import main
from a3jax.core import losses
from a3jax.core.goal import Goal, Rule
from a3jax.subjects import Subject
from tests.linear import Linear, codes
from tests.test_conditions import clear_eps

pytestmark = pytest.mark.usefixtures("wide_batches")

LINEAR, KEY, FREE = Linear.make(), jax.random.key(0), (-math.inf, math.inf)
IMAGES, CLEAN = LINEAR.images, LINEAR.logits(LINEAR.images)
# The tenth class means "rejected". Where it wins, the label is another.
ACCEPTED = np.where(LINEAR.labels == 9, CLEAN[:, :9].argmax(1), LINEAR.labels)
# The ten outputs as an embedding. Without bounds, an L2 step of 1 moves it by at most this.
STRETCH = np.linalg.norm(LINEAR.params["w"], 2)
THRESHOLDS = np.linspace(1, 4, 60, dtype=np.float32)
ROWS = {"clean": CLEAN, "far": THRESHOLDS}


def moved(embedding, label):
    return jnp.linalg.norm(embedding - label["clean"]) - label["far"]


def margin(logits, label):
    return a3jax.top_k(1)(logits, label)


def nearest(image, pairs):
    """The least Linf change that puts the first class of each pair above the second."""
    x, (w, b) = IMAGES[image].ravel().astype(float), (LINEAR.params[name].T for name in "wb")
    above, below = np.transpose(pairs)
    leads, eye, ones = w[below] - w[above], np.eye(48), np.ones((48, 1))
    rows = np.block([[leads, np.zeros((len(leads), 1))], [eye, -ones], [-eye, -ones]])
    limits = np.r_[b[above] - b[below] - leads @ x, np.zeros(96)]
    found = optimize.linprog(np.r_[0 * x, 1], rows, limits, bounds=[*zip(-x, 1 - x, strict=True), (0, None)])
    return found.fun


def least(image, options):
    """The best of several programmes. One whose hardest pair alone is too far away is left out."""
    slopes = LINEAR.params["w"]

    def bound(pairs):
        return max(
            (CLEAN[image, b] - CLEAN[image, a]) / np.abs(slopes[:, a] - slopes[:, b]).sum() for a, b in pairs
        )

    best = np.inf
    for pairs in sorted(options, key=bound):
        if bound(pairs) < best:
            best = min(best, nearest(image, pairs))
    return best


def search(labels, model=LINEAR.model, norm="Linf", **options):
    return a3jax.minimal_distances(model, IMAGES, labels, norm, progress=False, **options).distances


def test_a_reject_class_equals_a_linear_programmes_answer(tmp_path):
    exact = np.zeros(60)
    for image in np.flatnonzero(CLEAN.argmax(1) == ACCEPTED):
        label = ACCEPTED[image]
        exact[image] = least(image, [[(c, label), (c, 9)] for c in range(9) if c != label])
    eps = clear_eps(exact)
    report = LINEAR.evaluate(labels=ACCEPTED, eps=eps, reject_class=9, out_dir=tmp_path)
    np.testing.assert_array_equal(report.robust, exact > eps)
    np.testing.assert_array_equal(report.status == "misclassified", exact == 0)
    assert (CLEAN.argmax(1) == 9).any() and not report.findings
    assert (report.robust > dataclasses.replace(LINEAR, labels=ACCEPTED).exact("Linf", eps)).any()
    reached = LINEAR.logits(report.adversarial).argmax(1)[report.status == "broken"]
    assert not ((reached == 9) | (reached == ACCEPTED[report.status == "broken"])).any()
    assert "misclassified and accepted" in str(a3jax.verify(tmp_path, LINEAR.model))
    assert "with class 9 as rejection" in publish.paper_text(tmp_path).methods
    with pytest.raises(InputError, match="differs in the reject_class"):
        LINEAR.evaluate(labels=ACCEPTED, eps=eps, out_dir=tmp_path)

    np.testing.assert_allclose(search(ACCEPTED, reject_class=9), exact, rtol=0.01, atol=1e-4)
    options = {"eps": eps, "attack": attacks.mt_pgd(30, 8, 8), "reject_class": 9}
    found = jax.jit(lambda x: a3jax.perturb(LINEAR.model, x, ACCEPTED, KEY, **options))(IMAGES)
    np.testing.assert_array_equal(found.broken[exact > 0], exact[exact > 0] < eps)


@pytest.mark.parametrize("size", [1e2, 1e4, 1e9])
def test_a_reject_logit_that_is_a_switch_leaves_the_way_to_a_confident_mistake_uphill(size):
    logits = np.linspace(-4, 4, 41, dtype=np.float32)[:, None] * np.float32([-0.5, 0.5, 0]) - np.float32(
        [0, 0, 5]
    )
    accepted = special.softmax(logits, axis=1).max(1) > 0.9
    logits = np.column_stack([logits, np.where(accepted, -size, size)]).astype(np.float32)
    goal = Goal(np.zeros(41, np.int32), rule=Rule(reject_class=3))
    margins = goal.gaps(logits).max(1)
    np.testing.assert_array_equal(margins > 0, accepted & (logits.argmax(1) == 1))
    assert (np.diff(margins[~accepted]) > 0).all()
    assert margins[20:].min() > margins[:20][accepted[:20]].max()

    # Past the label, the search climbs the class's probability, and not the switch.
    objective = losses.objective(losses.Loss.MARGIN, np.zeros(4, np.float32))
    _, slopes = jax.jit(losses.value_and_gradient)(logits[25], goal[25], objective)
    assert slopes[1] > 0 > slopes[3] > slopes[0]


def test_top_k_equals_a_linear_programmes_answer(tmp_path):
    exact = np.zeros(60)
    for image, label in enumerate(LINEAR.labels):
        groups = itertools.combinations(set(range(10)) - {label}, 3)
        exact[image] = max(least(image, [[(c, label) for c in group] for group in groups]), 0)
    eps = clear_eps(exact)
    subject = Subject.of("linear", LINEAR.model, IMAGES, LINEAR.labels, eps)
    (row,) = sweep.sweep([subject], out_dir=tmp_path, goal="top-3", progress=False)
    report = a3jax.load_report(tmp_path / row["folder"])
    np.testing.assert_array_equal(report.robust, exact > eps)
    in_top = (np.argsort(-CLEAN)[:, :3] == LINEAR.labels[:, None]).any(1)
    assert report.clean_count == in_top.sum() > 54
    assert "outside the top 3" in str(a3jax.verify(report, LINEAR.model))
    for text in (row["conditions"], str(report), str(publish.table([tmp_path]))):
        assert "top-3 accuracy" in text


@pytest.mark.parametrize("rule", [Rule(), Rule(targeted=True), Rule(reject_class=4), Rule(top_k=2)], ids=repr)
def test_the_host_and_the_device_read_logits_as_a_loop_does(rule):
    rng = np.random.default_rng(0)
    logits = rng.choice(
        np.float32([0, 1, 2, 3, np.inf, -np.inf, np.nan]), (300, 5), p=[0.22] * 4 + [0.04] * 3
    )
    labels = rng.integers(0, 4, 300)
    goal = Goal(labels, (labels + 1) % 4 if rule.targeted else None, rule=rule)

    def is_met(z, label):
        if np.isnan(z).any():
            return not rule.targeted and rule.reject_class is None
        order = sorted(range(5), key=lambda c: -z[c])
        if rule.targeted:
            return order[0] == (label + 1) % 4
        return label not in order[: rule.top_k] and order[0] != rule.reject_class

    expected = np.array(list(map(is_met, logits, labels)))
    margins, met = jax.jit(jax.vmap(Goal.judge))(goal, logits)
    np.testing.assert_array_equal(goal.is_met(logits), expected)
    np.testing.assert_array_equal(met, expected)
    np.testing.assert_array_equal((margins > 0)[margins != 0], expected[margins != 0])


@pytest.mark.parametrize("rule", [Rule(), Rule(reject_class=49)], ids=repr)
def test_rivals_come_in_order_as_deep_as_is_asked_and_none_is_a_blocker(rule):
    rng = np.random.default_rng(0)
    logits, labels = rng.normal(size=(20, 50)).astype("f"), rng.integers(0, 49, 20)
    for ranked, row, label in zip(Goal(labels, rule=rule).rivals(logits, 5), logits, labels, strict=True):
        expected = [c for c in np.argsort(-row) if c not in (label, rule.reject_class)]
        assert list(ranked[:5]) == expected[:5] and set(ranked) == set(expected)


def test_a_goal_on_an_embedding_equals_its_closed_form(tmp_path):
    exact = THRESHOLDS / STRETCH
    eps = clear_eps(exact)
    options = {"labels": ROWS, "norm": "L2", "eps": eps, "bounds": FREE, "out_dir": tmp_path / "run"}
    report = LINEAR.evaluate(goal=moved, **options)
    np.testing.assert_array_equal(report.robust, exact > eps)
    assert report.clean_accuracy == 1 and not report.findings
    distances = np.linalg.norm(LINEAR.logits(report.adversarial) - CLEAN, axis=1)
    np.testing.assert_array_equal(distances > THRESHOLDS, ~report.robust)
    np.testing.assert_allclose(search(ROWS, norm="L2", goal=moved, bounds=FREE), exact, rtol=2e-3)

    # What it computes counts, and neither its name nor its identity.
    again = LINEAR.evaluate(goal=lambda output, label: moved(output, label), **options)
    assert again.seconds == report.seconds
    shift = np.zeros(10, np.float32)
    for changes, difference in [
        ({"goal": lambda output, label: moved(output + shift, label)}, "the goal"),
        ({"goal": moved, "labels": ROWS | {"far": 2 * THRESHOLDS}}, "the goal_labels"),
    ]:
        with pytest.raises(InputError, match=rf"differs in {difference}\."):
            LINEAR.evaluate(**options | changes)

    verified = a3jax.verify(tmp_path / "run", LINEAR.model, IMAGES, ROWS, goal=moved)
    assert verified and verified.same_goal
    assert not a3jax.verify(report, LINEAR.model, IMAGES, ROWS | {"clean": -CLEAN}, goal=moved)
    harder = a3jax.verify(report, LINEAR.model, goal=lambda output, label: moved(output, label) - 1)
    assert "miss the goal" in str(harder) and not harder.same_goal
    with pytest.raises(InputError, match="Pass it as `goal`"):
        a3jax.verify(report, LINEAR.model)
    page = publish.write_report(tmp_path / "run").read_text(encoding="utf-8")
    assert "the goal function moved" in page and "goal met" in page


def test_perturb_returns_the_value_that_it_reached():
    def attack(eps, scale):
        def goal(output, label):
            return scale * moved(output["embedding"], label)

        def model(x):
            return {"embedding": LINEAR.logits(x), "unused": x[:, 0] > 0.5}

        return a3jax.perturb(
            model, IMAGES, ROWS, KEY, eps=eps, norm="L2", attack="pgd-100", bounds=FREE, goal=goal
        )

    points, broken, reached = jax.jit(attack)(0.25, 2.0)
    distances = np.linalg.norm(LINEAR.logits(points) - CLEAN, axis=1)
    np.testing.assert_allclose(reached, 2 * (distances - THRESHOLDS), atol=1e-4)
    np.testing.assert_allclose(distances, 0.25 * STRETCH, rtol=0.03)
    np.testing.assert_array_equal(broken, reached > 0)


@pytest.mark.usefixtures("accelerator")
def test_a_cosine_raises_no_findings_and_a_stopped_run_resumes(tmp_path):
    Label = collections.namedtuple("Label", "clean least")
    labels = Label(CLEAN, np.linspace(0.5, 0.99, 60))

    def drifted(embedding, label):
        return label.least - optax.cosine_similarity(embedding, label.clean)

    def stop(update):
        if update.backward_passes > 300:
            raise KeyboardInterrupt

    options = {"labels": labels, "eps": 0.05, "goal": drifted, "budget": 40}
    whole = LINEAR.evaluate(**options)
    assert 0 < whole.robust_count < whole.clean_count == 60 and not whole.findings
    with pytest.raises(KeyboardInterrupt):
        LINEAR.evaluate(**options, out_dir=tmp_path, progress=stop)
    assert a3jax.load_report(tmp_path).partial
    resumed = LINEAR.evaluate(**options, out_dir=tmp_path)
    np.testing.assert_array_equal(resumed.adversarial, whole.adversarial)
    assert a3jax.verify(tmp_path, LINEAR.model, goal=drifted)


@pytest.mark.parametrize("translated", [True, False])
def test_a_modules_whole_output_reaches_the_goal(translated):
    torch = pytest.importorskip("torch")
    layer = torch.nn.Linear(48, 10)
    layer.load_state_dict(
        {"weight": torch.tensor(LINEAR.params["w"].T), "bias": torch.tensor(LINEAR.params["b"])}
    )

    def module(x):
        logits = layer(x.flatten(1))
        if not translated and x.sum() < 0:
            return None
        return x[:, 0, 0, 0].long(), {"p": (logits / 20).softmax(1), "none": None}

    def unlikely(output, label):
        return margin(jnp.log(output[1].p), label) + 0 * output[0]

    eps, attack = LINEAR.half_eps("Linf"), attacks.Restarts("short", a3jax.kernels.Pgd(5))
    report = LINEAR.evaluate(module, eps=eps, goal=unlikely, attack=attack)
    assert ("runs in PyTorch" in "".join(report.notes)) != translated
    assert report.clean_count == 54 and report.robust_count < 40 and codes(report) <= {"hard-choices"}
    np.testing.assert_array_equal(LINEAR.logits(report.adversarial).argmax(1) == LINEAR.labels, report.robust)
    if translated:
        x, y = torch.tensor(IMAGES), torch.tensor(LINEAR.labels)
        points, broken, _ = a3jax.perturb(module, x, y, 0, eps=eps, attack=attack, goal=unlikely)
        assert torch.equal(broken, layer(points.flatten(1)).argmax(1) != y) and broken.sum() > 20


def test_one_probability_is_read_as_it_is():
    torch = pytest.importorskip("torch")
    weights = torch.tensor(LINEAR.params["w"][:, 0] / 10)

    def detector(x):
        return torch.sigmoid(x.flatten(1) @ weights) if x.sum() > 0 else None

    clean = detector(torch.tensor(IMAGES)).numpy()
    report = LINEAR.evaluate(
        detector, labels=clean, eps=0.05, goal=lambda p, before: p - before - 0.9, attack="i-fgsm"
    )
    highest = detector(torch.tensor((IMAGES + 0.05 * weights.sign().numpy().reshape(4, 4, 3)).clip(0, 1)))
    np.testing.assert_allclose(report.best_margin, highest.numpy() - clean - 0.9, atol=1e-5)


GOALS = """
import jax.numpy as jnp
from tests.linear import Linear

def load():
    linear = Linear.make()
    return lambda x: (linear.logits(x), x.mean((1, 2, 3)))

def moved(output, clean):
    return jnp.abs(output[0] - clean).max() - 2
"""


def test_the_command_line_runs_only_a_goal_that_a_flag_names(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own.py").write_text(GOALS)
    np.savez("data.npz", images=IMAGES, labels=LINEAR.labels)
    np.save("clean.npy", CLEAN)
    model, goal = "--model=own.py:load", "--goal=own.py:moved"
    run = [model, "--data=data.npz", "--eps=0.06", "--attack=i-fgsm", "--goal_labels=clean.npy"]
    assert main(["evaluate", *run, goal, "--out=run"]) == 0
    assert f"a3jax verify run {goal}" in capsys.readouterr().out
    report = a3jax.load_report("run")
    assert 0 < report.robust_count < report.clean_count == 60
    assert main(["verify", "run", model, goal, "--data=data.npz"]) == 0
    assert main(["witnesses", "run", model, goal]) == 0
    for arguments, message in [
        (["verify", "run", model], f"If you trust it, add {goal}"),
        (["check", *run, "--goal=own.py:absent"], "--goal=own.py:absent failed"),
        (["check", *run, "--goal=top-2"], "--goal_labels is for a goal function"),
    ]:
        assert main(arguments) == 1
        assert message in capsys.readouterr().err

    summary = json.loads((tmp_path / "run/report.json").read_text())
    (tmp_path / "run/report.json").write_text(json.dumps(summary | {"goal_labels": None}))
    with pytest.raises(InputError, match="damaged"):
        a3jax.load_report("run")


def encoder(x):
    return LINEAR.logits(x)


encoder.is_encoder = True
REFUSALS = {
    r"must return a scalar.*float32 shaped \(10,\)": {"goal": lambda z, y: z},
    "no gradient, since it returns bool": {"goal": lambda z, y: z.argmax() != y},
    "no gradient, so": {"goal": lambda z, y: jnp.where(z.argmax() != y, 1.0, -1.0)},
    "no gradient .ValueError: Reverse-mode": {
        "goal": lambda z, y: jax.lax.while_loop(jnp.isnan, jnp.sin, z[0])
    },
    "write it in jax.numpy": {"goal": lambda z, y: np.linalg.norm(z)},
    r"output\[1\] is float32 shaped \(\)": {"goal": margin, "model": lambda x: (LINEAR.logits(x), x.sum())},
    "a row for each of 60": {"goal": moved, "labels": ROWS | {"far": THRESHOLDS[:5]}},
    "'top5' is unknown": {"goal": "top5"},
    "always among its top 10": {"goal": "top-10"},
    "goal and targets both": {"goal": "top-2", "targets": (LINEAR.labels + 1) % 10},
    "Leave your loss function out": {
        "goal": margin,
        "attack": attacks.Restarts("own", a3jax.kernels.Pgd(loss=margin)),
    },
    "also the label of": {"reject_class": 3},
    "also the target of": {"reject_class": 9, "labels": ACCEPTED, "targets": np.full(60, 9)},
    "reject_class is 10, but": {"reject_class": 10},
    "must be a class number": {"reject_class": -1},
    "from 0, and is .*9.5": {"reject_class": np.array(9.5)},
    "is an encoder": {"model": encoder},
}


@pytest.mark.parametrize("message", REFUSALS)
def test_bad_input_is_refused_by_name(message):
    options = {"model": LINEAR.model, "images": IMAGES, "labels": LINEAR.labels, "eps": 0.1} | REFUSALS[
        message
    ]
    with pytest.raises(InputError, match=message):
        a3jax.evaluate(**options, progress=False)
    with pytest.raises(InputError, match=message):
        a3jax.perturb(**options, key=KEY)


def test_a_goal_that_is_flat_undefined_or_reversed_when_clean_is_noticed():
    with pytest.raises(InputError, match="no gradient near the clean outputs"):
        LINEAR.evaluate(eps=0, goal=lambda z, y: jnp.maximum(margin(z, y), 0))
    with pytest.raises(InputError, match="NaN on 54 clean images"):
        LINEAR.evaluate(eps=0, goal=lambda z, y: jnp.sqrt(margin(z, y)))
    assert codes(LINEAR.evaluate(eps=0, goal=lambda z, y: -margin(z, y))) == {"goal-already-met"}
