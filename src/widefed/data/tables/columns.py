"""Inferring what a column holds: numbers, booleans, dates, durations, categories or identifiers."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from widefed.data.reading import ReadOptions
from widefed.data.tables.dates import ANY_DATE, read_dates
from widefed.data.tables.durations import CLOCK_WITHOUT_SECONDS, read_durations
from widefed.data.tables.identifiers import MIN_IDENTIFIER_ROWS, name_hint
from widefed.data.tables.mixed_levels import doubtful_labels, holds_levels
from widefed.data.tables.numbers import SAMPLE_ROWS, NumberReader
from widefed.data.tables.questions import OpenQuestions, Question
from widefed.data.tables.table import Table, as_mask, is_text, matches, mostly_match
from widefed.data.tables.text_column import Parsed, TextColumn
from widefed.data.tasks import MAX_INFERRED_CLASSES
from widefed.text import quoted

MAX_CATEGORIES = 1_000
MAX_MARKERS = 5  # More different words than this are unlikely to all mean a missing value.
TRUE, FALSE = ("true", "yes", "1"), ("false", "no", "0")
DIGITS = r"^(?:'|=\")?(\d+)\"?$"  # In a spreadsheet, '02139 and ="02139" keep the leading zero.

Kind = Literal["number", "boolean", "date", "duration", "category", "identifier", "empty", "too varied"]


@dataclass(frozen=True)
class Column:
    name: str
    kind: Kind
    values: NDArray[Any]  # For each row, a real (NaN if missing), or for a category its index in `levels`.
    levels: list[str] | None = None
    convention: str | None = None


class ColumnReader:
    def __init__(self, table: Table, reading: ReadOptions, usual_decimal: str | None = None) -> None:
        self._table, self._reading = table, reading
        self.numbers = NumberReader(table, reading, usual_decimal)

    def infer(self, name: str) -> Column:
        """A column that holds mostly numbers or dates must hold nothing else, unless it holds levels."""
        cells = self._table.columns[name]
        if pa.types.is_duration(cells.type):
            return _column(name, "duration", self._parse(name, "duration", TextColumn.of(cells)))
        numbers = None if name in self._table.categorical else self.numbers.cast(name)
        if numbers and not self._may_hold_padded_codes(name):
            return _column(name, "number", numbers)
        text = TextColumn.of(cells)
        codes = self._padded_codes(name, text)
        holds_codes = codes is not None or name in self._table.categorical
        if numbers and not holds_codes:
            return _column(name, "number", numbers)
        text = codes or text
        absent = text.missing(self._reading)
        if (absent | text.among(TRUE + FALSE)).all() and text.among(TRUE[:2] + FALSE[:2]).any():
            return self.read_as(name, "boolean")
        failed: dict[Kind, Parsed] = {}
        kinds: tuple[Kind, ...] = ("date",) if holds_codes else ("number", "date", "duration")
        for kind in kinds:
            parsed = self._parse(name, kind, text)
            is_doubtful = parsed.invalid.any() or parsed.convention == CLOCK_WITHOUT_SECONDS
            if kind == "duration" and is_doubtful and len(text.distinct) <= MIN_IDENTIFIER_ROWS:
                continue  # A few values such as "1:10" and "1:20", or "1 day" and "longer", are categories.
            if not parsed.invalid.any():
                return _column(name, kind, parsed)
            failed[kind] = parsed
        present = np.count_nonzero((~absent).take(text.codes))
        unique = present >= MIN_IDENTIFIER_ROWS and (~absent).sum() >= 0.9 * present
        if unique and name_hint(name):
            return Column(name, "identifier", text.codes)
        for kind, parsed in failed.items():
            # In the wrong order of day and month, most dates are invalid.
            in_wrong_order = kind == "date" and self._reading.dates and mostly_match(text.distinct, ANY_DATE)
            if _is_mostly_valid(text, parsed) or (in_wrong_order and not np.isnan(parsed.values).all()):
                if kind == "number" and holds_levels(text, parsed):
                    return self.categories(name, text)
                remedy = " Or name the column in categorical or drop."
                raise self._invalid(name, kind, text, parsed, remedy, may_drop=True)
        if unique or len(text.distinct) > MAX_CATEGORIES:
            return Column(name, "identifier" if unique else "too varied", text.codes)
        return self.categories(name, text)

    def _may_hold_padded_codes(self, name: str) -> bool:
        cells = self._table.columns[name]
        if not is_text(cells) or matches(cells[:SAMPLE_ROWS], r"\d[^\d\s\"]").any():
            return False
        # Most cells start with 1 to 9, or have one character. Comparisons show that faster than a pattern.
        starts_otherwise = pc.or_(pc.less(cells, "1"), pc.greater_equal(cells, ":"))
        others = cells.filter(pc.and_(starts_otherwise, pc.greater(pc.binary_length(cells), 1)))
        return bool(matches(others, r"^[^\d.,+-]*0\d").any())

    def _padded_codes(self, name: str, text: TextColumn) -> TextColumn | None:
        """The column, if it holds codes such as 02139. A code that has lost its zeros gets them back."""
        absent = text.missing(self._reading, quantity=True)
        if not (absent | matches(text.distinct, DIGITS)).all() or not self._may_hold_padded_codes(name):
            return None
        digits = pc.replace_substring_regex(text.distinct, DIGITS, r"\1")
        lengths = np.asarray(pc.utf8_length(digits))
        widths = np.unique(lengths[as_mask(pc.starts_with(digits, "0")) & (lengths > 1) & ~absent])
        # Among 5, 23 and 140, a stray 07 is a number.
        if not len(widths) or (widths.max() == 2 and (lengths[~absent] != 2).any()):
            return None
        if len(widths) == 1:
            digits = pc.utf8_lpad(digits, int(widths[0]), "0")
        return TextColumn.of(pc.if_else(absent, "", digits).take(text.codes))

    def numeric_target(self, name: str) -> Column | None:
        """None if the column holds labels that are not numbers."""
        if numbers := self.numbers.cast(name):
            return Column(name, "number", numbers.values, convention=numbers.convention)
        cells, task = self._table.columns[name], self._reading.task
        text = TextColumn.of(cells)
        if is_text(cells) and task != "classification":
            seconds = self._parse(name, "duration", text).values
            if not np.isnan(seconds).any() and (task or len(text.distinct) > MAX_INFERRED_CLASSES):
                return Column(name, "duration", seconds)
        if task == "regression":
            return self.read_as(name, "number")
        parsed = self.numbers.parse(name, text)
        if not np.isnan(parsed.values).any():
            return Column(name, "number", parsed.values)
        parsed = Parsed(parsed.values, np.isnan(parsed.values))
        if task is None and _is_mostly_valid(text, parsed):
            if holds_levels(text, parsed):
                parsed = Parsed(parsed.values, doubtful_labels(text, parsed))
            if parsed.invalid.any():
                raise self._invalid(name, "number", text, parsed, " Or set task to classification.")
        return None

    def holds_codes(self, name: str) -> bool:
        """Whether the file shows that the column's values are not quantities, even if they are numbers."""
        if name in self._table.categorical:
            return True
        cells = self._table.columns[name]
        return self._may_hold_padded_codes(name) and bool(self._padded_codes(name, TextColumn.of(cells)))

    def read_as(self, name: str, kind: Kind, convention: str | None = None) -> Column:
        """A column that is known to hold numbers, booleans, dates or durations."""
        parsed = self.numbers.cast(name) if kind == "number" else None
        if parsed is None:
            text = TextColumn.of(self._table.columns[name])
            parsed = self._parse(name, kind, text, convention)
            if parsed.invalid.any():
                raise self._invalid(name, kind, text, parsed)
        return Column(name, kind, parsed.values, convention=parsed.convention)

    def categories(self, name: str, text: TextColumn | None = None, limited: bool = True) -> Column:
        text = text or TextColumn.of(self._table.columns[name])
        if limited and len(text.distinct) > MAX_CATEGORIES:
            message = (
                f"The column {name!r} has {len(text.distinct):,} different values, and the limit is "
                f"{MAX_CATEGORIES:,} categories. Merge some, or name the column in drop, group or numeric."
            )
            raise OpenQuestions(Question(message, name, "drop", (name,)))
        levels, codes = text.levels(name, self._reading.letter_case, text.missing(self._reading))
        return Column(name, "category", codes, levels)

    def _parse(self, name: str, kind: Kind, text: TextColumn, convention: str | None = None) -> Parsed:
        if kind == "number":
            return self.numbers.parse(name, text, convention)
        if kind == "duration":
            return read_durations(self._table.columns[name], text, self._reading, convention)
        if kind == "date":
            return read_dates(self._table, name, text, self._reading, convention)
        values = np.select([text.among([*TRUE, "1.0"]), text.among([*FALSE, "0.0"])], [1.0, 0.0], np.nan)
        invalid = np.isnan(values) & ~text.missing(self._reading, quantity=True)
        return Parsed(values[text.codes], invalid[text.codes])

    def _invalid(
        self,
        name: str,
        kind: Kind,
        text: TextColumn,
        parsed: Parsed,
        remedy: str = "",
        may_drop: bool = False,
    ) -> OpenQuestions:
        row, count = int(parsed.invalid.argmax()), int(parsed.invalid.sum())
        others = f" (the first of {count:,} such cells)" if count > 1 else ""
        message = (
            f"The column {name!r} holds {kind}s, but {self._table.where(row)} has {quoted(text.at(row))}"
            f"{others}. Correct the cell, or list that text in missing if it means no value.{remedy}"
        )
        words = np.flatnonzero(np.bincount(text.codes[parsed.invalid]))
        if len(words) <= MAX_MARKERS:
            return OpenQuestions(
                Question(message, name, "missing", tuple(text.distinct.take(words).to_pylist()))
            )
        return OpenQuestions(
            Question(message, name, "drop", (name,)) if may_drop else Question(message, name)
        )


def _is_mostly_valid(text: TextColumn, parsed: Parsed) -> bool:
    """By rows or by distinct values, because one marker of a missing value can fill most of a column."""
    valid = ~np.isnan(parsed.values)
    if not valid.any():
        return not parsed.invalid.any()
    spellings = [np.count_nonzero(np.bincount(text.codes[rows])) for rows in (valid, parsed.invalid)]
    return bool(valid.sum() >= parsed.invalid.sum() or spellings[0] > spellings[1])


def _column(name: str, kind: Kind, parsed: Parsed) -> Column:
    kind = "empty" if np.isnan(parsed.values).all() else kind
    return Column(name, kind, parsed.values, convention=parsed.convention)
