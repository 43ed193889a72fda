"""CSV and TSV. Every cell is kept as text, so that 007 stays 007 until its column's role is known."""

import csv
import io
import itertools
from collections import deque
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from widefed.data.reading import ReadOptions, reading_as, require_size
from widefed.data.tables.header import MAX_HEADER_ROW, find_header
from widefed.data.tables.table import Origin, Table, as_mask, as_text, cells_at, is_free_text, require_shape
from widefed.data.threads import map_in_threads
from widefed.errors import InputError
from widefed.text import count, quoted

SEPARATORS = ",;\t|"
# The header lies within this many characters, and no row is longer.
BLOCK_SIZE = 1 << 22


def read_delimited(path: Path, wanted: Collection[str], reading: ReadOptions) -> Table:
    encoding = reading.encoding
    with reading_as("a table", path, pa.ArrowException, csv.Error), _usual_errors(path, encoding):
        with _opened(path, encoding) as file:
            lines = list(itertools.islice(iter(lambda: file.readline(BLOCK_SIZE), ""), MAX_HEADER_ROW))
        if any("\0" in line for line in lines):
            raise UnicodeError
        rows = {separator: _first_rows(lines, separator) for separator in SEPARATORS}
        headers = {key: find_header([cells for cells, _ in each], wanted) for key, each in rows.items()}
        separator = max(SEPARATORS, key=lambda key: headers[key][:2])
        if not headers[separator].width:
            raise InputError(f"{path} is empty.")
        names, line = rows[separator][headers[separator].position]
        require_shape(1, len(names), path)
        body = None if encoding else _read_in_threads(path, separator, len(names), line)
        columns, numbers = body or _read_body(path, encoding or "utf8", separator, names, line)
    table = Table.of(names, columns, Origin(str(path), semicolons=separator == ";"), numbers)
    for name, row in _cells_that_hold_rows(table, separator):
        # Lines of prose have separators too, so there it takes a misplaced quote to show a fault.
        if not (
            (reading.tokeniser or is_free_text(table.columns[name]))
            and _is_well_quoted(path, encoding, separator)
        ):
            raise InputError(f"In {table.where(row)}, {name!r} opens a quote that takes in later rows.")
    return table.without_layout()


def _opened(path: Path, encoding: str | None) -> io.TextIOWrapper:
    return io.TextIOWrapper(pa.input_stream(path), encoding or "utf-8-sig", newline="")


@contextmanager
def _usual_errors(path: Path, encoding: str | None) -> Iterator[None]:
    try:
        yield
    except LookupError:
        raise InputError(f"Unknown encoding {encoding!r}. Usual ones are utf-8, cp1252 and utf-16.") from None
    except (UnicodeError, pa.ArrowException) as error:
        if isinstance(error, UnicodeError) or "invalid UTF8" in str(error):
            raise InputError(
                f"{path} is not {encoding or 'UTF-8'} text. Save it as UTF-8, or set encoding: "
                "cp1252 for Excel's CSV in Western languages, utf-16 for its Unicode text."
            ) from None
        if "straddling" in str(error):
            raise InputError(
                f"{path} has a row of over {BLOCK_SIZE >> 20} MiB, or a quote that is never closed. Correct "
                "that row, or save the table as Parquet."
            ) from None
        raise


def _first_rows(lines: list[str], separator: str) -> list[tuple[list[str], int]]:
    """Each row's cells, and the line on which it ends."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    rows = []
    with suppress(csv.Error):  # Under the wrong separator, a wide row is one overlong cell.
        for cells in reader:
            rows.append((cells, reader.line_num))
    return rows


def _options(separator: str, width: int, on_ragged: Any = None, **reading: Any) -> tuple[Any, Any, Any]:
    """Arrow's options for reading, parsing and converting."""
    keys = [str(position) for position in range(width)]
    return (
        pyarrow.csv.ReadOptions(use_threads=False, column_names=keys, **reading),
        pyarrow.csv.ParseOptions(
            delimiter=separator,
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=on_ragged,
        ),
        # A block is small enough for offsets of 4 bytes. They are a large part of a short cell's memory.
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(keys, pa.string())),
    )


