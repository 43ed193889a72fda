"""Dates and times, as days since 1970 in UTC. Only a cell such as 01/02/2024 can be read in two ways."""

import re
import threading
import warnings

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from widefed.data.reading import ReadOptions
from widefed.data.tables.questions import OpenQuestions, Question
from widefed.data.tables.table import Table, matches
from widefed.data.tables.text_column import Parsed, TextColumn, first_clue, uncontradicted
from widefed.text import quoted

SIGNS = {"day-first": 1, "month-first": -1, None: 0}
YEAR_FIRST = r"^\d{4}[-/.]\d\d?[-/.]\d\d?(?:$|[ T])"
YEAR_LAST = r"^(\d\d?)[-/.] ?(\d\d?)[-/.] ?(\d{4}|\d\d)($|,? .*)"
MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
BEFORE_YEAR = rf"(?:[a-z]+,? )?(?:\d\d?[a-z]*\.?[- ]{MONTH}|{MONTH}\.? \d\d?[a-z]*)\.?,?[- ]"
SPELLED = rf"(?i)^{BEFORE_YEAR}\d\d"
# For Arrow, whose \d is only 0 to 9. Dates are also written in other scripts' digits.
ANY_DATE = f"{YEAR_FIRST}|{YEAR_LAST}|{SPELLED}".replace(r"\d", r"\p{Nd}")
TWO_DIGIT_YEARS = ((r"69|[7-9]\d", 19), (r"\d\d", 20))  # From 1969 to 2068, as in POSIX.
FULL_YEAR = re.compile(rf"(?i)(?:{BEFORE_YEAR})?(\d{{4}})")
# The calendar repeats in cycles, and pandas can hold every date of the one that starts in this year.
FIRST_YEAR, CYCLE_YEARS, CYCLE_DAYS = 1800, 400, 146_097
STARTS_IN_CYCLE = r"(?:1[89]|2[01])\d\d"
HAS_OFFSET = r"[T ].*[+-]"
# A name such as CST stands for several zones. A and P are short for AM and PM.
NAMED_ZONE = r"(?::\d\d(?:\.\d+)?|\d ?[AaPp][Mm]) ?(?!(?:[AP]M?|UTC|GMT|Z)\b)[A-Z]{1,5}(?: \d{4})?$"
# Two threads that each change and restore the filters of warnings could leave them changed.
_WARNING_FILTERS = threading.Lock()


def read_dates(table: Table, name: str, text: TextColumn, reading: ReadOptions, fitted: str | None) -> Parsed:
    """`fitted` is the order of day and month seen in training, for a file that does not show its own."""
    if not matches(text.distinct, ANY_DATE).any():
        return Parsed.without_values(text, reading)
    texts: pd.Series[str] = pd.Series(text.distinct, dtype="str")

    def days_by_row(dates: "pd.Series[str]") -> NDArray[np.float64]:
        return np.asarray(_days(dates).reindex(texts.index), np.float64)[text.codes]

    values = days_by_row(texts[texts.str.contains(YEAR_FIRST) | texts.str.contains(SPELLED)])
    order = None
    if len(year_last := texts[texts.str.match(YEAR_LAST)]):
        for years, century in TWO_DIGIT_YEARS:
            pattern = rf"^(\d\d?\D ?\d\d?\D ?)({years})($|,? )"
            year_last = year_last.str.replace(pattern, rf"\g<1>{century}\2\3", regex=True)
        rows = np.flatnonzero(texts.index.isin(year_last.index)[text.codes])
        day_first, month_first = (
            days_by_row(year_last.str.replace(YEAR_LAST, iso, regex=True))[rows]
            for iso in (r"\3-\2-\1\4", r"\3-\1-\2\4")
        )
        # A row that is a valid date in only one order votes for that order.
        votes = np.isnan(month_first).astype(int) - np.isnan(day_first)
        scopes = table.scope_of[rows]
        by_scope = np.sign(np.bincount(scopes, votes))[scopes]
        by_table = 0 if reading.rows_are_secret else np.sign(votes.sum())
        usual = uncontradicted(SIGNS[fitted], votes) if reading.protects_examples else SIGNS[fitted]
        signs = first_clue(SIGNS[reading.dates], by_scope, by_table, usual)
        if len(ambiguous := rows[(signs == 0) & (np.abs(day_first - month_first) > 0)]):
            message = (
                f"In {table.where(ambiguous[0])}, {name!r} holds {quoted(text.at(ambiguous[0]))}, "
                "which could start with the day or the month. Set dates to day-first or to month-first."
            )
            raise OpenQuestions(Question(message, name, "dates", ("day-first", "month-first")))
        values[rows] = np.where(signs < 0, month_first, day_first)
        order = next(each for each, sign in SIGNS.items() if sign == signs[-1])
    absent = text.missing(reading, quantity=True)[text.codes]
    values[absent] = np.nan
    return Parsed(values, np.isnan(values) & ~absent, order)


def _days(texts: "pd.Series[str]") -> "pd.Series[float]":
    """NaN for a text that is not a date.

    pandas counts nanoseconds before version 3, and after it if one text has them. They reach only from 1677
    to 2262, so a date such as 9999-12-31 is read in another cycle of the calendar.
    """
    cycles = np.zeros(len(texts))
    if (is_other := ~texts.str.match(STARTS_IN_CYCLE).to_numpy(bool)).any():
        cells = texts.to_numpy(object, copy=True)
        cells[is_other], cycles[is_other] = zip(*map(_in_cycle, cells[is_other]), strict=True)
        texts = pd.Series(cells, texts.index)
    return _days_in_cycle(texts) + CYCLE_DAYS * cycles


def _in_cycle(text: str) -> tuple[str, int]:
    """The same date in the cycle from `FIRST_YEAR`, and by how many cycles the true one is later."""
    if not (found := FULL_YEAR.match(text)):
        return text, 0
    cycles, year = divmod(int(found[1]) - FIRST_YEAR, CYCLE_YEARS)
    return f"{text[: found.start(1)]}{FIRST_YEAR + year}{text[found.end(1) :]}", cycles


def _days_in_cycle(texts: "pd.Series[str]") -> "pd.Series[float]":
    """The strict parser is tried first, because it is fast."""
    days = pd.Series(np.nan, texts.index)
    # The strict parser of pandas 2 gives a time without an offset that of the time before it.
    has_offset = texts.str.contains(HAS_OFFSET)
    for rows in (has_offset, ~has_offset):
        days[rows] = _parsed_days(texts[rows], "ISO8601")
    if not len(rest := texts[days.isna()]):
        return days
    # The lenient parser would swap a month above 12 with the day, and in pandas 2 ignore a zone's name.
    rest = rest[~rest.str.contains(r"^\d{4}\D(?:1[3-9]|[2-9]\d)") & ~rest.str.contains(NAMED_ZONE)]
    with _WARNING_FILTERS, warnings.catch_warnings(action="ignore"):
        return days.fillna(_parsed_days(rest, "mixed"))


def _parsed_days(texts: "pd.Series[str]", form: str) -> "pd.Series[float]":
    epoch, day = pd.Timestamp(0, tz="UTC").as_unit("s"), pd.Timedelta(days=1).as_unit("s")
    return (pd.to_datetime(texts, format=form, utc=True, errors="coerce") - epoch) / day
