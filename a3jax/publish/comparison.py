"""Two runs or attacks on the same images, compared image by image."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import scipy

from a3jax.core.errors import InputError
from a3jax.evaluation.reports.report import Distances, Report
from a3jax.output import tables
from a3jax.publish import runs
from a3jax.publish.attack_names import attack_key, attack_label
from a3jax.publish.styles import PLAIN, conditions

_LEVEL = 0.05


class Difference(NamedTuple):
    """How many more images one attack leaves robust than another, as a mean over seeds.

    Attributes:
        images: The difference. It is negative where the first attack is the stronger.
        standard_error: Its standard error, in images, for a test set drawn at random.
        p_value: The p-value of the exact two-sided sign-flip test.
    """

    images: float
    standard_error: float
    p_value: float


def paired_difference(first: np.ndarray, second: np.ndarray) -> Difference:
    """Compares two attacks image by image.

    Every seed sees the same images, so seeds don't add independent observations. Each image therefore
    gives one number: how many more seeds it withstood under the first attack than under the second. If
    the attacks are alike, each of those numbers is as likely to have the other sign, and the p-value is
    the share of all choices of signs whose sum is at least as far from 0 as the real one. With one seed
    this is McNemar's exact test.

    Args:
        first: Whether each image withstood the first attack, with a row for each seed.
        second: The same for the second attack.
    """
    first, second = np.atleast_2d(np.asarray(first, bool), np.asarray(second, bool))
    if first.shape != second.shape or first.ndim != 2 or not first.size:
        raise InputError(
            "A paired test needs two arrays of one shape, with a row for each seed and a column for each "
            f"image. These have the shapes {first.shape} and {second.shape}."
        )
    seeds, images = first.shape
    by_image = first.sum(axis=0) - second.sum(axis=0)
    error = math.sqrt(images) * float(by_image.std())
    return Difference(int(by_image.sum()) / seeds, error / seeds, _sign_flip_p_value(by_image))


def _sign_flip_p_value(differences: np.ndarray) -> float:
    """Computes the exact p-value. SciPy's `permutation_test` would list all choices of signs, or sample."""
    # The distribution of the sum of the positive differences. Those of one size add a binomial to it.
    chances = np.ones(1)
    for size, count in enumerate(np.bincount(np.abs(differences))[1:], 1):
        of_size = np.zeros(size * count + 1)
        of_size[::size] = scipy.stats.binom.pmf(np.arange(count + 1), count, 0.5)
        chances = np.convolve(chances, of_size)
    smaller_side = min(differences[differences > 0].sum(), -differences[differences < 0].sum())
    return min(2 * float(chances[: smaller_side + 1].sum()), 1.0)


