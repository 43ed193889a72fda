"""Dates and times, as days since 1970 in UTC. Only a cell such as 01/02/2024 can be read in two ways."""

import warnings

import numpy as np
import pandas as pd

from widefed.data.reading import Reading
from widefed.data.records import quoted
from widefed.data.tables.table import Table
from widefed.data.tables.words import Quantities, Words
from widefed.errors import InputError

YEAR_FIRST = r"^\d{4}[-/.]\d\d?[-/.]\d\d?(?:$|[ T])"
YEAR_LAST = r"^(\d\d?)[-/.] ?(\d\d?)[-/.] ?(\d{4}|\d\d)($|,? .*)"
MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
SPELLED = rf"(?i)^(?:[a-z]+,? )?(?:\d\d?[a-z]*\.?[- ]{MONTH}|{MONTH}\.? \d\d?[a-z]*)\.?,?[- ]\d\d"


def read_dates(
    table: Table, name: str, words: Words, reading: Reading, remembered: str | None = None
) -> Quantities:
    """`remembered` is the order of day and month that training met, for a file that does not show its own."""
    texts: pd.Series[str] = pd.Series(words.texts, dtype="str")
    absent = words.missing(reading, quantity=True)
    days = _days(texts[texts.str.contains(YEAR_FIRST) | texts.str.contains(SPELLED)]).reindex(texts.index)
    values, met = np.asarray(days, np.float64)[words.codes], None
    year_last = texts[texts.str.match(YEAR_LAST)]
    if len(year_last):
        # As POSIX has it, a two-digit year lies from 1969 to 2068.
        year_last = year_last.str.replace(
            r"^(\d\d?\D ?\d\d?\D ?)(69|[7-9]\d)($|,? )", r"\g<1>19\2\3", regex=True
        )
        year_last = year_last.str.replace(r"^(\d\d?\D ?\d\d?\D ?)(\d\d)($|,? )", r"\g<1>20\2\3", regex=True)
        readings = {
            order: _days(year_last.str.replace(YEAR_LAST, iso, regex=True))
            .reindex(texts.index)
            .to_numpy()[words.codes]
            for order, iso in (("day-first", r"\3-\2-\1\4"), ("month-first", r"\3-\1-\2\4"))
        }
        written = texts.index.isin(year_last.index)[words.codes]
        for origin in np.unique(table.origin_of[written]):
            rows = np.flatnonzero(written & (table.origin_of == origin))
            met = (
                reading.dates or _order_shown(readings, rows) or _order_shown(readings, written) or remembered
            )
            differing = rows[np.abs(readings["day-first"][rows] - readings["month-first"][rows]) > 0]
            if met is None and len(differing):
                raise InputError(
                    f"In {table.where(differing[0])}, {name!r} holds {quoted(words.text_at(differing[0]))}, "
                    "which could start with the day or the month. Set dates to day-first or to month-first."
                )
            values[rows] = readings[met or "day-first"][rows]
    values[absent[words.codes]] = np.nan
    return Quantities(values, np.isnan(values) & ~absent[words.codes], met)


def _order_shown(readings: dict[str, np.ndarray], rows: np.ndarray) -> str | None:
    """The order under which more of these rows are dates, if there is one."""
    failures = {order: int(np.isnan(days[rows]).sum()) for order, days in readings.items()}
    return min(failures, key=failures.__getitem__) if len(set(failures.values())) > 1 else None


def _days(texts: "pd.Series[str]") -> "pd.Series[float]":
    """NaN for a text that is no date. The strict and fast parser goes first."""
    epoch, day = pd.Timestamp(0, tz="UTC").as_unit("s"), pd.Timedelta(days=1).as_unit("s")
    days = (pd.to_datetime(texts, format="ISO8601", utc=True, errors="coerce") - epoch) / day
    # The lenient parser would swap a month above 12 with the day.
    rest = texts[days.isna() & ~texts.str.contains(r"^\d{4}\D(?:1[3-9]|[2-9]\d)")]
    with warnings.catch_warnings(action="ignore"):
        return days.fillna((pd.to_datetime(rest, format="mixed", utc=True, errors="coerce") - epoch) / day)
