"""The examples of one file of arrays or one folder of images, as every such reader returns them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from widefed.data.files.streamed_array import Array
from widefed.data.reading import BYTES_PER_ROW, require_size
from widefed.data.records import natural_order
from widefed.data.tensors import require_room
from widefed.errors import InputError


@dataclass(frozen=True)
class ArraySet:
    origin: Path
    inputs: Array
    targets: NDArray[Any] | None  # A file to predict from needs none.
    clients: NDArray[np.str_] | None = None  # Each row's client.
    is_test: bool = False
    unread: Sequence[str] = ()  # The names of other arrays or files beside these.

    def __post_init__(self) -> None:
        inputs = list(self.inputs.shape)
        for role, values in (("targets", self.targets), ("clients", self.clients)):
            shape = [] if values is None else list(values.shape)
            if not inputs or (values is not None and shape[:1] != inputs[:1]):
                raise InputError(f"{self.origin} has inputs of shape {inputs}, but {role} of {shape}.")


def require_array(shape: Sequence[int], item_bytes: int, what: object, is_streamed: bool = False) -> None:
    """Check an array's declared shape before it is read. Any number of empty rows fit in a tiny file."""
    rows = shape[0] if shape else 1
    size = math.prod(shape) * item_bytes
    if rows and not size:
        raise InputError(f"{what} has the shape {list(shape)}, so its rows hold no values.")
    held = 0 if is_streamed else size
    require_size(held, what)
    require_room(held + rows * BYTES_PER_ROW, f"reading {rows:,} rows of {what}", "Use a part of it.")


def visible(folder: Path) -> list[Path]:
    """The folder's entries, without hidden ones, macOS's archive folders and Office's lock files."""
    hidden = (".", "__MACOSX", "__pycache__", "~$", "@eaDir")
    names = (entry.name for entry in folder.iterdir() if not entry.name.startswith(hidden))
    return [folder / name for name in natural_order(names)]
