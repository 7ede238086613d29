"""Two runs compared image by image."""

import numpy as np
import pytest

from a3jax import Finding, InputError, publish
from tests.saved_runs import (
    attacked_by,
    linear_run,
    under,
    varied,
    with_distances,
    with_outcomes,
)


def pair(both, first, second, neither, **fields):
    counts = [both, first, second, neither]
    return with_outcomes(np.repeat([1, 1, 0, 0], counts)), with_outcomes(
        np.repeat([1, 0, 1, 0], counts), **fields
    )


def test_the_paired_statistics_of_a_textbook_case():
    """Cavo et al.'s table, whose interval is from the R package contingencytables."""
    comparison = publish.compare(*pair(59, 16, 6, 80))
    assert comparison.robust.difference == pytest.approx(-10 / 161)
    assert comparison.robust.interval == pytest.approx((-0.1182, -0.0045), abs=5e-5)
    assert comparison.robust.p_value == pytest.approx(
        2 * (1 + 22 + 231 + 1540 + 7315 + 26334 + 74613) / 2**22
    )
    assert comparison.robust.only_second.tolist() == list(range(75, 81))
    assert (comparison.clean.difference, comparison.clean.p_value) == (0, 1)
    assert "not significant" in str(comparison)
    assert "59 images withstood both runs, so the best known accuracy is 36.65%" in str(comparison)


@pytest.mark.parametrize(
    ("fields", "conclusion"),
    [
        ({}, "A broke more images"),
        ({"model_fingerprint": "b"}, "B is the more robust"),
        ({"model_fingerprint": "b", "findings": [Finding("loop", "")]}, "Mind the findings"),
        ({"model_fingerprint": "b", **attacked_by("pgd")}, "drawn: both the models and the attacks differ"),
        ({"norm": "L2"}, "drawn: the threat models differ"),
    ],
)
def test_a_comparison_concludes_only_what_it_can(fields, conclusion):
    assert conclusion in str(publish.compare(*pair(10, 0, 10, 10, **fields)))


def test_a_comparison_names_the_conditions_that_differ():
    first, second = pair(10, 0, 10, 10)
    comparison = publish.compare(first, under(second, "b", mask=np.ones((1, 1), bool)))
    assert "drawn: the runs differ in the mask and the surrogate" in str(comparison)


def test_runs_on_other_images_are_not_compared():
    for other, cause in (
        (with_outcomes([1], data_fingerprint=""), "the first has 60 and the second 1"),
        (varied(labels=linear_run().labels + (np.arange(60) > 6), data_fingerprint=""), "first at image 7"),
        (varied(data_fingerprint=""), "pixels differ"),
        (with_distances([1]), "holds minimal distances"),
    ):
        with pytest.raises(InputError, match=cause):
            publish.compare(linear_run(), other)
