"""One real run of the linear model, and variations on it that cost no compilation."""

import dataclasses
import functools
import html.parser

import numpy as np

from a3jax import Distances
from a3jax.attacks.minimal import Minimal
from a3jax.attacks.registry import resolve
from a3jax.evaluation.identity.description import AttackDescription
from a3jax.evaluation.identity.model_identity import ModelIdentity
from a3jax.evaluation.reports import storage
from a3jax.publish import data_sets
from tests.linear import QUICK, Linear

MARKUP = """</title></td><script>document.title='ran'</script><img src=x> "quoted" R&D_1 50%"""
BATCH_SIZE = 4  # one size to compile


@functools.cache
def linear_run():
    return Linear.make().evaluate(attack=QUICK, batch_size=BATCH_SIZE)


def changed(report, **fields):
    """A report with other fields. They may be those of its description, or the report's names for them."""

    def taken(*names):
        return {name: fields.pop(name) for name in names if name in fields}

    run = report.description
    if "eps" in fields:
        fields.setdefault("radii", [fields.pop("eps")])
    if "radii" in fields:
        fields["radii"] = tuple(fields["radii"])
    if "attack" in fields:
        fields["attacks"] = (dataclasses.replace(run.attacks[0], name=fields.pop("attack")),)
    if "model_fingerprint" in fields:
        fields["model"] = ModelIdentity(fields.pop("model_fingerprint"), is_opaque=False)
    if "data_fingerprint" in fields:
        fields["data"] = fields.pop("data_fingerprint")
    threat = dataclasses.replace(run.threat, **taken("norm", "radii", "code"))
    run = dataclasses.replace(run, threat=threat, **taken("attacks", "model", "data", "seed"))
    return dataclasses.replace(report, description=run, **fields)


def varied(**fields):
    return changed(linear_run(), **fields)


def attacked_by(*attacks):
    """The fields of a run by these attacks, which are names or objects."""
    return {"attacks": tuple(AttackDescription.of(resolve(attack)[0]) for attack in attacks)}


def with_outcomes(robust, **fields):
    """A run of one-pixel images, all classified correctly, of which those in the mask are robust."""
    robust = np.asarray(robust, bool)
    picked = np.where(robust, *(np.argmax(linear_run().status == s) for s in ("robust", "broken")))
    arrays = {
        name: value[picked]
        for name, value in vars(linear_run()).items()
        if isinstance(value, np.ndarray) and name not in ("adversarial", "originals")
    }
    arrays |= {"adversarial": np.zeros((len(robust), 1), np.float32), "labels": np.zeros(len(robust), int)}
    arrays["originals"] = arrays["adversarial"][arrays["perturbed"]]
    return varied(**arrays | {"clean_accuracy": 1.0, "robust_accuracy": float(robust.mean())} | fields)


def with_distances(distances, **fields):
    """Minimal L2 distances of one-pixel images, all classified correctly."""
    known = {"norm": "L2", "eps": 9.0, "radii": [9.0], "witness_distance": np.array(distances, float)}
    return Distances(**vars(with_outcomes(np.isinf(distances), **attacked_by(Minimal()) | known | fields)))


def under(report, surrogate=None, **conditions):
    """As if it had been run with these bounds, mask or targets, or with the surrogate of this hash."""
    report = dataclasses.replace(report, **conditions)
    digests, run = report.restrictions.digests(), report.description
    goal = {"targets": digests.pop("targets")} if "targets" in digests else {}
    threat, surrogate = dataclasses.replace(run.threat, **digests), surrogate and ModelIdentity(surrogate)
    run = dataclasses.replace(run, threat=threat, goal=goal, surrogate=surrogate)
    return dataclasses.replace(report, description=run)


def cifar10_run(robust, attack="autoattack", model="a", n=10_000, eps=8 / 255, **fields):
    """As if on CIFAR-10. `robust` is a mask, or how many of the first images are."""
    known = {
        "eps": eps,
        "radii": [eps],
        "model_fingerprint": model,
        "data_fingerprint": data_sets.fingerprints()["cifar10", n],
        "source": {"model": model},
    }
    mask = np.arange(n) < robust if np.isscalar(robust) else robust
    return with_outcomes(mask, **attacked_by(attack) | known | fields)


def saved(report, folder):
    folder.mkdir(parents=True)
    storage.save_report(report, folder)
    return str(folder)


class Page(html.parser.HTMLParser):
    """A page's elements, as pairs of a tag and its attributes, and its text."""

    def __init__(self, path):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def all(self, tag):
        return [attributes for name, attributes in self.elements if name == tag]
