"""Examples from files of arrays or images, in the one form that every such reader gives."""

import math
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import torch
from numpy.typing import NDArray

from widefed import memory
from widefed.data.reading import BYTES_PER_ROW, require_size
from widefed.data.records import natural_order
from widefed.errors import InputError, one_line


@dataclass(frozen=True)
class Bundle:
    origin: Path
    inputs: NDArray[Any]
    targets: NDArray[Any] | None  # A file that is only to be predicted needs none.
    clients: NDArray[np.str_] | None = None  # For each row.
    tested: bool = False
    unread: Sequence[str] = ()  # The names of arrays or files beside these.

    def __post_init__(self) -> None:
        for role, values in (("targets", self.targets), ("clients", self.clients)):
            if not self.inputs.ndim or (values is not None and values.shape[:1] != self.inputs.shape[:1]):
                shape = [] if values is None else list(values.shape)
                raise InputError(
                    f"{self.origin} has inputs of shape {list(self.inputs.shape)}, but {role} of {shape}."
                )


def require_array(shape: Sequence[int], item_bytes: int, what: object) -> None:
    """Refuse, before it is read, an array whose rows are empty or too many. Empty rows take no disk space."""
    rows = shape[0] if shape else 1
    size = math.prod(shape) * item_bytes
    if rows and not size:
        raise InputError(f"{what} has the shape {list(shape)}, so its rows hold no values.")
    require_size(size, what)
    memory.require(
        size + rows * BYTES_PER_ROW,
        torch.device("cpu"),
        f"reading {rows:,} rows of {what}",
        "Use a part of it.",
    )


def visible(folder: Path) -> list[Path]:
    """Without what systems and editors leave behind: hidden entries, macOS's archives and Office's locks."""
    hidden = (".", "__MACOSX", "__pycache__", "~$", "@eaDir")
    names = (entry.name for entry in folder.iterdir() if not entry.name.startswith(hidden))
    return [folder / name for name in natural_order(names)]


@contextmanager
def reading_as(kind: str, path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (OSError, ValueError, EOFError, RecursionError, BadZipFile, zlib.error) as error:
        raise InputError(f"Cannot read {path} as {kind} ({one_line(error)}).") from None
