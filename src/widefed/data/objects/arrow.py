"""Reading the columns of a Hugging Face Dataset through Arrow, a block of rows at a time."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from widefed.data.federation import Indices
from widefed.data.files.images import EncodedImage, ImageSource, PixelFormat, decode_images
from widefed.data.objects.columns import Column, Columns, Key, LengthRange, Sequences, length_range, spanning
from widefed.data.tensors import require_room
from widefed.errors import InputError

Kind = Literal["image", "array", "number", "text", "other"]
# The cells of a block are copied, and its images may be large.
BLOCK_ROWS = 256


def _item_type(kind: pa.DataType) -> pa.DataType | None:
    """The type of a list's items, or None if this is not a list."""
    kind = getattr(kind, "storage_type", kind)
    is_list = pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)
    return kind.value_type if is_list else None


def kinds_of(dataset: Any) -> dict[str, Kind]:
    """What each column holds. Anything that fits a table's cell and is not a number counts as text."""
    kinds: dict[str, Kind] = {}
    for name, feature in dataset.features.items():
        kind, depth = dataset.data.schema.field(name).type, 0
        while (inner := _item_type(kind)) is not None:
            kind, depth = inner, depth + 1
        if type(feature).__name__ == "Image":
            kinds[name] = "image"
        elif pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind):
            kinds[name] = "array" if depth else "number"
        else:
            is_bytes = pa.types.is_binary(kind) or pa.types.is_large_binary(kind)
            kinds[name] = "other" if depth or is_bytes or pa.types.is_nested(kind) else "text"
    return kinds


class ArrowColumns:
    """Some columns of a Dataset, in the order of its rows and without its format."""

    def __init__(self, dataset: Any, names: Sequence[str], owner: str) -> None:
        self._dataset = dataset.with_format("arrow", columns=list(names))
        self._names, self._owner, self._kinds = sorted(names), owner, kinds_of(dataset)

    def whole(self) -> pa.Table:
        """Selected rows come as a chunk each, so the chunks are joined a block at a time."""
        blocks = [block.combine_chunks() for _, block in self._blocks(64 * BLOCK_ROWS)]
        return pa.concat_tables(blocks).select(self._names) if blocks else self._dataset[:]

    def _blocks(self, size: int = BLOCK_ROWS) -> Iterator[tuple[Indices, pa.Table]]:
        count = len(self._dataset)
        for first in range(0, count, size):
            yield np.arange(first, min(count, first + size)), self._dataset[first : first + size]

    def images(self) -> Iterator[ImageSource]:
        for name in self._names:
            if self._kinds[name] == "image":
                for rows, block in self._blocks():
                    yield from self._images(block[name], name, rows)

    def lengths(self) -> dict[Key, LengthRange]:
        """This pass also finds missing values. An image, whose size is set elsewhere, has no length."""
        names = [name for name in self._names if self._kinds[name] != "image"]
        found: dict[Key, LengthRange] = {}
        shapes: dict[str, torch.Size] = {}
        for _, block in self._blocks() if names else ():
            for name in names:
                column = as_numbers(block[name], self._where(name))
                found[name] = spanning(length_range(column), found.get(name, length_range(column)))
                shape = (column.values if isinstance(column, Sequences) else column).shape[2:]
                if shapes.setdefault(name, shape) != shape:
                    raise _uneven(self._where(name))
        return {name: found.get(name, (0, 0)) for name in self._names}

    def read(self, rows: Indices, pixel_format: PixelFormat | None) -> Columns:
        table = self._dataset[rows.tolist()]
        columns: Columns = {}
        for name in self._names:
            if pixel_format and self._kinds[name] == "image":
                columns[name] = torch.from_numpy(
                    decode_images(self._images(table[name], name, rows), pixel_format)
                )
            else:
                columns[name] = as_numbers(table[name], self._where(name))
        return columns

    def _where(self, name: str) -> str:
        return f"{self._owner}: the column {name!r}"

    def _images(self, cells: pa.ChunkedArray, name: str, rows: Indices) -> list[ImageSource]:
        """A cell has the content of an image's file, or else its path."""
        images: list[ImageSource] = []
        for row, cell in zip(rows.tolist(), cells.to_pylist(), strict=True):
            if not cell or not (cell["bytes"] or cell["path"]):
                raise InputError(f"{self._where(name)} has no image in row {row}. Filter such rows out.")
            label = f"row {row} of {name!r} in {self._owner[0].lower()}{self._owner[1:]}"
            images.append(EncodedImage(cell["bytes"], label) if cell["bytes"] else Path(cell["path"]))
        return images


def as_numbers(cells: pa.ChunkedArray, where: str) -> Column:
    """Numbers, or lists of them to any depth. Integers other than bytes become int64, as embeddings need."""
    array, axes = cells.combine_chunks(), []
    while True:
        array = getattr(array, "storage", array)
        if array.null_count:
            raise InputError(f"{where} has missing values. Fill them in, or filter those rows out.")
        if _item_type(array.type) is None:
            break
        axes.append(pc.list_value_length(array).to_numpy())
        array = array.flatten()
    flat = array.to_numpy(zero_copy_only=False)
    values = torch.from_numpy(
        flat.astype(np.int64 if flat.dtype.kind in "iu" and flat.dtype != np.uint8 else flat.dtype)
    )
    if not axes:
        return values
    if any(len(np.unique(sizes)) > 1 for sizes in axes[1:]):
        raise _uneven(where)
    lengths, inner = (
        torch.tensor(axes[0], dtype=torch.int64),
        [int(sizes.max(initial=0)) for sizes in axes[1:]],
    )
    shape = torch.Size((len(lengths), int(lengths.max()), *inner))
    if lengths.min() == shape[1]:
        return values.reshape(shape)
    if len(lengths) > BLOCK_ROWS:
        require_room(shape.numel() * values.itemsize, remedy="Cut the longest examples.")
    padded = values.new_zeros(shape)
    padded[torch.arange(shape[1]) < lengths[:, None]] = values.reshape(-1, *inner)
    return Sequences(padded, lengths)


def _uneven(where: str) -> InputError:
    return InputError(f"{where} holds arrays that differ in shape beyond their first axis. Resize them.")
