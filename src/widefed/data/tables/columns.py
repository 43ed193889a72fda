"""What each column of a table holds: numbers, booleans, dates, categories, or names for its rows."""

import re
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from widefed.data.reading import Reading
from widefed.data.records import quoted
from widefed.data.tables.dates import read_dates
from widefed.data.tables.numbers import NumberReader
from widefed.data.tables.table import Table
from widefed.data.tables.words import Quantities, Words
from widefed.errors import InputError

MOST_CATEGORIES = 1_000
TRUE, FALSE = ("true", "yes", "1"), ("false", "no", "0")
# Fewer rows than this can all differ by chance.
FEWEST_TO_IDENTIFY = 20
IDENTIFIER_NAME = re.compile(
    r"(?i:(?:^|[\W_])(?:id|uuid|guid|mrn)$|^id[\W_]|^unnamed|^column \d+$"
    r"|^(?:#|index|idx|key|row|no\.?|nr\.?)$"
    r"|^(?:patient|record|case|subject|customer|account|serial|sample|row)[\W_]?(?:id|no|nr|num|number)\.?$)"
    r"|[a-z]I[Dd]$"
)

Kind = Literal["number", "boolean", "date", "category", "identifier", "empty"]


@dataclass(frozen=True)
class Column:
    name: str
    kind: Kind
    values: NDArray[Any]  # For each row a real, with NaN if missing, or for a category its place in `levels`.
    levels: list[str] | None = None
    convention: str | None = None


class ColumnReader:
    def __init__(self, table: Table, reading: Reading) -> None:
        self._table, self._reading = table, reading
        self._numbers = NumberReader(table, reading)

    def infer(self, name: str) -> Column:
        """A column that mostly holds numbers or dates must hold nothing else."""
        if plain := self._numbers.plain(name):
            return _quantities(name, "number", plain)
        words = Words.of(self._table.columns[name])
        absent = words.missing(self._reading)
        if (absent | words.among(TRUE + FALSE)).all() and words.among(TRUE[:2] + FALSE[:2]).any():
            return self.read_as(name, "boolean")
        attempts: dict[Kind, Quantities] = {}
        for kind in ("number", "date"):
            attempts[kind] = attempt = self._attempt(name, kind, words, None)
            if not attempt.odd.any():
                return _quantities(name, kind, attempt)
        present = int((~absent[words.codes]).sum())
        unique = present >= FEWEST_TO_IDENTIFY and (~absent).sum() >= 0.9 * present
        if unique and IDENTIFIER_NAME.search(name):
            return Column(name, "identifier", words.codes)
        for kind, attempt in attempts.items():
            if _mostly_read(words, attempt):
                raise self._odd_cell(name, kind, words, attempt, "or the column in categorical or drop")
        return Column(name, "identifier", words.codes) if unique else self.categories(name, words)

    def numeric_target(self, name: str) -> Column | None:
        """None if the column holds labels that are not numbers."""
        if self._reading.task == "regression":
            return self.read_as(name, "number")
        if plain := self._numbers.plain(name):
            return Column(name, "number", plain.values)
        words = Words.of(self._table.columns[name])
        attempt = self._numbers.careful(name, words)
        if not np.isnan(attempt.values).any():
            return Column(name, "number", attempt.values)
        attempt = Quantities(attempt.values, np.isnan(attempt.values))
        if self._reading.task is None and _mostly_read(words, attempt):
            raise self._odd_cell(name, "number", words, attempt, "or set task to classification")
        return None

    def read_as(self, name: str, kind: Kind, convention: str | None = None) -> Column:
        """A column that is known to hold numbers, booleans or dates."""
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
                f"{MOST_CATEGORIES:,} categories. Group them, or name the column in drop."
            )
        levels, codes = words.levels(name, self._reading.letter_case, words.missing(self._reading))
        return Column(name, "category", codes, levels)

    def _attempt(self, name: str, kind: Kind, words: Words, convention: str | None) -> Quantities:
        if kind == "number":
            return self._numbers.careful(name, words, convention)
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


def numbers_its_rows(column: Column, groups: NDArray[np.int64]) -> bool:
    """Whether whole numbers count the rows in any order, or differ in nearly all under a name such as id.

    The count may start again in each of the `groups`, which are the files and clients.
    """
    values, named = column.values, IDENTIFIER_NAME.search(column.name)
    fewest = FEWEST_TO_IDENTIFY // 2 if named else FEWEST_TO_IDENTIFY
    if column.kind != "number" or (values[:1000] % 1 > 0).any() or "year" in column.name.lower():
        return False
    for within in (np.zeros_like(groups), groups):
        order = np.lexsort((values, within))
        gaps = np.diff(values[order])[np.diff(within[order]) == 0]
        counts = (
            len(gaps) and (gaps > 0).mean() >= 0.9
            if named
            else gaps.all() and 10 * (gaps == 1).sum() >= 9 * len(gaps)
        )
        if counts and len(values) >= fewest * (len(values) - len(gaps)):
            return True
    return False
