"""A column's cells as text, with each distinct value stored and cleaned once."""

import unicodedata
from collections import Counter
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from widefed.data.federation import Indices
from widefed.data.reading import ReadOptions, names_in
from widefed.data.records import natural_codes
from widefed.data.tables.questions import OpenQuestions, Question
from widefed.data.tables.table import Cells, as_mask, as_text, matches, name_key
from widefed.text import quoted

# These mean a missing value, in any letter case.
MISSING = ("", "?", "na", "n/a", "nan", "null", "#n/a", "<na>")
# These do so only among numbers or dates. Elsewhere they could be categories.
MISSING_QUANTITY = ("-", "--", "–", "—", ".", "none", "nat", "n.a.")
# Anything but printable ASCII, a space at either end or beside another, or an opening quote.
MAY_NEED_CLEANING = r'[^ -~]|^[ "]| $|  '


@dataclass(frozen=True)
class TextColumn:
    distinct: Cells
    codes: Indices  # For each row, an index into `distinct`.

    @classmethod
    def of(cls, cells: Cells) -> Self:
        raw = dictionary_encoded(cells if pa.types.is_integer(cells.type) else as_text(cells))
        texts = as_text(raw.dictionary)
        if not matches(texts, MAY_NEED_CLEANING).any():
            return cls(texts, np.asarray(raw.indices, np.int64))
        texts = _with_composed_accents(texts)
        texts = pc.replace_substring_regex(texts, r"[\x{feff}\x{200b}]", "")
        texts = pc.utf8_trim(pc.replace_substring_regex(texts, r"[\s\p{Z}]+", " "), " ")
        # The CSV parser leaves the quotes on a cell that had a space before them.
        clean = dictionary_encoded(pc.replace_substring_regex(texts, r'^"([^"]*)"$', r"\1"))
        return cls(clean.dictionary, np.asarray(clean.indices, np.int64)[np.asarray(raw.indices)])

    @cached_property
    def lower_case(self) -> Cells:
        return pc.utf8_lower(self.distinct)

    def among(self, spellings: tuple[str, ...] | list[str]) -> NDArray[np.bool_]:
        """For each distinct value, whether it is one of these in any letter case."""
        known = pa.array([spelling.lower() for spelling in spellings], self.distinct.type)
        return as_mask(pc.is_in(self.lower_case, known))

    def missing(self, reading: ReadOptions, quantity: bool = False) -> NDArray[np.bool_]:
        return self.among([*MISSING, *names_in(reading.missing), *(MISSING_QUANTITY if quantity else ())])

    def at(self, row: int) -> str:
        return str(self.distinct[int(self.codes[row])].as_py())

    def levels(
        self, name: str, letter_case: str | None, absent: NDArray[np.bool_]
    ) -> tuple[list[str], Indices]:
        """The categories in natural order, and each row's. The `absent` values all become ""."""
        texts = ["" if gone else text for text, gone in zip(self.distinct.to_pylist(), absent, strict=True)]
        # pandas writes 7 as 7.0 in a file where the column has a gap.
        integers = {text for text in texts if text.removeprefix("-").isdigit()}
        texts = [text[:-2] if text.endswith(".0") and text[:-2] in integers else text for text in texts]
        if letter_case != "keep":
            totals: Counter[str] = Counter()
            for text, count in zip(texts, np.bincount(self.codes, minlength=len(texts)), strict=True):
                totals[text] += count
            commonest = {name_key(text): text for text, _ in reversed(totals.most_common())}
            for position, text in enumerate(texts):
                texts[position] = commonest[name_key(text)]
                if texts[position] != text and letter_case is None:
                    message = (
                        f"The column {name!r} holds both {quoted(texts[position])} and {quoted(text)}. Set "
                        "letter_case to ignore if they are the same, or to keep if they differ."
                    )
                    raise OpenQuestions(Question(message, name, "letter_case", ("ignore",)))
        levels, codes = natural_codes(texts)
        return levels, codes[self.codes]


def _with_composed_accents(texts: Cells) -> Cells:
    """NFC. Before Arrow 26, its own `utf8_normalize` takes accented letters apart and leaves them so."""
    not_ascii = pc.invert(pc.string_is_ascii(texts))
    composed = [unicodedata.normalize("NFC", text) for text in texts.filter(not_ascii).to_pylist()]
    return pc.replace_with_mask(texts, not_ascii, pa.array(composed, texts.type))


def dictionary_encoded(cells: Cells) -> Cells:
    """One array, in whose dictionary null is a value like any other."""
    whole = cells.combine_chunks() if isinstance(cells, pa.ChunkedArray) else cells
    return whole.dictionary_encode(null_encoding="encode")


@dataclass(frozen=True)
class Parsed:
    """The result of parsing a column as numbers, booleans, dates or durations."""

    values: NDArray[np.float64]  # For each row. It is NaN where the cell is missing or invalid.
    invalid: NDArray[np.bool_]  # For each row, whether the cell is neither missing nor of this kind.
    convention: str | None = None  # Such as the decimal mark or the order of day and month.

    @classmethod
    def without_values(cls, text: TextColumn, reading: ReadOptions, convention: str | None = None) -> Self:
        """For a column in which no cell is of this kind."""
        absent = text.missing(reading, quantity=True)
        invalid = (~absent).take(text.codes) if absent.any() else np.ones(len(text.codes), bool)
        return cls(np.broadcast_to(np.nan, len(invalid)), invalid, convention)


def first_clue(*clues: Any) -> Indices:
    """For each row, the first clue that is not 0. A clue is 1 or -1 for one of two conventions."""
    return np.asarray(reduce(lambda found, clue: np.where(found == 0, clue, found), clues))


def uncontradicted(clue: Any, shown: NDArray[Any]) -> Indices:
    """The clue, or 0 where some row shows the other convention.

    A secret row may not decide how another is read, but it may stop the run before that one is misread.
    """
    return np.where(np.isin(np.negative(clue), shown), 0, clue)
