"""The area under the ROC curve, by counting pairs of a positive and a negative row."""

import numpy as np
from numpy.typing import NDArray

from widefed.data.federation import Indices

Reals = NDArray[np.float64]
Mask = NDArray[np.bool_]


def wins(scores: Reals | Indices, others: Reals | Indices) -> Reals:
    """For each score, how many of `others` it exceeds, with ties as half."""
    ordered = np.sort(others)
    return (np.searchsorted(ordered, scores, "left") + np.searchsorted(ordered, scores, "right")) / 2


@np.errstate(invalid="ignore")
def area(scores: Reals, is_positive: Mask) -> float:
    """P(a positive outscores a negative), which is NaN unless there are both."""
    positive, negative = np.sort(scores[is_positive]), scores[~is_positive]
    return float(wins(positive, negative).sum() / (len(positive) * len(negative)))


@np.errstate(invalid="ignore")
def areas_without_each(scores: Reals, is_positive: Mask, groups: Indices, count: int) -> Reals:
    """The area without each of `count` groups of rows, in the time of a few sorts.

    With W_gh the wins of group g's positives over h's negatives, ΣW − W_g· − W_·g + W_gg remain without g.
    """
    order = np.argsort(scores)
    scores, is_positive, groups = scores[order], is_positive[order], groups[order]
    positive, negative = scores[is_positive], scores[~is_positive]
    of_positive, of_negative = groups[is_positive], groups[~is_positive]
    positives, negatives = (np.bincount(each, minlength=count) for each in (of_positive, of_negative))
    won = np.bincount(of_positive, wins(positive, negative), count)
    lost = np.bincount(of_negative, len(positive) - wins(negative, positive), count)
    # Ordered by group first, a positive also beats every negative of an earlier group.
    keys = groups * len(scores) + np.searchsorted(scores, scores)
    within = np.bincount(of_positive, wins(keys[is_positive], keys[~is_positive]), count)
    within = within - positives * (negatives.cumsum() - negatives)
    pairs = (len(positive) - positives) * (len(negative) - negatives)
    areas: Reals = (won.sum() - won - lost + within) / pairs
    return areas
