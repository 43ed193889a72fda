"""What each column of a table holds: numbers, booleans, dates, durations, categories or identifiers."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from widefed.data.reading import Reading
from widefed.data.records import quoted
from widefed.data.tables.cell_text import Quantities, Words
from widefed.data.tables.dates import read_dates
from widefed.data.tables.durations import IN_TWO_PARTS, read_durations
from widefed.data.tables.identifiers import FEWEST_TO_IDENTIFY, naming_of
from widefed.data.tables.numbers import ROWS_SAMPLED, NumberReader
from widefed.data.tables.table import Table, flags, is_text
from widefed.data.tasks import MOST_INFERRED_CLASSES
from widefed.errors import InputError

MOST_CATEGORIES = 1_000
TRUE, FALSE = ("true", "yes", "1"), ("false", "no", "0")
DIGITS = r"^(?:'|=\")?(\d+)\"?$"  # Spreadsheets are told by '02139 or ="02139" to keep the zero.

Kind = Literal["number", "boolean", "date", "duration", "category", "identifier", "empty"]


@dataclass(frozen=True)
class Column:
    name: str
    kind: Kind
    values: NDArray[Any]  # For each row a real, with NaN if missing, or for a category its place in `levels`.
    levels: list[str] | None = None
    convention: str | None = None


class ColumnReader:
    def __init__(self, table: Table, reading: Reading, usual_decimal: str | None = None) -> None:
        self._table, self._reading = table, reading
        self._numbers = NumberReader(table, reading, usual_decimal)

    def infer(self, name: str) -> Column:
        """A column that mostly holds numbers or dates must hold nothing else."""
        cells, is_category = self._table.columns[name], name in self._table.categorical
        if pa.types.is_duration(cells.type):
            return _quantities(name, "duration", self._attempt(name, "duration", Words.of(cells), None))
        codes = self._padded_codes(name)
        if not (codes or is_category) and (plain := self._numbers.plain(name)):
            return _quantities(name, "number", plain)
        words = codes or Words.of(cells)
        absent = words.missing(self._reading)
        if (absent | words.among(TRUE + FALSE)).all() and words.among(TRUE[:2] + FALSE[:2]).any():
            return self.read_as(name, "boolean")
        attempts: dict[Kind, Quantities] = {}
        kinds: tuple[Kind, ...] = ("date",) if codes or is_category else ("number", "date", "duration")
        for kind in kinds:
            attempt = self._attempt(name, kind, words, None)
            # A few values such as 1:10 and 1:20, or 1 day and longer, are categories.
            if kind != "duration" or len(words.texts) > FEWEST_TO_IDENTIFY or _plainly_durations(attempt):
                attempts[kind] = attempt
                if not attempt.odd.any():
                    return _quantities(name, kind, attempt)
        present = int((~absent[words.codes]).sum())
        unique = present >= FEWEST_TO_IDENTIFY and (~absent).sum() >= 0.9 * present
        if unique and naming_of(name):
            return Column(name, "identifier", words.codes)
        for kind, attempt in attempts.items():
            if _mostly_read(words, attempt):
                raise self._odd_cell(name, kind, words, attempt, "or the column in categorical or drop")
        return Column(name, "identifier", words.codes) if unique else self.categories(name, words)

    def _padded_codes(self, name: str) -> Words | None:
        """The column, if it holds codes such as 02139. One that has lost its zeros gets them back."""
        cells = self._table.columns[name]
        if (
            not is_text(cells)
            or pc.any(pc.match_substring_regex(cells[:ROWS_SAMPLED], r"\d[^\d\s\"]")).as_py()
        ):
            return None
        if not pc.any(pc.match_substring_regex(cells, r"^[^\d.,+-]*0\d")).as_py():
            return None
        words = Words.of(cells)
        absent = words.missing(self._reading, quantity=True)
        if not (absent | flags(pc.match_substring_regex(words.texts, DIGITS))).all():
            return None
        digits = pc.replace_substring_regex(words.texts, DIGITS, r"\1")
        lengths = np.asarray(pc.utf8_length(digits))
        widths = np.unique(lengths[flags(pc.starts_with(digits, "0")) & (lengths > 1) & ~absent])
        # Among 5, 23 and 140, a stray 07 is a number.
        if not len(widths) or (widths.max() == 2 and (lengths[~absent] != 2).any()):
            return None
        if len(widths) == 1:
            digits = pc.utf8_lpad(digits, int(widths[0]), "0")
        return Words.of(pc.if_else(absent, "", digits).take(words.codes))

    def numeric_target(self, name: str) -> Column | None:
        """None if the column holds labels that are not numbers."""
        if plain := self._numbers.plain(name):
            return Column(name, "number", plain.values, convention=plain.convention)
        cells, task = self._table.columns[name], self._reading.task
        words = Words.of(cells)
        if is_text(cells) and task != "classification":
            seconds = self._attempt(name, "duration", words, None).values
            if not np.isnan(seconds).any() and (task or len(words.texts) > MOST_INFERRED_CLASSES):
                return Column(name, "duration", seconds)
        if task == "regression":
            return self.read_as(name, "number")
        attempt = self._numbers.careful(name, words)
        if not np.isnan(attempt.values).any():
            return Column(name, "number", attempt.values)
        attempt = Quantities(attempt.values, np.isnan(attempt.values))
        if self._reading.task is None and _mostly_read(words, attempt):
            raise self._odd_cell(name, "number", words, attempt, "or set task to classification")
        return None

    def holds_codes(self, name: str) -> bool:
        """Whether the file shows that the column's values are no quantities, even if they are numbers."""
        return name in self._table.categorical or self._padded_codes(name) is not None

    def read_as(self, name: str, kind: Kind, convention: str | None = None) -> Column:
        """A column that is known to hold numbers, booleans, dates or durations."""
        attempt = self._numbers.plain(name) if kind == "number" else None
        if attempt is None:
            words = Words.of(self._table.columns[name])
            attempt = self._attempt(name, kind, words, convention)
            if attempt.odd.any():
                raise self._odd_cell(name, kind, words, attempt, "if it means no value")
        return Column(name, kind, attempt.values, convention=attempt.convention)

    def categories(self, name: str, words: Words | None = None, limited: bool = True) -> Column:
        words = words or Words.of(self._table.columns[name])
        if limited and len(words.texts) > MOST_CATEGORIES:
            raise InputError(
                f"The column {name!r} has {len(words.texts):,} different values, and the limit is "
                f"{MOST_CATEGORIES:,} categories. Merge some, or name the column in drop, group or numeric."
            )
        levels, codes = words.levels(name, self._reading.letter_case, words.missing(self._reading))
        return Column(name, "category", codes, levels)

    def _attempt(self, name: str, kind: Kind, words: Words, convention: str | None) -> Quantities:
        if kind == "number":
            return self._numbers.careful(name, words, convention)
        if kind == "duration":
            return read_durations(self._table.columns[name], words, self._reading, convention)
        if kind == "date":
            return read_dates(self._table, name, words, self._reading, convention)
        values = np.select([words.among([*TRUE, "1.0"]), words.among([*FALSE, "0.0"])], [1.0, 0.0], np.nan)
        odd = np.isnan(values) & ~words.missing(self._reading, quantity=True)
        return Quantities(values[words.codes], odd[words.codes])

    def _odd_cell(self, name: str, kind: Kind, words: Words, attempt: Quantities, remedy: str) -> InputError:
        row, count = int(attempt.odd.argmax()), int(attempt.odd.sum())
        others = f" ({count:,} cells are odd)" if count > 1 else ""
        return InputError(
            f"The column {name!r} holds {kind}s, but {self._table.where(row)} has "
            f"{quoted(words.text_at(row))}{others}. Mend the cell, or name that text in missing, {remedy}."
        )


def _mostly_read(words: Words, attempt: Quantities) -> bool:
    """By rows or by different values, since one marker of no value can fill most of a column."""
    read = ~np.isnan(attempt.values)
    spellings = [len(np.unique(words.codes[rows])) for rows in (read, attempt.odd)]
    return bool(read.sum() >= attempt.odd.sum() or spellings[0] > spellings[1])


def _quantities(name: str, kind: Kind, read: Quantities) -> Column:
    return Column(
        name, "empty" if np.isnan(read.values).all() else kind, read.values, convention=read.convention
    )


def _plainly_durations(attempt: Quantities) -> bool:
    return not attempt.odd.any() and attempt.convention != IN_TWO_PARTS
