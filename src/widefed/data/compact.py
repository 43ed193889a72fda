"""Inputs that are stored in another form, such as bytes or category codes, and decoded a batch at a time."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from widefed import memory
from widefed.data.trees import Tree, tree_flatten, tree_leaves, tree_unflatten

# Inputs up to this size are decoded once, which is faster than at every use.
LARGEST_DECODED_BYTES = 64 << 20
BLOCK_BYTES = 16 << 20


@dataclass(frozen=True, eq=False)
class CompactInputs:
    """Stands in for the tensor of all decoded inputs, with the members that `Examples` and its users need."""

    stored: Sequence[Tensor]  # Each has a row for each example.
    decode: Callable[..., Tensor]  # Maps some rows of each stored tensor to those rows' inputs.

    @cached_property
    def _first_row(self) -> Tensor:
        return self[:1]

    def __len__(self) -> int:
        return len(self.stored[0])

    def __getitem__(self, rows: slice) -> Tensor:
        return self.decode(*(part[rows] for part in self.stored))

    def index_select(self, dim: int, index: Tensor) -> Tensor:
        return self.decode(*(part.index_select(dim, index) for part in self.stored))

    @property
    def shape(self) -> torch.Size:
        return torch.Size((len(self), *self._first_row.shape[1:]))

    @property
    def dtype(self) -> torch.dtype:
        return self._first_row.dtype

    @property
    def device(self) -> torch.device:
        return self.stored[0].device

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.stored)

    def to(self, device: torch.device) -> "CompactInputs":
        return replace(self, stored=[part.to(device) for part in self.stored])


class TreeInputs(CompactInputs):
    """A dict or tuple of tensors. Decoding only restores that structure, so it has no `shape` or `dtype`."""


Inputs = Tensor | CompactInputs


def as_inputs(given: Inputs | Tree) -> Inputs:
    if isinstance(given, Inputs):
        return given
    stored, structure = tree_flatten(given)
    return TreeInputs(stored, lambda *tensors: tree_unflatten(tensors, structure))


def example_shapes(inputs: Inputs) -> tuple[torch.Size, ...]:
    """The shape of one example in each tensor of the inputs."""
    return tuple(each.shape[1:] for each in tree_leaves(inputs[:1]))


def row_bytes(inputs: Inputs) -> int:
    """The size of one example as the model gets it."""
    return max(1, sum(math.prod(x.shape[1:]) * x.itemsize for x in tree_leaves(inputs[:1])))


def blocks_of(inputs: Inputs) -> Iterator[Tensor]:
    """All rows in order, few enough at a time to take little memory."""
    size = max(1, BLOCK_BYTES // row_bytes(inputs))
    return (inputs[first : first + size] for first in range(0, len(inputs), size))


def compact_if_large(stored: Sequence[Tensor], decode: Callable[..., Tensor], remedy: str) -> Inputs:
    """Decode the inputs now, unless they would then be large and take at least twice the memory.

    The choice follows from shapes alone, and the values are the same either way.
    """
    compact = CompactInputs(stored, decode)
    needed = len(compact) * row_bytes(compact)
    if needed > max(LARGEST_DECODED_BYTES, 2 * compact.nbytes - 1):
        return compact
    memory.require(needed, compact.device, "holding the data", remedy)
    inputs = torch.empty(compact.shape, dtype=compact.dtype, device=compact.device)
    for destination, block in zip(blocks_of(inputs), blocks_of(compact), strict=True):
        destination.copy_(block)
    return inputs
