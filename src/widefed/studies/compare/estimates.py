"""Scores with their uncertainty, from both the seeds and the finite number of test rows.

Seeds reuse the same rows, so the spread over seeds alone would shrink to nothing however few rows there
are. Each row therefore belongs to one of G fixed groups, and a score carries each group's influence on it.
Influences are linear, so they pass through means and paired differences.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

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
    value: float
    influence: Reals  # For a mean of n rows, Σ (xᵢ − x̄)/n over the group's rows.
    shares: Reals  # The share of the rows that each group has.

    def __sub__(self, other: "Estimate") -> "Estimate":
        return Estimate(self.value - other.value, self.influence - other.influence, self.shares)


UNKNOWN = Estimate(math.nan, np.zeros(GROUPS), np.zeros(GROUPS))


def ratio(sums: Reals, counts: Reals) -> Estimate:
    """Σ sums / Σ counts, from each group's sum and count."""
    if not counts.any() or not np.isfinite(sums).all():
        return UNKNOWN
    value = sums.sum() / counts.sum()
    return Estimate(float(value), (sums - value * counts) / counts.sum(), counts / counts.sum())


def auroc(scores: Reals, positive: Mask, groups: Indices) -> Estimate:
    """P(a positive row outscores a negative one), with ties as half. DeLong's placements are its terms."""
    if positive.all() or not positive.any() or np.isnan(scores).any():
        return UNKNOWN
    sides = []
    for side, sign in ((positive, 1), (~positive, -1)):
        own, others = sign * scores[side], sign * scores[~side]
        beaten = wins(own, others) / len(others)
        sums, counts = (np.bincount(groups[side], weights, GROUPS) for weights in (beaten, np.ones(len(own))))
        sides.append(ratio(sums.astype(float), counts.astype(float)))
    first, second = sides
    return Estimate(first.value, first.influence + second.influence, (first.shares + second.shares) / 2)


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


def square_root(estimate: Estimate) -> Estimate:
    """By the delta method, d√x = dx/(2√x)."""
    root = math.sqrt(estimate.value) if estimate.value >= 0 else math.nan
    return Estimate(root, estimate.influence / (2 * root if root > 0 else 1), estimate.shares)


def mean(estimates: Sequence[Estimate], weights: Sequence[float] | None = None) -> Estimate:
    """The mean of the known ones. Influence is then relative to that mean, so a single row has some."""
    pairs = zip(estimates, weights or [1.0] * len(estimates), strict=True)
    known = [(each, weight) for each, weight in pairs if weight and not math.isnan(each.value)]
    if not known:
        return UNKNOWN
    shares = np.array([weight for _, weight in known]) / sum(weight for _, weight in known)
    value = float(shares @ [each.value for each, _ in known])
    influence = np.array([each.influence + each.shares * (each.value - value) for each, _ in known])
    return Estimate(value, shares @ influence, shares @ np.array([each.shares for each, _ in known]))


def over_seeds(estimates: Sequence[Estimate]) -> tuple[float, float, int]:
    """The mean, the half-width of its interval, and how many groups of rows it rests on.

    With J seeds of deviation s, and g groups of mean influence p, the half-width is the root of
    t²_{J−1}·s²/J + t²_{g−1}·g/(g−1)·Σp². Both terms include the randomness of the split, so it errs wide.
    """
    overall = mean(estimates)
    values = [each.value for each in estimates if not math.isnan(each.value)]
    groups = int(np.count_nonzero(overall.shares))
    if groups < 2:
        return overall.value, math.nan, groups
    squared = _t_quantile(groups) ** 2 * groups / (groups - 1) * np.square(overall.influence).sum()
    if len(values) > 1:
        squared += _t_quantile(len(values)) ** 2 * np.var(values, ddof=1) / len(values)
    return overall.value, math.sqrt(squared), groups


def _t_quantile(count: int) -> float:
    return float(stdtrit(count - 1, (1 + CONFIDENCE) / 2))
