"""A column's cells as text: each different spelling once, tidied, and which rows have it."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from widefed.data.federation import Indices
from widefed.data.reading import Reading, names_in
from widefed.data.records import natural_order, quoted
from widefed.data.tables.table import Cells, as_text, flags, fold
from widefed.errors import InputError

# In any letter case.
MISSING = ("", "?", "na", "n/a", "nan", "null", "#n/a", "<na>")
# Among numbers or dates only. Elsewhere these could be categories.
NO_VALUE = ("-", "--", "–", "—", ".", "none", "nat", "n.a.")


@dataclass(frozen=True)
class Words:
    texts: Cells
    codes: Indices  # For each row, a position in `texts`.

    @classmethod
    def of(cls, cells: Cells) -> Self:
        raw = _encoded(as_text(cells))
        texts = pc.utf8_normalize(raw.dictionary, "NFC")
        texts = pc.replace_substring_regex(texts, r"[\x{feff}\x{200b}]", "")
        texts = pc.utf8_trim(pc.replace_substring_regex(texts, r"[\s\p{Z}]+", " "), " ")
        # The quotes are left on a cell that had a space before them.
        tidied = _encoded(pc.replace_substring_regex(texts, r'^"([^"]*)"$', r"\1"))
        return cls(tidied.dictionary, np.asarray(tidied.indices, np.int64)[np.asarray(raw.indices)])

    def among(self, spellings: tuple[str, ...] | list[str]) -> NDArray[np.bool_]:
        """For each text, in any letter case."""
        known = pa.array([spelling.lower() for spelling in spellings], self.texts.type)
        return flags(pc.is_in(pc.utf8_lower(self.texts), known))

    def missing(self, reading: Reading, quantity: bool = False) -> NDArray[np.bool_]:
        return self.among([*MISSING, *names_in(reading.missing), *(NO_VALUE if quantity else ())])

    def text_at(self, row: int) -> str:
        return str(self.texts[int(self.codes[row])].as_py())

    def first_row(self, chosen: NDArray[np.bool_]) -> int:
        """The first row whose text is among the `chosen`."""
        return int(chosen[self.codes].argmax())

    def levels(
        self, name: str, letter_case: str | None, absent: NDArray[np.bool_]
    ) -> tuple[list[str], Indices]:
        """The different values in their natural order, and each row's. The `absent` texts all become ""."""
        texts = ["" if gone else text for text, gone in zip(self.texts.to_pylist(), absent, strict=True)]
        plain = without_needless_zero(texts)
        texts = commonest_spellings(plain, np.bincount(self.codes, minlength=len(texts)), letter_case)
        for usual, text in zip(texts, plain, strict=True):
            if usual != text and letter_case is None:
                raise InputError(
                    f"The column {name!r} holds both {quoted(usual)} and {quoted(text)}. Set "
                    "letter_case to ignore if they are the same, or to keep if they differ."
                )
        levels = natural_order(set(texts))
        positions = {level: position for position, level in enumerate(levels)}
        return levels, np.array([positions[text] for text in texts], np.int64)[self.codes]


def without_needless_zero(texts: Sequence[str]) -> list[str]:
    """pandas writes 7 as 7.0 in a file where the column has a gap."""
    whole = {text for text in texts if text.removeprefix("-").isdigit()}
    return [text[:-2] if text.endswith(".0") and text[:-2] in whole else text for text in texts]


def commonest_spellings(texts: Sequence[str], counts: Iterable[int], letter_case: str | None) -> list[str]:
    """For each text, the commonest of those that differ from it only as Yes and yes do."""
    if letter_case == "keep":
        return list(texts)
    totals: Counter[str] = Counter()
    for text, count in zip(texts, counts, strict=True):
        totals[text] += count
    usual = {fold(text): text for text, _ in reversed(totals.most_common())}
    return [usual[fold(text)] for text in texts]


def _encoded(cells: Cells) -> Cells:
    whole = cells.combine_chunks() if isinstance(cells, pa.ChunkedArray) else cells
    return whole.dictionary_encode()


@dataclass(frozen=True)
class Quantities:
    """An attempt to read a column as numbers or as dates."""

    values: NDArray[np.float64]  # For each row. NaN where it is missing or odd.
    odd: NDArray[np.bool_]  # For each row, whether it holds something else.
    convention: str | None = None