@dataclasses.dataclass(frozen=True, eq=False)
class Paired:
    """Whether each image is classified correctly in each of two runs. Only disagreements carry evidence."""

    first: np.ndarray
    second: np.ndarray

    @property
    def only_first(self) -> np.ndarray:
        return np.flatnonzero(self.first & ~self.second)

    @property
    def only_second(self) -> np.ndarray:
        return np.flatnonzero(self.second & ~self.first)

    @property
    def difference(self) -> float:
        """The second accuracy less the first."""
        return (len(self.only_second) - len(self.only_first)) / len(self.first)

    @property
    def interval(self) -> tuple[float, float]:
        """Agresti and Min's 95% interval: Wald's, after adding a half to each of the four counts."""
        n, lost, gained = len(self.first) + 2, len(self.only_first) + 0.5, len(self.only_second) + 0.5
        spread = float(scipy.stats.norm.isf(_LEVEL / 2)) * math.sqrt(lost + gained - (gained - lost) ** 2 / n)
        return max((gained - lost - spread) / n, -1), min((gained - lost + spread) / n, 1)

    @property
    def p_value(self) -> float:
        """The p-value of McNemar's exact test, two-sided."""
        return paired_difference(self.first, self.second).p_value


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """Two runs compared image by image, as `compare` returns them. It prints as a summary.

    `clean` and `robust` each have the `difference` in accuracy (the second run's minus the first's), its 95%
    `interval` and McNemar's `p_value`. Their `only_first` and `only_second` list the images that are
    classified correctly in that run alone.
    """

    names: tuple[str, str]
    reports: tuple[Report, Report]
    clean: Paired
    robust: Paired

    @property
    def obstacles(self) -> list[str]:
        """The reasons, if any, why the difference can't be put down to just the models or the attacks."""
        a, b = self.reports
        found, differences = [], a.description.differences(b.description)
        if differences.keys() & {"norm", "norm code", "eps"}:
            found.append("the threat models differ")
        if differing := [name for name in a.conditions | b.conditions if name in differences]:
            found.append(f"the runs differ in the {' and the '.join(differing)}")
        # Other radii change the search.
        if not self._same_model and (attack_key(a), a.radii) != (attack_key(b), b.radii):
            found.append("both the models and the attacks differ")
        return found

    @property
    def _same_model(self) -> bool:
        return self.reports[0].description.has_model_of(self.reports[1].description)

    def __repr__(self) -> str:
        settings = tables.markdown(map(_setting_row, "AB", self.names, self.reports))
        outcomes = tables.markdown([_row("Clean", self.clean), _row("Robust", self.robust)])
        return "\n\n".join([settings, outcomes, "\n".join(self._conclusions())])

    def _conclusions(self) -> Iterator[str]:
        robust, n = self.robust, self.reports[0].n
        yield f"Paired on the same {n:,} images. The p-values are from McNemar's exact test."
        if randomised := any(report.stochastic for report in self.reports):
            yield "A randomised model's images count by their majority over keys."
        for run, report in zip("AB", self.reports, strict=True):
            if report.cut_short:
                yield f"The attack of {run} was cut short by its budget."
        if self.obstacles:
            yield f"No conclusion can be drawn: {', and '.join(self.obstacles)}."
            return
        higher, lower = "BA" if robust.difference > 0 else "AB"
        if robust.p_value >= _LEVEL:
            yield "The difference in robust accuracy is not significant at the 5% level."
        elif self._same_model:
            yield f"The model is the same, and {lower} broke more images, at the 5% level."
        else:
            yield f"{higher} is the more robust under this attack, at the 5% level."
        if not self._same_model and any(report.findings for report in self.reports):
            yield "Mind the findings: a model that hides its gradients only looks robust."
        if self._same_model and not randomised:
            both = int(np.sum(robust.first & robust.second))
            yield f"{both:,} images withstood both runs, so the best known accuracy is {both / n:.2%}."


def compare(
    first: runs.RunOrFolder, second: runs.RunOrFolder, *, names: Sequence[str] | None = None
) -> Comparison:
    """Tests whether two runs differ in clean and robust accuracy, by pairing their results on each image.

    `first` and `second` are reports, or their folders. Both must be finished, and on the same images. `names`
    says what to call their models.
    """
    opened = [runs.open_finished(*named) for named in runs.name_each([first, second], names)]
    (a, a_name), (b, b_name) = opened
    for report, name in opened:
        if isinstance(report, Distances):
            raise InputError(
                f"The run of {name} holds minimal distances, so it has no one radius to compare at. "
                "`a3jax table --eps=RADIUS` sets its accuracy beside that of other runs."
            )
    if a.data_fingerprint != b.data_fingerprint:
        if a.n != b.n:
            cause = f"the first has {a.n:,} and the second {b.n:,}"
        elif not np.array_equal(a.labels, b.labels):
            cause = f"their labels differ, first at image {np.argmax(a.labels != b.labels)}"
        else:
            cause = "their labels agree but their pixels differ, as after other preprocessing"
        raise InputError(
            f"The two runs are on different images: {cause}. A paired comparison needs the same images in "
            "the same order, so evaluate both with the same data and the same n."
        )
    clean = Paired(a.status != "misclassified", b.status != "misclassified")
    return Comparison((a_name, b_name), (a, b), clean, Paired(a.robust, b.robust))


def _setting_row(run: str, name: str, report: Report) -> dict[str, str]:
    return {
        "Run": run,
        "Model": name,
        "Threat model": PLAIN.with_conditions(PLAIN.threat(report.norm, report.eps), conditions(report)),
        "Attack": attack_label(report),
        "Gradients": f"{report.backward_passes:,}",
        "Findings": ", ".join(finding.code for finding in report.findings) or "none",
    }


def _row(title: str, paired: Paired) -> dict[str, str]:
    low, high = paired.interval
    return {
        "Accuracy": title,
        "A": f"{paired.first.mean():.2%}",
        "B": f"{paired.second.mean():.2%}",
        "Only A": f"{len(paired.only_first):,}",
        "Only B": f"{len(paired.only_second):,}",
        "B - A, points": f"{100 * paired.difference:+.2f}",
        "95% interval": f"{100 * low:+.2f} to {100 * high:+.2f}",
        "p": f"{paired.p_value:.2g}" if paired.p_value > 1e-300 else "below 1e-300",
    }
