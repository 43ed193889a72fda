"""Reading whatever lies at a path: telling formats apart, and finding clients and test sets in folders."""

from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd

from widefed.data.files import images
from widefed.data.files.bundle import Bundle, visible
from widefed.data.files.idx import IMAGES_NAME, read_idx_pair
from widefed.data.files.leaf import read_leaf
from widefed.data.files.npz import read_npz
from widefed.data.files.training import gather
from widefed.data.reading import Reading
from widefed.data.records import Records, listed
from widefed.data.tables.table import tidy
from widefed.data.tables.training import Tables, read_tables
from widefed.errors import InputError

Format = Literal["table", "npz", "leaf", "idx", "images"]
FORMATS: dict[str, Format] = {
    **dict.fromkeys((".csv", ".tsv", ".tab", ".parquet", ".pq", ".xlsx", ".xlsm"), "table"),
    **dict.fromkeys(images.SUFFIXES, "images"),
    ".npz": "npz",
    ".json": "leaf",
}
# A table may also be one of these, but in a folder they are more often notes.
PLAIN_TEXT = (".txt", ".dat", ".data")
TABLE_SETTINGS = ("drop", "categorical", "numeric", "missing", "decimal", "dates", "letter_case", "sheet")


def read_records(
    data: Path | pd.DataFrame, test: Path | pd.DataFrame | None, reading: Reading, built_in: bool
) -> Records:
    """`built_in` says that the model is one of widefed's."""
    if isinstance(data, Path) and data.is_dir() and (splits := _splits(data)):
        data, test = splits["train"], splits.get("test") if test is None else test
    kind = format_of(data)
    if test is not None and format_of(test) != kind:
        raise InputError(f"test must be in the same format as data ({kind}), and it is {format_of(test)}.")
    if kind == "table":
        return read_tables(_tables(data), {} if test is None else _tables(test), reading)
    assert isinstance(data, Path)
    assert not isinstance(test, pd.DataFrame)
    for setting in (*TABLE_SETTINGS, *(() if kind == "npz" else ("target", "client_column"))):
        if getattr(reading, setting) is not None:
            raise InputError(f"{setting} applies to tables, and {data} is not one.")
    if kind == "images":
        shape = images.common_shape(list(images.image_files(_folder(data))), reading.image_size)
        train, tests = (
            [images.read_image_tree(data, shape)],
            [images.read_image_tree(_folder(test), shape)] if test else [],
        )
    else:
        train, tests = read_bundles(data, kind, reading), read_bundles(test, kind, reading) if test else []
    if tests:  # A test set that is named takes the place of one that came with the data.
        train = [bundle for bundle in train if not bundle.tested]
        tests = [bundle for bundle in tests if bundle.tested] or [
            replace(each, tested=True) for each in tests
        ]
    return gather([*train, *tests], reading, built_in)


def format_of(source: Path | pd.DataFrame) -> Format:
    if isinstance(source, pd.DataFrame):
        return "table"
    if not source.exists():
        raise InputError(f"There is no file or folder {source}.")
    if not source.is_dir():
        if kind := _file_format(source) or ("table" if source.suffix.lower() in PLAIN_TEXT else None):
            return kind
        raise InputError(
            f"{source} is not in a format that widefed reads: {', '.join(FORMATS)} or IDX images."
        )
    kinds = {kind for entry in visible(source) if entry.is_file() and (kind := _file_format(entry))}
    if len(kinds - {"leaf"}) > 1:
        raise InputError(f"{source} holds files of several formats: {listed(sorted(kinds))}. Name one file.")
    if kinds - {"leaf"}:  # Beside other data, JSON describes it.
        return (kinds - {"leaf"}).pop()
    if next(images.image_files(source), None):
        return "images"
    if not kinds:
        raise InputError(f"{source} holds no tables, arrays or images that widefed reads.")
    return "leaf"


def _file_format(path: Path) -> Format | None:
    if IMAGES_NAME.search(path.name):
        return "idx"
    unpacked = path.with_suffix("") if path.name.lower().endswith((".csv.gz", ".tsv.gz")) else path
    return FORMATS.get(unpacked.suffix.lower())


def _stem(path: Path) -> str:
    return tidy(path.name if path.is_dir() else Path(path.name.removesuffix(".gz")).stem)


def _splits(folder: Path) -> dict[str, Path]:
    """The entries named train and test, if one is named train. They are no clients or classes."""
    entries = [entry for entry in visible(folder) if entry.is_dir() or _file_format(entry)]
    named = {_stem(entry).lower(): entry for entry in entries}
    others = named.keys() - {"train", "test", "val", "valid", "validation"}
    # Without a test beside it, train can be a class of vehicle.
    return named if "train" in named and ("test" in named or not others) else {}


def _folder(path: Path) -> Path:
    if not path.is_dir():
        raise InputError(f"{path} is one image. Give a folder that holds a folder of images for each class.")
    return path


def _members(path: Path, kind: Format) -> list[Path]:
    return (
        [each for each in visible(path) if each.is_file() and _file_format(each) == kind]
        if path.is_dir()
        else [path]
    )


def _client_files(folder: Path, kind: Format) -> dict[str, Path]:
    files = _members(folder, kind)
    for name, count in Counter(map(_stem, files)).items():
        if count > 1:
            raise InputError(f"{folder} has {count} files for the client {name!r}. Keep one.")
    return {_stem(file): file for file in files}


def _tables(source: Path | pd.DataFrame) -> Tables:
    if isinstance(source, Path) and source.is_dir():
        return {name: file for name, file in _client_files(source, "table").items()}  # noqa: C416
    return {None: source}


def read_bundles(path: Path, kind: Format, reading: Reading) -> list[Bundle]:
    """The arrays in a file or a folder that is not one of tables or images."""
    if kind == "leaf":
        return [bundle for file in _members(path, kind) for bundle in read_leaf(file)]
    if kind == "idx":
        return _read_idx(path)
    if not path.is_dir():
        return read_npz(path, reading)
    return [
        bundle if bundle.clients is not None else replace(bundle, clients=np.full(len(bundle.inputs), name))
        for name, file in _client_files(path, kind).items()
        for bundle in read_npz(file, reading)
    ]


def _read_idx(path: Path) -> list[Bundle]:
    files = {file.name.removesuffix(".gz"): file for file in _members(path, "idx")}
    training = [file for name, file in files.items() if "train" in name] or list(files.values())
    if len(training) > 1:
        raise InputError(
            f"{path} holds several sets of images. Name one: {listed(f.name for f in training)}."
        )
    return read_idx_pair(training[0])
