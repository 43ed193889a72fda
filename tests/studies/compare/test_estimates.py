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
    found = estimates.auroc(scores.astype(float), positive, estimates.groups_of(len(rows))).value[0]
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
        seeds = [estimates.mean_of_rows(right[t], groups[t], 1)[0] for t in tests]
        value, margin, _ = estimates.over_seeds(estimates.stack(seeds))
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
    seeds = estimates.stack([estimates.mean(estimates.ratio(groups * right[:, None], groups))] * 5)
    assert estimates.over_seeds(seeds)[1] == pytest.approx(1.96 * np.sqrt(0.25 / 400), rel=0.25)


@given(st.lists(st.tuples(st.integers(0, 5), st.booleans(), st.integers(0, 2)), min_size=2, max_size=60))
def test_sets_that_are_scored_together_get_what_each_would_get_alone(rows):
    scores, positive, sets = (np.array(column) for column in zip(*rows, strict=True))
    groups = estimates.groups_of(len(rows))
    together = estimates.auroc(scores.astype(float), positive, sets * estimates.GROUPS + groups, 3)
    for each in np.unique(sets):
        alone = estimates.auroc(*(x[sets == each] for x in (scores.astype(float), positive, groups)))[0]
        assert together[each].value == pytest.approx(alone.value, nan_ok=True)
        assert together[each].influence == pytest.approx(alone.influence)


def test_an_auroc_rests_only_on_the_groups_that_hold_the_rarer_class():
    rng, positive = np.random.default_rng(0), np.arange(400) < 3
    found = estimates.auroc(rng.normal(size=400), positive, np.arange(400) % 40)
    assert estimates.over_seeds(estimates.stack([found]))[2] == [3]


def test_corrected_intervals_hold_for_all_clients_at_once():
    """Each of 30 clients has 200 rows whose true mean is 0."""
    rng, cells = np.random.default_rng(0), np.arange(30 * 200) // 5
    missed = {1: [], 30: []}
    for _ in range(200):
        found = estimates.stack([estimates.mean_of_rows(rng.normal(size=len(cells)), cells, 30)])
        for claims, outcomes in missed.items():
            value, margin, _ = estimates.over_seeds(found, claims)
            outcomes.append((abs(value) > margin).any())
    assert np.mean(missed[1]) == pytest.approx(1 - 0.95**30, abs=0.1)
    assert 0.01 <= np.mean(missed[30]) <= 0.08
