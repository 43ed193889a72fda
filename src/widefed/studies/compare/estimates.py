"""Scores with their uncertainty, from both the seeds and the finite number of test rows.

Seeds reuse the same rows, so the spread over seeds alone would shrink to nothing however few rows there
are. Each row therefore belongs to one of G fixed groups, and a score carries each group's pull on it.
Pulls are linear, so they pass through means and paired differences.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

from widefed.data.federation import Indices
from widefed.report.intervals import CONFIDENCE

GROUPS = 40

Reals = NDArray[np.float64]


def groups_of(rows: int) -> Indices:
    """The group of each row of a pool, the same for every seed."""
    return np.random.default_rng(0).permutation(rows) % GROUPS


@dataclass(frozen=True)
class Estimate:
    value: float
    pulls: Reals  # For a mean of n rows, Σ (xᵢ − x̄)/n over the group's rows.
    shares: Reals  # Of the rows, in each group.

    def __sub__(self, other: "Estimate") -> "Estimate":
        return Estimate(self.value - other.value, self.pulls - other.pulls, self.shares)


UNKNOWN = Estimate(math.nan, np.zeros(GROUPS), np.zeros(GROUPS))


def ratio(sums: Reals, counts: Reals) -> Estimate:
    """Σ sums / Σ counts, from each group's sum and count."""
    if not counts.any() or not np.isfinite(sums).all():
        return UNKNOWN
    value = sums.sum() / counts.sum()
    return Estimate(float(value), (sums - value * counts) / counts.sum(), counts / counts.sum())


def auroc(scores: Reals, positive: NDArray[np.bool_], groups: Indices) -> Estimate:
    """P(a positive row outscores a negative one), with ties as half. The pulls are DeLong's placements."""
    if positive.all() or not positive.any() or np.isnan(scores).any():
        return UNKNOWN
    sides = []
    for side, sign in ((positive, 1), (~positive, -1)):
        own, others = sign * scores[side], np.sort(sign * scores[~side])
        beaten = (np.searchsorted(others, own, "left") + np.searchsorted(others, own, "right")) / (
            2 * len(others)
        )
        sums, counts = (np.bincount(groups[side], weights, GROUPS) for weights in (beaten, np.ones(len(own))))
        sides.append(ratio(sums.astype(float), counts.astype(float)))
    return Estimate(sides[0].value, sides[0].pulls + sides[1].pulls, (sides[0].shares + sides[1].shares) / 2)


def square_root(estimate: Estimate) -> Estimate:
    """By the delta method, d√x = dx/(2√x)."""
    root = math.sqrt(estimate.value) if estimate.value >= 0 else math.nan
    return Estimate(root, estimate.pulls / (2 * root) if root > 0 else estimate.pulls, estimate.shares)


def mean(estimates: Sequence[Estimate], weights: Sequence[float] | None = None) -> Estimate:
    """Over those that are known. Rows then pull against the overall value, as a lone row must."""
    pairs = zip(estimates, weights or [1.0] * len(estimates), strict=True)
    known = [(each, weight) for each, weight in pairs if weight and not math.isnan(each.value)]
    if not known:
        return UNKNOWN
    parts = np.array([weight for _, weight in known]) / sum(weight for _, weight in known)
    value = float(parts @ [each.value for each, _ in known])
    pulls = np.array([each.pulls + each.shares * (each.value - value) for each, _ in known])
    return Estimate(value, parts @ pulls, parts @ np.array([each.shares for each, _ in known]))


def over_seeds(estimates: Sequence[Estimate]) -> tuple[float, float, int]:
    """The mean, the half-width of its interval, and how many groups of rows it rests on.

    With J seeds of deviation s, and g groups of mean pull p, the half-width is the root of
    t²_{J−1}·s²/J + t²_{g−1}·g/(g−1)·Σp². Both terms hold the luck of the split, so it errs on the wide side.
    """
    whole = mean(estimates)
    values, groups = (
        [each.value for each in estimates if not math.isnan(each.value)],
        int(np.count_nonzero(whole.shares)),
    )
    if groups < 2:
        return whole.value, math.nan, groups
    squared = _student(groups) ** 2 * groups / (groups - 1) * np.square(whole.pulls).sum()
    if len(values) > 1:
        squared += _student(len(values)) ** 2 * np.var(values, ddof=1) / len(values)
    return whole.value, math.sqrt(squared), groups


def _student(count: int) -> float:
    return float(stdtrit(count - 1, (1 + CONFIDENCE) / 2))
