"""Finding the header among a file's first rows, by the names that it must hold."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from widefed.data.tables.table import name_key

MAX_HEADER_ROW = 100


class Header(NamedTuple):
    """A candidate row. Of two, the one that compares greater is the likelier header."""

    matches: int
    width: int
    position: int


def find_header(rows: Sequence[Sequence[object]], wanted: Collection[str]) -> Header:
    """The first row with the most `wanted` names that is about as full as any. A title is narrower."""
    names = set(map(name_key, wanted))
    filled = ([name for name in map(name_key, row) if name] for row in rows)
    candidates = [Header(len(names.intersection(row)), len(row), index) for index, row in enumerate(filled)]
    best = max(candidates, default=Header(0, 0, 0))
    # The header may be one cell short, because an index column often has no name.
    narrowest = best.width - (best.width > 2)
    rivals = (each for each in candidates if each.matches == best.matches and each.width >= narrowest)
    return next(rivals, best)
