"""Telling categories such as 1, 2, 3+ or K, 1, 2 from measurements with a stray word."""

import numpy as np
from numpy.typing import NDArray

from widefed.data.tables.table import matches
from widefed.data.tables.text_column import Parsed, TextColumn

MAX_LEVELS = 20
# The numbers among levels recur, whereas most measurements occur once.
MIN_ROWS_PER_NUMBER = 3
# A word in fewer rows than this, or in a smaller share of them, may be a mistake.
MIN_WORD_ROWS, MIN_WORD_SHARE = 3, 0.01

_NUMBER = r"\d+(?:[.,]\d+)?"
# A bound, a range or a subclass is a level however rare it is: <5, 3+, 3 or more, 1-2, 2a.
LEVEL = (
    rf"^(?:(?:[<>]=?|[≤≥]|(?:under|over|above|below|up to|less than|more than|at least) ) ?{_NUMBER}"
    rf"|{_NUMBER} ?(?:\+|plus|(?:or|and|&) (?:more|less|fewer|over|under|above|below|older|up))"
    rf"|{_NUMBER} ?(?:[-–]|to) ?{_NUMBER}"
    r"|\d[a-c]\d?)$"
)
NO_ANSWER = (
    r"^(?:[^\pL\pN+]+|x+|n\.? ?[adkr]\.?|n/[dk]|d\.?k\.?|unk(?:nown)?|miss(?:ing)?|refused|declined|pending"
    r"|tbd|err(?:or)?|#.*|-?inf|nat|undefined|don.?t know|not? .*)$"
)


def holds_levels(text: TextColumn, parsed: Parsed) -> bool:
    """Whether a column that `parsed` only partly as numbers is categories.

    With few values that recur, one input for each loses nothing, whatever the words mean.
    """
    numbers, words = _rows_of_each(text, ~np.isnan(parsed.values)), _rows_of_each(text, parsed.invalid)
    if np.count_nonzero(numbers + words) > MAX_LEVELS:
        return False
    distinct = np.unique(parsed.values[~np.isnan(parsed.values)])
    is_count = not (distinct % 1).any() and (np.diff(distinct) == 1).all()  # Too few rows may show no repeat.
    if numbers.sum() < MIN_ROWS_PER_NUMBER * len(distinct) and not is_count:
        return False
    is_frequent = words >= max(MIN_WORD_ROWS, MIN_WORD_SHARE * (numbers + words).sum())
    return bool((is_frequent | ((words > 0) & matches(text.lower_case, LEVEL))).any())


def doubtful_labels(text: TextColumn, parsed: Parsed) -> NDArray[np.bool_]:
    """The rows of a target of levels whose word may be no class: it is rare, or it may mean no answer."""
    is_rare = (_rows_of_each(text, parsed.invalid) < MIN_WORD_ROWS) & ~matches(text.lower_case, LEVEL)
    return np.asarray(parsed.invalid & (is_rare | matches(text.lower_case, NO_ANSWER))[text.codes])


def _rows_of_each(text: TextColumn, rows: NDArray[np.bool_]) -> NDArray[np.int64]:
    return np.bincount(text.codes[rows], minlength=len(text.distinct))
