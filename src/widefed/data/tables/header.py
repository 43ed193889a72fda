"""Finding the header among a file's first rows, by the names that it must hold."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from widefed.data.tables.table import fold

ROWS_SEARCHED = 100


class Header(NamedTuple):
    """Of two candidates, the greater is the likelier."""

    matches: int
    width: int
    position: int


def find_header(rows: Sequence[Sequence[object]], wanted: Collection[str]) -> Header:
    """The first row with the most `wanted` names that is about as full as any. A title is narrower."""
    names = set(map(fold, wanted))
    cells = [[name for name in map(fold, row) if name] for row in rows]
    candidates = [
        Header(len(names.intersection(row)), len(row), position) for position, row in enumerate(cells)
    ]
    best = max(candidates, default=Header(0, 0, 0))
    # One short, because an index column often has no name.
    narrowest = best.width - (best.width > 2)
    return next(
        (each for each in candidates if each.matches == best.matches and each.width >= narrowest), best
    )
