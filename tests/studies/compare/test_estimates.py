"""The intervals of a comparison, against scikit-learn and known coverage."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

from widefed.studies.compare import estimates


@given(st.lists(st.tuples(st.integers(0, 5), st.booleans()), min_size=2, max_size=50))
def test_auroc_is_scikit_learns_with_ties(rows):
    scores, positive = (np.array(column) for column in zip(*rows, strict=True))
    found = estimates.auroc(scores.astype(float), positive, estimates.groups_of(len(rows))).value
    assert (
        found == pytest.approx(roc_auc_score(positive, scores))
        if len(set(positive)) == 2
        else np.isnan(found)
    )


@pytest.mark.parametrize("same_rows", [True, False])
def test_intervals_cover_the_truth_where_the_spread_over_seeds_would_not(same_rows):
    """Each of 200 rows is answered rightly with chance 0.8, once for all. Ten seeds test on 20% or all."""
    rng, groups = np.random.default_rng(0), estimates.groups_of(200)
    margins, covered = [], []
    for _ in range(300):
        right = rng.random(200) < 0.8
        tests = [rng.permutation(200)[: 200 if same_rows else 40] for _ in range(10)]
        value, margin, _ = estimates.over_seeds(
            [
                estimates.ratio(*(np.bincount(groups[t], w, 40) for w in (right[t], np.ones(len(t)))))
                for t in tests
            ]
        )
        margins.append(margin)
        covered.append(abs(value - 0.8) <= margin)
    assert np.mean(covered) >= 0.92
    binomial = 1.96 * np.sqrt(0.8 * 0.2 / 200)
    assert (
        np.mean(margins) == pytest.approx(binomial, rel=0.1)
        if same_rows
        else np.mean(margins) < 1.6 * binomial
    )


def test_clients_with_one_test_row_each_still_have_sampling_noise():
    right, groups = np.random.default_rng(0).random(400) < 0.5, np.eye(40)[estimates.groups_of(400)]
    whole = estimates.mean(
        [estimates.ratio(row * value, row) for row, value in zip(groups, right, strict=True)]
    )
    assert estimates.over_seeds([whole] * 5)[1] == pytest.approx(1.96 * np.sqrt(0.25 / 400), rel=0.25)
