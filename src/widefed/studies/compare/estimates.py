"""Scores with their uncertainty, from both the seeds and the finite number of test rows.

Seeds reuse the same rows, so the spread over seeds alone would shrink to nothing however few rows there
are. Each row therefore belongs to one of G fixed groups, and a score carries each group's influence on it.
Influences are linear, so they pass through means and paired differences.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import stdtrit

from widefed.data.federation import Indices
from widefed.data.trees import Tree
from widefed.engine.auroc import Mask, Reals, wins
from widefed.engine.metrics import Metric
from widefed.report.intervals import CONFIDENCE

GROUPS = 40


def groups_of(rows: int) -> Indices:
    """The group of each row of a pool, the same for every seed."""
    return np.random.default_rng(0).permutation(rows) % GROUPS


@dataclass(frozen=True)
class Estimate:
    """A score, or an array of them. The last axis of the other two has an entry for each group."""

    value: Any  # NaN where it is unknown.
    influence: Reals  # For a mean of n rows, Σ (xᵢ − x̄)/n over the group's rows.
    shares: Reals  # The share of the rows that each group has.

    def __sub__(self, other: "Estimate") -> "Estimate":
        return Estimate(self.value - other.value, self.influence - other.influence, self.shares)

    def __getitem__(self, index: Any) -> "Estimate":
        return Estimate(self.value[index], self.influence[index], self.shares[index])

    def scaled(self, factor: Any, shift: Any = 0) -> "Estimate":
        return Estimate(
            self.value * factor + shift, self.influence * np.asarray(factor)[..., None], self.shares
        )


UNKNOWN = Estimate(math.nan, np.zeros(GROUPS), np.zeros(GROUPS))


def stack(estimates: Sequence[Estimate]) -> Estimate:
    return Estimate(*(np.array([getattr(each, name) for each in estimates]) for name in vars(UNKNOWN)))


@np.errstate(all="ignore")
def ratio(sums: Reals, counts: Reals) -> Estimate:
    """Σ sums / Σ counts, from each group's sum and count."""
    total = counts.sum(-1, keepdims=True)
    value = sums.sum(-1, keepdims=True) / total
    known = np.isfinite(value)
    influence, shares = (np.where(known, each / total, 0) for each in (sums - value * counts, counts))
    return Estimate(np.where(known, value, np.nan)[..., 0], influence, shares)


def auroc(scores: Reals, positive: Mask, cells: Indices, sets: int = 1) -> Estimate:
    """For each set of rows, P(a positive outscores a negative), with ties as half.

    A row's cell is its set × GROUPS + its group. DeLong's placements are the terms of the mean.
    """
    of_rows, sides = cells // GROUPS, []
    # Ordered by set first, a row also beats every row of an earlier set.
    keys = of_rows * len(scores) + np.unique(scores, return_inverse=True)[1]
    for side in (positive, ~positive):
        others = np.bincount(of_rows[~side], minlength=sets)
        beaten = wins(keys[side], keys[~side]) - (others.cumsum() - others)[of_rows[side]]
        with np.errstate(invalid="ignore"):
            shares = np.where(np.isnan(scores[side]), np.nan, beaten / others[of_rows[side]])
        sides.append(mean_of_rows(shares if side is positive else 1 - shares, cells[side], sets))
    first, second = sides
    value = np.where(np.isnan(second.value), np.nan, first.value)
    # The rarer class decides how much is known, so only its groups count.
    has_fewer = np.count_nonzero(first.shares, axis=1) <= np.count_nonzero(second.shares, axis=1)
    shares = np.where(has_fewer[:, None], first.shares, second.shares)
    return Estimate(value, first.influence + second.influence, shares)


def mean_of_rows(values: Reals, cells: Indices, sets: int) -> Estimate:
    sums, counts = (np.bincount(cells, each, sets * GROUPS).reshape(sets, GROUPS) for each in (values, None))
    return ratio(sums.astype(float), counts.astype(float))


