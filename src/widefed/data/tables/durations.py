"""Lengths of time, and times of day, in seconds."""

import numpy as np
import pandas as pd
import pyarrow as pa

from widefed.data.reading import Reading
from widefed.data.tables.table import Cells
from widefed.data.tables.words import Quantities, Words

_NUMBER = r"\d+(?:\.\d+)?"
_CLOCK = r"\d+:[0-5]\d(?::[0-5]\d(?:\.\d+)?)?"
# A lone 5m or 5s could be metres or a size, so single letters count only in a run such as 1h 30m.
DURATION = (
    rf"-?(?:(?:\d+ days?,? \+?)?{_CLOCK}"
    rf"|(?:{_NUMBER} ?(?:days?|hours?|hrs?|minutes?|mins?|seconds?|secs?|h|ms),? ?)+"
    rf"|(?:{_NUMBER} ?[dhms] ?){{2,}}"
    rf"|P(?:\d+W)?(?:-?\d+D)?(?:T(?:{_NUMBER}[HMS])+)?)"
)
SECOND = pd.Timedelta(seconds=1).as_unit("s")


def read_durations(cells: Cells, words: Words, reading: Reading) -> Quantities:
    """`words` are those of the `cells`."""
    if pa.types.is_duration(cells.type):
        return Quantities(np.asarray(cells.to_pandas() / SECOND, np.float64), np.zeros(len(cells), bool))
    texts: pd.Series[str] = pd.Series(words.texts, dtype="str")
    written = texts[texts.str.fullmatch(DURATION) & texts.str.contains(r"\d")]
    # Python writes -1 day, 23:00:00 for what pandas writes as -1 days +23:00:00.
    written = written.str.replace(r"^(-\d+ days?),? (\d+:)", r"\1 +\2", regex=True)
    written = written.str.replace(r"^([^:]*:\d\d)$", r"\1:00", regex=True)
    written = written.str.replace(r"(hr|min|sec)s", r"\1", regex=True).str.replace(
        r"(\d ?)d\b", r"\1D", regex=True
    )
    seconds = (pd.to_timedelta(written, errors="coerce") / SECOND).reindex(texts.index)
    absent = words.missing(reading, quantity=True)
    values = np.where(absent, np.nan, np.asarray(seconds, np.float64))
    return Quantities(values[words.codes], (np.isnan(values) & ~absent)[words.codes])
