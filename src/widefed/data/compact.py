"""Inputs that are stored in another form, such as bytes or category codes, and decoded a batch at a time."""

import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from widefed import memory
from widefed.data.trees import Tree, tree_flatten, tree_leaves, tree_map, tree_unflatten

# Inputs up to this size are decoded once, which is faster than at every use.
LARGEST_DECODED_BYTES = 64 << 20
BLOCK_BYTES = 16 << 20
# Data that take more of a device's total memory are streamed. Reading and converting them takes copies.
RESIDENT_SHARE = {"cpu": 0.25, "cuda": 0.5}
ALIGNMENT = 64  # Of every tensor that PyTorch allocates.
CPU = torch.device("cpu")


@dataclass(frozen=True, eq=False)
class CompactInputs:
    """Stands in for the tensor of all decoded inputs, with the members that `Examples` and its users need."""

    stored: Sequence[Tensor]  # Each has a row for each example.
    decode: Callable[..., Tensor]  # Maps some rows of each stored tensor to those rows' inputs.
    identity: bytes | None = None  # If it determines every value, it is digested in their place.
    takes_out: bool = False  # Whether `decode` can write into a tensor that is given as `out`.

    @cached_property
    def first_row(self) -> Tensor:
        return self[:1]

    def __len__(self) -> int:
        return len(self.stored[0])

    def __getitem__(self, rows: slice) -> Tensor:
        return self.decode(*(part[rows] for part in self.stored))

    def index_select(self, dim: int, index: Tensor) -> Tensor:
        return self.decode(*(part.index_select(dim, index) for part in self.stored))

    def decode_into(self, out: Tree, *parts: Tensor) -> None:
        if self.takes_out:
            self.decode(*parts, out=out)
        else:
            tree_map(Tensor.copy_, out, self.decode(*parts))

    @property
    def shape(self) -> torch.Size:
        return torch.Size((len(self), *self.first_row.shape[1:]))

    @property
    def dtype(self) -> torch.dtype:
        return self.first_row.dtype

    @property
    def device(self) -> torch.device:
        return self.stored[0].device

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.stored)

    def to(self, device: torch.device) -> "CompactInputs":
        return replace(self, stored=[part.to(device) for part in self.stored])

    def mapped(self, change: Callable[[Tensor], Tensor]) -> "CompactInputs":
        """The same stored form, with `change` applied to each tensor once it is decoded."""
        return CompactInputs(self.stored, lambda *parts: tree_map(change, self.decode(*parts)), self.identity)

    @cached_property
    def hashed(self) -> "hashlib._Hash":
        """A SHA-256 of the values, to be copied. It is kept, because it takes a pass over the data."""
        return add_to_digest(hashlib.sha256(), self)


class TreeInputs(CompactInputs):
    """A dict or tuple of tensors. Decoding only restores that structure, so it has no `shape` or `dtype`."""


Inputs = Tensor | CompactInputs


def as_inputs(given: Inputs | Tree) -> Inputs:
    if isinstance(given, Inputs):
        return given
    stored, structure = tree_flatten(given)
    return TreeInputs(stored, lambda *tensors: tree_unflatten(tensors, structure))


def first_row(inputs: Inputs) -> Tree:
    """A batch of one, which must not be changed. Streamed inputs read it only once."""
    return inputs[:1] if isinstance(inputs, Tensor) else inputs.first_row


def select_into(inputs: Inputs, index: Tensor, out: Tree) -> None:
    """Write these rows into `out`. Making a tensor of them first would cost more than decoding them does."""
    if isinstance(inputs, Tensor):
        torch.index_select(inputs, 0, index, out=out)
    else:
        inputs.decode_into(out, *(part.index_select(0, index) for part in inputs.stored))


def resident_limit(device: torch.device = CPU) -> int:
    """The bytes of data above which they are streamed. Free memory plays no part, so that a run repeats."""
    return int(RESIDENT_SHARE[device.type] * memory.total(device))


def streamed(count: int, read: Callable[[NDArray[np.int64]], Tree]) -> CompactInputs:
    """Inputs that stay where they are. Only row numbers are stored, and `read` gives new tensors for them."""

    def decode(rows: Tensor) -> Any:
        return tree_map(lambda each: each.to(rows.device), read(rows.cpu().numpy()))

    return CompactInputs([torch.arange(count)], decode)