def _read_in_threads(path: Path, separator: str, width: int, skipped: int) -> tuple[Any, Any] | None:
    """As `_read_body`, for a large file that can be cut between lines. None if any row needs attention.

    Arrow's own threads could not stop at the limit on cells.
    """
    with pa.input_stream(path) as stream:
        ends = _block_ends(path) if stream.seekable() else []  # A compressed file is not.
    if len(ends) < 2:
        return None
    counts = []

    def parse(span: tuple[int, int]) -> Any:
        # A later block starts at the newline before it, or Arrow would drop a byte-order mark from a cell.
        start, skip = (span[0] - 1, 1) if span[0] else (0, skipped)
        with pa.input_stream(path) as stream:
            stream.seek(start)
            text = stream.read_buffer(span[1] - start)
        options = _options(separator, width, block_size=len(text) + 1, skip_rows=skip)
        block = pyarrow.csv.read_csv(pa.BufferReader(text), *options)
        counts.append(len(block))
        require_shape(sum(counts), width, path)
        if len(block) and block.column(width - 1)[-1].as_py().endswith("\n"):
            raise pa.ArrowInvalid("The block may end inside quotes.")
        return block

    try:
        body = pa.concat_tables(map_in_threads(parse, itertools.pairwise([0, *ends]), BLOCK_SIZE))
    except (pa.ArrowInvalid, InputError):
        return None
    return body.columns, skipped + 1 + np.arange(len(body))


def _block_ends(path: Path) -> list[int]:
    """The end of the line at each multiple of the block size, and of the file. Empty for too long a line."""
    ends, size = [], path.stat().st_size
    with path.open("rb") as file:
        for position in range(BLOCK_SIZE, size, BLOCK_SIZE):
            file.seek(position)
            if len(file.readline(BLOCK_SIZE)) == BLOCK_SIZE:
                return []
            ends.append(file.tell())
    return sorted({*ends, size})


def _read_body(path: Path, encoding: str, separator: str, names: list[str], skipped: int) -> tuple[Any, Any]:
    """The columns below line `skipped`, and each row's number."""
    ragged: list[Any] = []

    def set_aside(row: Any) -> str:
        ragged.append(row)
        return "skip"

    width = len(names)
    batches, repaired, size = [], {}, 0
    options = _options(
        separator, width, set_aside, block_size=BLOCK_SIZE, skip_rows=skipped, encoding=encoding
    )
    with pyarrow.csv.open_csv(path, *options) as reader:
        for batch in itertools.chain(reader, [pa.RecordBatch.from_pylist([], reader.schema)]):
            batches.append(batch)
            size += batch.nbytes - 4 * width * len(batch)
            require_size(size, path)
            require_shape(sum(map(len, batches)), width, path)
            while ragged:
                row = ragged.pop(0)
                repaired[row.number] = _repair(row, path, separator, names)
    body = pa.Table.from_batches(batches)
    numbers = skipped + 1 + np.arange(len(body) + len(repaired))
    if repaired:
        extra = pa.Table.from_arrays(list(zip(*repaired.values(), strict=True)), schema=body.schema)
        order = np.argsort(np.concatenate([np.setdiff1d(numbers, list(repaired)), list(repaired)]))
        return [as_text(cells).take(order) for cells in pa.concat_tables([body, extra]).columns], numbers
    return body.columns, numbers


def _repair(row: Any, path: Path, separator: str, names: list[str]) -> list[str]:
    """A row may be blank, have spaces before its quotes, or differ from the header in spare separators."""
    width = len(names)
    reader = csv.reader(io.StringIO(row.text, newline=""), delimiter=separator, skipinitialspace=True)
    cells = next(reader, [])
    if not "".join(cells).strip() or (len(cells) == 1 and row.text.lstrip().startswith("#")):
        return [""] * width
    if "".join([*names[len(cells) :], *cells[width:]]).strip():
        raise InputError(
            f"Row {row.number:,} of {path} has {count(len(cells), 'cell')}, and the header has {width:,}: "
            f"{quoted(row.text)}. Correct that row or the header, or delete the row."
        )
    return [*cells, *[""] * width][:width]


def _cells_that_hold_rows(table: Table, separator: str) -> Iterator[tuple[str, int]]:
    """Each column's first cell with a line like a row. A quote that is never closed leaves no other sign."""
    per_row = len(table.columns) - 1
    for name, cells in table.columns.items():
        # Searching a chunk's bytes is ten times as fast as searching its cells.
        if not any(b"\n" in chunk.buffers()[2].to_pybytes() for chunk in cells.chunks if len(chunk)):
            continue
        multiline = np.flatnonzero(as_mask(pc.match_substring(cells, "\n")))
        separators = np.asarray(pc.count_substring(cells_at(cells, multiline), separator))
        for row in multiline[separators >= max(2, per_row)][:100]:
            if any(line.count(separator) >= per_row for line in cells[int(row)].as_py().splitlines()[1:]):
                yield name, row
                break


def _is_well_quoted(path: Path, encoding: str | None, separator: str) -> bool:
    """Whether every quote that opens a cell is closed at that cell's end."""
    usual_limit = csv.field_size_limit(2 * BLOCK_SIZE)
    try:
        with _opened(path, encoding) as file:
            deque(csv.reader(file, delimiter=separator, strict=True), maxlen=0)
    except csv.Error:
        return False
    finally:
        csv.field_size_limit(usual_limit)
    return True
