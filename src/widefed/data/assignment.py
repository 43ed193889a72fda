"""A partition as a table with the columns row and client, which every run saves and any run can read."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from widefed.data.federation import Examples, Indices, Source, offsets_of
from widefed.data.reading import Reading
from widefed.errors import InputError

SUFFIXES = (".csv", ".tsv", ".parquet", ".xlsx")


def names_a_file(partition: object) -> bool:
    return isinstance(partition, str) and partition.lower().endswith(SUFFIXES)


def _places(source: Source) -> Indices:
    """The place in its table of each row of the pool."""
    left_out = np.empty(0, np.int64) if source.left_out is None else source.left_out
    return np.delete(np.arange(len(source.train.inputs) + len(left_out)), left_out)


def assignment_table(source: Source, names: list[str], dealt: Examples) -> pd.DataFrame:
    """In the order in which the rows were dealt, so that reading it back repeats the run."""
    rows = _places(source)[dealt.rows]
    return pd.DataFrame({"row": rows, "client": np.repeat(np.array(names, object), dealt.sizes)})


def read_assignment(path: Path, source: Source) -> tuple[list[str], Examples]:
    """Rows count from 0. Without a column row, the table's own rows stand for the data's, in order."""
    from widefed.data.tables.cell_text import Words
    from widefed.data.tables.columns import ColumnReader
    from widefed.data.tables.formats import open_table

    if not path.is_file():
        raise InputError(f"There is no partition file {path}.")
    table = open_table(path, ["row", "client"], Reading())
    words = Words.of(table.columns[table.require("client", "A partition")])
    if (blank := words.among([""])).any():
        raise InputError(f"The client is empty in {table.where(words.first_row(blank))}.")
    column = table.find("row")
    given = (
        ColumnReader(table, Reading()).read_as(column, "number").values if column else np.arange(len(table))
    )
    pool = source.train
    wanted = _places(source)[pool.rows]
    # A table's rows that were left out for having no target may be listed or not.
    allowed = np.union1d(wanted, [] if source.left_out is None else source.left_out)
    for faulty, problem in (
        (~np.isin(given, allowed), f"is not one of 0 to {wanted.max():,}"),
        (pd.Series(given).duplicated().to_numpy(), "is listed twice"),
    ):
        if faulty.any():
            raise InputError(
                f"In {table.where(int(faulty.argmax()))}, the row {given[faulty][0]:g} {problem}."
            )
    if len(absent := np.setdiff1d(wanted, given)):
        raise InputError(
            f"{path} gives no client to {len(absent):,} rows of the data, first row {absent[0]}."
        )
    known = np.isin(given, wanted)
    owners, codes = pd.factorize(words.codes[known])
    rows = pool.rows[np.searchsorted(wanted, given[known])][np.argsort(owners, kind="stable")]
    names = [text.removeprefix("'") for text in words.texts.take(codes).to_pylist()]
    return names, replace(pool, rows=rows, offsets=offsets_of(np.bincount(owners)))
