"""The settings that say how a user's files are read, and the limits on them."""

import csv
from dataclasses import dataclass

from widefed.errors import InputError

MOST_BYTES = 4_000_000_000
MOST_CLASSES = 1_000
NO_GROUP = "none"
# What a run holds for each row beside its values: its label, its client and its place in each split.
BYTES_PER_ROW = 100


@dataclass(frozen=True)
class Reading:
    """Each field is the setting of that name. Lists of names are one line of CSV."""

    target: str | None = None
    client_column: str | None = None
    group: str | None = None
    task: str | None = None
    drop: str | None = None
    categorical: str | None = None
    numeric: str | None = None
    missing: str | None = None
    decimal: str | None = None
    dates: str | None = None
    letter_case: str | None = None
    encoding: str | None = None
    sheet: str | None = None
    image_size: int | None = None


def names_in(line: str | None) -> list[str]:
    cells = next(csv.reader([line or ""], skipinitialspace=True), [])
    return [cell.strip() for cell in cells if cell.strip()]


def require_size(size: int, what: object, most: int = MOST_BYTES, remedy: str = "Use a part of it.") -> None:
    if size > most:
        raise InputError(f"{what} holds more than {most / 1e9:g} GB of data, which is the limit. {remedy}")
