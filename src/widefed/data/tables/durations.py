"""Lengths of time, and times of day, in seconds."""

import numpy as np
import pandas as pd
import pyarrow as pa

from widefed.data.reading import ReadOptions
from widefed.data.tables.table import Cells, matches
from widefed.data.tables.text_column import Parsed, TextColumn

_NUMBER = r"\d+(?:\.\d+)?"
_CLOCK = r"\d+:[0-5]\d:[0-5]\d(?:\.\d+)?"
_UNITS = "weeks?|days?|hours?|hrs?|minutes?|mins?|seconds?|secs?|h|ms"
DURATION = (
    rf"-?(?:(?:\d+ days?,? \+?)?{_CLOCK}"
    rf"|(?:{_NUMBER} ?(?:{_UNITS}),? ?)+"
    rf"|(?:{_NUMBER} ?[dhms] ?){{2,}}"
    rf"|P(?:\d+W)?(?:-?\d+D)?(?:T(?:{_NUMBER}[HMS])+)?)"
)
# A lone 5m could be metres, so it counts only beside other durations.
ONE_LETTER = rf"{_NUMBER} ?[dms]"
# 40:00 could be hours or minutes. That makes no difference in a column that holds nothing else.
TWO_PARTS = r"\d+:[0-5]\d"
CLOCK_WITHOUT_SECONDS, UNITS = "hours:minutes", "units"  # The two conventions.
PANDAS_SPELLINGS = (
    (r"^(-\d+ days?),? (\d+:)", r"\1 +\2"),  # Python's -1 day, 23:00:00
    (r"(hr|min|sec)s", r"\1"),
    (r"(\d ?)d\b", r"\1D"),
    (r"weeks?", "W"),
)
SECOND = pd.Timedelta(seconds=1).as_unit("s")


def read_durations(cells: Cells, text: TextColumn, reading: ReadOptions, convention: str | None) -> Parsed:
    """`text` holds the `cells` as text. `convention` is the one seen in training, if any."""
    if pa.types.is_duration(cells.type):
        return Parsed(np.asarray(cells.to_pandas() / SECOND, np.float64), np.zeros(len(cells), bool), UNITS)
    if not matches(text.distinct, f"^(?:{DURATION}|{ONE_LETTER}|{TWO_PARTS})$").any():
        return Parsed.without_values(text, reading, convention or CLOCK_WITHOUT_SECONDS)
    texts: pd.Series[str] = pd.Series(text.distinct, dtype="str")
    with_units = texts.str.fullmatch(DURATION) & texts.str.contains(r"\d")
    convention = convention or (UNITS if with_units.any() else CLOCK_WITHOUT_SECONDS)
    if convention == CLOCK_WITHOUT_SECONDS:
        written = texts[texts.str.fullmatch(TWO_PARTS)] + ":00"
    else:
        written = texts[with_units | texts.str.fullmatch(ONE_LETTER)]
    for pattern, replacement in PANDAS_SPELLINGS:
        written = written.str.replace(pattern, replacement, regex=True)
    seconds = (pd.to_timedelta(written, errors="coerce") / SECOND).reindex(texts.index)
    absent = text.missing(reading, quantity=True)
    values = np.where(absent, np.nan, np.asarray(seconds, np.float64))
    return Parsed(values[text.codes], (np.isnan(values) & ~absent)[text.codes], convention)
