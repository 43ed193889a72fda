"""A file of edges between clients: two names in each row, with or without a header."""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Sequence
from difflib import get_close_matches
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from widefed.data.federation import Indices
from widefed.data.reading import reading_as, require_size
from widefed.data.tables.table import name_key, tidy
from widefed.errors import InputError
from widefed.text import count, listed, quoted

SEPARATORS = ",;\t| "
# In a wider table, one of these pairs names the columns to read.
ENDS = (("source", "target"), ("from", "to"))
# Two headings contain such a pair, or differ only in their last character, as "site a" and "site b" do.
HEADINGS = (*ENDS, ("src", "dst"), ("source", "dest"))
UNNAMED = ["0", "1"]  # The header that pandas gives two unnamed columns.
SIMILAR = 0.8  # By difflib's ratio, a cell this close to a client's name may misspell it.
# NumPy and spreadsheets write 7 as 7.0 or 7.000e+00.
DECIMAL = re.compile(r"\d{1,9}\.\d+|\d(\.\d+)?[eE]\+0\d")
# A spreadsheet's errors, such as #N/A and #REF!, are not comments.
COMMENT = re.compile(r"#(?!N/A|[A-Z/0]+[!?])")

Rows = list[tuple[int, list[str]]]  # Each with its number in the file.
Finder = Callable[[str], int | None]


def read_edges(path: Path, names: Sequence[str]) -> Indices:
    """The pairs of positions in `names`, with shape [edges, 2]."""
    find = _finder(names)
    rows = _rows(path, find)
    first = _first_edge(rows, names, find, path)
    header = rows[first - 1][1] if first else []
    columns, pairs, weights = _columns(header), [], set()
    for number, cells in rows[first:]:
        if cells == header:
            continue
        named = dict(zip(map(name_key, header), cells, strict=False))
        ends = [cell for cell in ([named.get(key, "") for key in columns] or cells) if cell]
        if len(ends) != 2:
            raise InputError(
                f"Row {number:,} of {path} should name the two clients of one edge, but has "
                f"{count(len(ends), 'value')}: {listed(ends)}. In a wider table, head their columns source "
                "and target."
            )
        pairs.append([find(end) for end in ends])
        if None in pairs[-1]:
            raise InputError(
                f"Row {number:,} of {path} names an unknown client, {quoted(ends[pairs[-1].index(None)])}. "
                f"The run has {count(len(names), 'client')}: {listed(names, 12)}."
            )
        weights.add(named.get("weight"))
    if len(weights) > 1:
        raise InputError(
            f"{path} weights its edges, but gossip derives its weights from the clients' numbers of "
            "neighbours. Delete that column."
        )
    if not pairs:
        raise InputError(f"{path} lists no edges. Give each edge a row with the names of its two clients.")
    edges = np.array(pairs, np.int64)
    if rows[0][1] == UNNAMED and not first and _needs_a_header(edges, len(names)):
        raise InputError(
            f"Row {rows[0][0]:,} of {path} may be an edge between clients 0 and 1, or the header that pandas "
            "gives unnamed columns. Head the columns source and target, above that row if it is an edge, "
            "and otherwise in its place."
        )
    return edges


def _first_edge(rows: Rows, names: Sequence[str], find: Finder, path: Path) -> int:
    """Its position, after any titles and the header. Those name no client, and are not rows of numbers."""
    for at, (_, cells) in enumerate(rows):
        is_indexed = cells == ["", *UNNAMED] and all(later[0] for _, later in rows[at + 1 :])
        if is_indexed or (cells == UNNAMED and all(find(cell) is None for cell in cells)):
            return at + 1
        if any(find(cell) is not None or cell.isdigit() for cell in cells):
            break
        if any(set(pair) <= set(map(name_key, cells)) for pair in ENDS):
            return at + 1
    else:
        at = min(1, len(rows))
    number, cells = rows[at - 1] if at else (0, [])
    ends = [cell for cell in cells if cell]
    is_indexed = bool(cells) and not cells[0] and all(later[0] for _, later in rows[at:])
    if len(ends) == 2 and not is_indexed and not _are_headings(ends[0], ends[1], names):
        raise InputError(
            f"Row {number:,} of {path} may be a header, or an edge between unknown clients: {listed(ends)}. "
            "Head the columns source and target, or correct the names. "
            f"The run has {count(len(names), 'client')}: {listed(names, 12)}."
        )
    return at


def _are_headings(left: str, right: str, names: Sequence[str]) -> bool:
    """Whether two cells that name no client head the columns, rather than misspell two names."""
    if all(name.isdigit() for name in names):
        return True
    left, right, keys = name_key(left), name_key(right), [name_key(name) for name in names]
    if get_close_matches(left, keys, 1, SIMILAR) or get_close_matches(right, keys, 1, SIMILAR):
        return False
    return left[:-1] == right[:-1] or any(start in left and end in right for start, end in HEADINGS)


def _needs_a_header(edges: Indices, clients: int) -> bool:
    """Whether the first edge changes the graph, and its two ends are also connected without it."""
    (start, end), others = edges[0], edges[1:]
    if (np.sort(others) == sorted(edges[0])).all(1).any():
        return False
    graph = coo_array((np.ones(len(others)), tuple(others.T)), (clients, clients))
    components = connected_components(graph, directed=False)[1]
    return bool(components[start] == components[end])


def _finder(names: Sequence[str]) -> Finder:
    """Letter case matters only where it tells two clients apart."""
    totals = Counter(map(name_key, names))
    exact = {tidy(name): position for position, name in enumerate(names)}
    loose = {name_key(name): position for position, name in enumerate(names) if totals[name_key(name)] == 1}

    def find(cell: str) -> int | None:
        if cell not in exact and DECIMAL.fullmatch(cell) and float(cell).is_integer():
            cell = str(int(float(cell)))
        return exact.get(cell, loose.get(name_key(cell)))

    return find


def _rows(path: Path, find: Finder) -> Rows:
    """Without empty rows and comments. The separator is the one under which most cells are clients."""
    require_size(path.stat().st_size, path)
    with reading_as("a list of edges, in UTF-8 or as a workbook", path, csv.Error, UnicodeError):
        if path.suffix.lower() == ".xlsx":
            tables = [pd.read_excel(path, header=None, dtype=str, na_filter=False).to_numpy().tolist()]
        else:
            text = path.read_text("utf-8-sig")
            tables = [
                list(csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True))
                for separator in SEPARATORS
                if separator in text or separator == ","
            ]

    def cleaned(table: list[list[str]]) -> Rows:
        # NetworkX ends a row with {} if the edge has no attributes.
        rows = enumerate(([tidy(cell) for cell in cells if cell != "{}"] for cells in table), 1)
        return [
            (number, cells)
            for number, cells in rows
            if any(cells) and not (COMMENT.match(cells[0]) and find(cells[0]) is None)
        ]

    def score(rows: Rows) -> tuple[int, int]:
        known = sum(find(cell) is not None for _, cells in rows for cell in cells)
        return known, sum(len(cells) == 2 for _, cells in rows)

    return max(map(cleaned, tables), key=score)


def _columns(header: list[str]) -> Sequence[str]:
    """The header's keys for an edge's two ends, if there is more to a row. An index column has no name."""
    keys = [name_key(cell) for cell in header if cell]
    if len(set(keys)) == 2 and not header[0]:
        return keys
    return next((pair for pair in ENDS if set(pair) <= set(keys)), ())
