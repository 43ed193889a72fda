"""Dates and times, as days since 1970 in UTC. Only a cell such as 01/02/2024 can be read in two ways."""

import warnings

import numpy as np
import pandas as pd

from widefed.data.reading import Reading
from widefed.data.records import quoted
from widefed.data.tables.cell_text import Quantities, Words
from widefed.data.tables.table import Table
from widefed.errors import InputError

ORDERS = "day-first", "month-first"
SIGNS = {"day-first": 1, "month-first": -1, None: 0}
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
        day_first, month_first = (readings[order][written] for order in ORDERS)
        # Each row votes for the order under which alone it is a date.
        votes, writers = np.isnan(month_first).astype(int) - np.isnan(day_first), table.writer_of[written]
        clues = (
            SIGNS[reading.dates],
            np.sign(np.bincount(writers, votes))[writers],
            np.sign(votes.sum()) if table.clients_apart is None else 0,
            SIGNS[remembered],
        )
        signs = np.zeros(len(votes))
        for clue in clues:
            signs = np.where(signs == 0, clue, signs)
        if (open_rows := np.flatnonzero(written)[(signs == 0) & (np.abs(day_first - month_first) > 0)]).size:
            raise InputError(
                f"In {table.where(open_rows[0])}, {name!r} holds {quoted(words.text_at(open_rows[0]))}, "
                "which could start with the day or the month. Set dates to day-first or to month-first."
            )
        values[written] = np.where(signs < 0, month_first, day_first)
        met = next(order for order, sign in SIGNS.items() if sign == signs[-1])
    values[absent[words.codes]] = np.nan
    return Quantities(values, np.isnan(values) & ~absent[words.codes], met)


def _days(texts: "pd.Series[str]") -> "pd.Series[float]":
    """NaN for a text that is no date. The strict and fast parser goes first."""
    epoch, day = pd.Timestamp(0, tz="UTC").as_unit("s"), pd.Timedelta(days=1).as_unit("s")
    days = (pd.to_datetime(texts, format="ISO8601", utc=True, errors="coerce") - epoch) / day
    # The lenient parser would swap a month above 12 with the day.
    rest = texts[days.isna() & ~texts.str.contains(r"^\d{4}\D(?:1[3-9]|[2-9]\d)")]
    with warnings.catch_warnings(action="ignore"):
        return days.fillna((pd.to_datetime(rest, format="mixed", utc=True, errors="coerce") - epoch) / day)
