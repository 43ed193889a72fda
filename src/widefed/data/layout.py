"""What lies at a path: its format, and in a folder which entries are clients and which are the test set."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from widefed.data.files import images
from widefed.data.files.bundle import visible
from widefed.data.files.idx import IMAGES_NAME
from widefed.data.hive import partitioned_files
from widefed.data.records import listed
from widefed.data.tables.formats import Parts, TableSource
from widefed.data.tables.table import tidy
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
_SPLIT = "(train|test|val)(?:ing|id|idation)?"
SPLIT = re.compile(_SPLIT, re.IGNORECASE)
MARKED = re.compile(rf"{_SPLIT}(?:[_.-](.+))?|(.+)[ _.-]{_SPLIT}", re.IGNORECASE)


def format_of(source: TableSource) -> Format:
    if not isinstance(source, Path):
        return "table"
    if not source.exists():
        raise InputError(f"There is no file or folder {source}.")
    if not source.is_dir():
        if kind := file_format(source) or ("table" if source.suffix.lower() in PLAIN_TEXT else None):
            return kind
        raise InputError(
            f"{source} is not in a format that widefed reads: {', '.join(FORMATS)} or IDX images."
        )
    kinds = _formats_in(source) or {"table" for _ in hive_tables(source)}
    if not kinds - {"leaf"} and next(images.image_files(source), None):
        return "images"
    kinds = kinds or {kind for entry in visible(source) if entry.is_dir() for kind in _formats_in(entry)}
    if not kinds:
        raise InputError(f"{source} holds no tables, arrays or images that widefed reads.")
    kinds = kinds - {"leaf"} or kinds  # Beside other data, JSON describes them.
    if len(kinds) > 1:
        raise InputError(f"{source} holds files of several formats: {listed(sorted(kinds))}. Name one file.")
    return kinds.pop()


def hive_tables(folder: Path) -> dict[str, Parts]:
    """The table under folders such as site=a, by its split: train, test or val.

    A split is named by a file, or by folders such as split=test.
    """
    files = {file: values for file, values in partitioned_files(folder) if file_format(file) == "table"}
    firsts: dict[Path, Path] = {}
    for file in files:
        first = firsts.setdefault(file.parent, file)
        if first != file and not _are_parts(first, file, r"[\w.=-]+"):
            raise InputError(f"{first} and {file} may be copies of one table. Keep one.")
    splits: dict[str, dict[Path, dict[str, str]]] = {}
    named = {
        key: {values.get(key, "") for values in files.values()} for key in next(iter(files.values()), ())
    }
    key = next((key for key, names in named.items() if all(map(SPLIT.fullmatch, names))), None)
    for file, values in files.items():
        marked = SPLIT.fullmatch(values.pop(key)) if key else None
        splits.setdefault(marked[1].lower() if marked else _mark(file)[0] or "train", {})[file] = values
    return {split: Parts(parts) for split, parts in splits.items()}


def _formats_in(folder: Path) -> set[Format]:
    return {kind for entry in visible(folder) if entry.is_file() and (kind := file_format(entry))}


def file_format(path: Path) -> Format | None:
    if IMAGES_NAME.search(path.name):
        return "idx"
    unpacked = path.with_suffix("") if path.name.lower().endswith((".csv.gz", ".tsv.gz")) else path
    return FORMATS.get(unpacked.suffix.lower())


def files_at(path: Path, kind: Format) -> list[Path]:
    return (
        [each for each in visible(path) if each.is_file() and file_format(each) == kind]
        if path.is_dir()
        else [path]
    )


def _mark(path: Path) -> tuple[str | None, str]:
    """The split that a name such as north_test.csv declares, and the rest of the name."""
    stem = tidy(path.name if path.is_dir() else Path(path.name.removesuffix(".gz")).stem)
    marked = MARKED.fullmatch(stem)
    return ((marked[1] or marked[4]).lower(), marked[2] or marked[3] or "") if marked else (None, stem)


def train_and_test(folder: Path) -> tuple[Path, Path | None] | None:
    """The folder's one entry for training and its one for testing, if that is how it is divided."""
    entries = [
        each for each in visible(folder) if each.is_dir() or file_format(each) not in (None, "idx", "images")
    ]
    marks = {entry: _mark(entry) for entry in entries}
    train, test = (
        [entry for entry, (split, _) in marks.items() if split == side] for side in ("train", "test")
    )
    if len(train) != 1 or len(test) > 1:
        return None
    alike = [
        each
        for each in entries
        if each.is_dir() == train[0].is_dir() and file_format(each) == file_format(train[0])
    ]
    others = [entry.name for entry in alike if marks[entry][0] is None]
    if others and test:
        raise InputError(
            f"{folder} holds {listed(others)} beside a training and a test set. Name those as data and test."
        )
    # Without a test beside it, train can be a class of vehicle.
    return None if others else (train[0], test[0] if test else None)


@dataclass
class ClientFiles:
    """By client's name."""

    train: dict[str | None, list[Path]] = field(default_factory=dict)
    test: dict[str | None, list[Path]] = field(default_factory=dict)
    unread: list[str] = field(default_factory=list)


def client_files(folder: Path, kind: Format, without: Path | None = None) -> ClientFiles:
    """north.csv, or north_train.csv and north_test.csv, or the same or several parts in a folder north."""
    entries = [
        entry for entry in visible(folder) if not (without and entry.exists() and entry.samefile(without))
    ]
    marks = {file: _mark(file) for file in entries if file.is_file() and file_format(file) == kind}
    if not marks:
        homes = [entry for entry in entries if entry.is_dir()]
        marks = {file: (_mark(file)[0], tidy(home.name)) for home in homes for file in files_at(home, kind)}
    found = ClientFiles()
    for file, (split, name) in marks.items():
        side = {None: found.train, "train": found.train, "test": found.test}.get(split)
        if side is None:
            continue
        if name in side and not _are_parts(side[name][0], file):
            raise InputError(f"{side[name][0]} and {file} are both the client {name!r}. Keep one.")
        side.setdefault(name, []).append(file)
    if nameless := found.train.get("") or found.test.get(""):
        raise InputError(f"{nameless[0]} lies among clients' files. Rename it, or give it as test.")
    chosen = [file for side in (found.train, found.test) for files in side.values() for file in files]
    read = {each for file in chosen for each in (file, file.parent)}
    found.unread = [entry.name for entry in entries if entry not in read]
    return found


def _are_parts(first: Path, second: Path, names: str = r"(?:part|data)[-_.]?\d[\w.-]*") -> bool:
    """As Spark, Dask, Arrow and DuckDB name the files of one table."""
    numbered = all(re.fullmatch(names, each.name) for each in (first, second))
    return numbered and first.parent == second.parent and first.suffix == second.suffix