def jackknife(metric: Metric, parts: Sequence[Sequence[Tree]], sizes: Indices) -> Estimate:
    """For any metric, from each group's `parts`. Of g groups, j has the influence (g − 1)/g·(θ̄ − θ₋ⱼ),

    where θ₋ⱼ is the score without that group, and θ̄ is the mean of those.
    """
    present = np.flatnonzero(sizes)
    groups = [parts[group] for group in present.tolist()]
    if not math.isfinite(value := metric.or_nan([part for group in groups for part in group])):
        return UNKNOWN
    without = np.array(metric.without_each(groups))
    without[~np.isfinite(without)] = value
    influence = np.zeros(GROUPS)
    influence[present] = (len(present) - 1) / len(present) * (without.mean() - without)
    return Estimate(value, influence, sizes / sizes.sum())


@np.errstate(all="ignore")
def mean(estimates: Estimate, weights: Any = 1.0) -> Estimate:
    """The mean of the known ones along the first axis.

    Influence is then relative to that mean, so that a client with a single row has some.
    """
    known = ~np.isnan(estimates.value)
    parts = np.nan_to_num((known.T * weights).T / (known.T * weights).T.sum(0))
    values = np.where(known, estimates.value, 0)
    value = (parts * values).sum(0)
    influence = estimates.influence + estimates.shares * (values - value)[..., None]
    means = ((parts[..., None] * each).sum(0) for each in (influence, estimates.shares))
    return Estimate(np.where(parts.any(0), value, np.nan), *means)


@np.errstate(all="ignore")
def root_mean_square(squares: Estimate) -> Estimate:
    """For each seed, R + (x − R²)/(2R), where R² is the seeds' mean. Their mean is then exactly R."""
    root = np.sqrt(mean(squares).value)
    return squares.scaled(1 / np.where(root > 0, 2 * root, 1), root / 2)


@np.errstate(all="ignore")
def explained_share(errors: Estimate, variances: Estimate) -> Estimate:
    """For each seed, 1 − ρ − (e − ρv)/V, where ρ = E/V is the ratio of the seeds' means. Their mean is R²."""
    variance = mean(variances).value
    unexplained = mean(errors).value / variance
    return (errors - variances.scaled(unexplained)).scaled(-1 / variance, 1 - unexplained)


@np.errstate(all="ignore")
def over_seeds(estimates: Estimate, claims: int = 1) -> tuple[Any, Any, Any]:
    """Along the first axis: the mean, the half-width of its interval, and the groups of rows it rests on.

    With J seeds of deviation s, and g groups of mean influence p, the half-width is the root of
    t²_{J−1}·s²/J + t²_{g−1}·g/(g−1)·Σp². Both terms include the randomness of the split, so it errs wide.
    The intervals of several `claims` hold all at once, by Bonferroni's correction. So far out, a few seeds'
    own quantile is huge, so the two terms then share Welch's degrees of freedom.
    """
    overall, tail = mean(estimates), (1 - CONFIDENCE) / 2
    groups, seeds = np.count_nonzero(overall.shares, axis=-1), (~np.isnan(estimates.value)).sum(0)
    of_rows = groups / (groups - 1) * np.square(overall.influence).sum(-1)
    of_seeds = np.nansum(np.square(estimates.value - overall.value), 0) / np.maximum(seeds * (seeds - 1), 1)
    variances, degrees = np.array([of_rows, of_seeds]), np.array([groups - 1, np.maximum(seeds - 1, 1)])
    squared = (stdtrit(degrees, 1 - tail) ** 2 * variances).sum(0)
    if claims > 1:
        welch = variances.sum(0) ** 2 / (variances**2 / degrees).sum(0)
        squared = np.fmax(squared, stdtrit(welch, 1 - tail / claims) ** 2 * variances.sum(0))
    return overall.value, np.sqrt(squared), groups