def moved_to(inputs: Inputs, device: torch.device, convert: Callable[[Tensor], Tensor]) -> Inputs:
    """The inputs on `device`, with `convert` applied. If they are too large for it, a batch at a time."""
    first = tree_leaves(first_row(inputs))
    converted = [convert(each) for each in first]
    is_plain = isinstance(inputs, Tensor | TreeInputs)
    converts = any(old.dtype != new.dtype for old, new in zip(first, converted, strict=True))
    if inputs.device != device or (converts and is_plain):
        needed = len(inputs) * sum(each.nbytes for each in converted) if is_plain else inputs.nbytes
        if needed > max(BLOCK_BYTES, resident_limit(device)):
            source = inputs
            rows = streamed(len(source), lambda rows: source.index_select(0, torch.from_numpy(rows)))
            return rows.to(device).mapped(convert)
        memory.require(needed, device, "holding the data", "Use fewer or smaller examples.")
    if isinstance(inputs, CompactInputs) and not is_plain:
        return inputs.to(device).mapped(convert) if converts else inputs.to(device)
    whole = inputs if isinstance(inputs, Tensor) else inputs[:]
    return as_inputs(tree_map(lambda each: convert(each.to(device)).contiguous(), whole))


def example_shapes(inputs: Inputs) -> tuple[torch.Size, ...]:
    """The shape of one example in each tensor of the inputs."""
    return tuple(each.shape[1:] for each in tree_leaves(first_row(inputs)))


def row_bytes(inputs: Inputs) -> int:
    """The size of one example as the model gets it."""
    return max(1, sum(math.prod(x.shape[1:]) * x.itemsize for x in tree_leaves(first_row(inputs))))


def _rows_in_a_block(inputs: Inputs) -> int:
    return max(1, BLOCK_BYTES // row_bytes(inputs))


def blocks_of(inputs: Inputs) -> Iterator[Tensor]:
    """All rows in order, few enough at a time to take little memory."""
    size = _rows_in_a_block(inputs)
    return (inputs[first : first + size] for first in range(0, len(inputs), size))


def add_to_digest(digest: "hashlib._Hash", values: Inputs) -> "hashlib._Hash":
    """Add the types, shapes and values, in one pass. How the values are stored makes no difference."""
    first, structure = tree_flatten(first_row(values))
    if structure.is_leaf():
        parts = [digest]
    else:
        parts = [hashlib.sha256() for _ in first]
        digest.update(repr(tree_unflatten(range(len(first)), structure)).encode())
    for part, each in zip(parts, first, strict=True):
        part.update(f"{each.dtype}{[len(values), *each.shape[1:]]}".encode())
    if isinstance(values, CompactInputs) and values.identity:
        digest.update(values.identity)
        return digest
    for block in blocks_of(values):
        for part, each in zip(parts, tree_leaves(block), strict=True):
            part.update(each.cpu().flatten().view(torch.uint8).numpy().data)
    if not structure.is_leaf():
        digest.update(b"".join(part.digest() for part in parts))
    return digest


def stays_compact(stored_bytes: int, decoded_bytes: int, device: torch.device = CPU) -> bool:
    """Whether the inputs, once decoded, would be large and take twice the memory, or not fit.

    The choice follows from shapes and total memory alone, and the values are the same either way.
    """
    return decoded_bytes > min(max(LARGEST_DECODED_BYTES, 2 * stored_bytes - 1), resident_limit(device))


def empty_pool(shape: Sequence[int], dtype: torch.dtype, device: torch.device = CPU) -> Tensor:
    """As `torch.empty`. NumPy asks Linux for huge pages, which are faster to fill and to pick rows from."""
    size = math.prod(shape) * dtype.itemsize
    if device.type != "cpu" or size < BLOCK_BYTES:
        return torch.empty(tuple(shape), dtype=dtype, device=device)
    space = np.empty(size + ALIGNMENT, np.uint8)
    start = -space.ctypes.data % ALIGNMENT
    return torch.from_numpy(space[start : start + size]).view(dtype).view(tuple(shape))


def compact_if_large(
    stored: Sequence[Tensor], decode: Callable[..., Tensor], remedy: str, takes_out: bool = False
) -> Inputs:
    """Decode the inputs now, unless they are to stay compact."""
    compact = CompactInputs(stored, decode, takes_out=takes_out)
    needed = len(compact) * row_bytes(compact)
    if stays_compact(compact.nbytes, needed, compact.device):
        return compact
    memory.require(needed, compact.device, "holding the data", remedy)
    inputs = empty_pool(compact.shape, compact.dtype, compact.device)
    size = _rows_in_a_block(compact)
    for out, *parts in zip(*(each.split(size) for each in (inputs, *stored)), strict=True):
        compact.decode_into(out, *parts)
    return inputs
