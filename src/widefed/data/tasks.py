"""Deciding whether numeric targets name classes or are quantities."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from widefed.data.reading import MOST_CLASSES
from widefed.errors import InputError

# Whole numbers with up to this many values are taken for class labels.
MOST_INFERRED_CLASSES = 20


def names_classes(values: NDArray[Any], task: str | None) -> bool:
    if task:
        return task == "classification"
    distinct = np.unique(values)
    return len(distinct) <= 2 or (len(distinct) <= MOST_INFERRED_CLASSES and not (distinct % 1).any())


def require_classes(count: int, name: str, fewest: int = 2) -> None:
    if count < fewest:
        raise InputError(
            f"The target {name!r} has the same value in every row, so there is nothing to learn."
        )
    if count > MOST_CLASSES:
        raise InputError(
            f"The target {name!r} has {count:,} different values, and the limit is {MOST_CLASSES:,} classes. "
            "Check target, or for numbers set task to regression."
        )


def spell_number(value: float) -> str:
    return str(int(value)) if value % 1 == 0 else str(value)
