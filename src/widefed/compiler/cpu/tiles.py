"""The instructions for one register tile of a contraction: its loops, its sums and its epilogue."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from widefed.compiler.cpu.codegen import INDEX, KernelBuilder, Value

# Positions among a kernel's tensors. Those of the epilogue follow.
RESULT, LEFT, RIGHT, EPILOGUE = range(4)
# An innermost loop this short, such as a filter's row, is unrolled.
LONGEST_UNROLLED = 5
PREFETCH_DISTANCE = 256

Values = list[Value]


class Axis(NamedTuple):
    size: int
    strides: tuple[int, ...]  # In each tensor, and 0 where the tensor does not vary along this axis.

    def in_steps(self, step: int) -> "Axis":
        return Axis(self.size // step, tuple(step * stride for stride in self.strides))


class _TileVector(NamedTuple):
    offsets: list[int]  # In each tensor.
    lanes: int  # How many are in use.


@dataclass
class TileEmitter:
    builder: KernelBuilder
    tile: list[Axis]
    lanes: Axis  # The axis that fills a vector.
    reduced: list[Axis]
    epilogue: Sequence[str]  # The names of the further tensors that `contract` was given.
    relu: bool
    prefetched: int | None  # The position of a tensor that is too large for the cache.

    def advance(self, pointers: Values, indices: Values, axes: Sequence[Axis]) -> Values:
        return [
            self.builder.address(pointer, indices, [axis.strides[position] for axis in axes])
            for position, pointer in enumerate(pointers)
        ]

    def emit_with_lanes_kept(self, pointers: Values, vectors_per_tile: int) -> None:
        """Each lane holds one result."""
        for width, start in self._lane_blocks(vectors_per_tile * self.builder.lanes, pointers, []):
            vectors = self._vectors(width)
            sums = [self.builder.zero] * len(vectors)
            for inner in self._loop_nest(self.reduced, start, sums):
                self._add_products(width, inner, sums)
            for vector, total in zip(vectors, sums, strict=True):
                self._store(start, vector, total, self.lanes)

    def emit_with_lanes_reduced(self, pointers: Values) -> None:
        """Each vector holds partial sums of one result."""
        lanes, vectors, row = self.builder.lanes, self._vectors(1), self.tile[-1]
        sums = [self.builder.zero] * len(vectors)
        for outer in self._loop_nest(self.reduced, pointers, sums):
            for width, inner in self._lane_blocks(lanes, outer, sums):
                self._add_products(width, inner, sums)
        totals = [*self._horizontal_sums(sums), self.builder.zero]
        for first, done in itertools.product(range(0, len(vectors), row.size), range(0, row.size, lanes)):
            index, lane = divmod(first + done, lanes)
            results = self.builder.shuffle(totals[index], totals[index + 1], range(lane, lane + lanes))
            self._store(pointers, _TileVector(vectors[first + done].offsets, row.size - done), results, row)

    def _vectors(self, width: int) -> list[_TileVector]:
        lanes = self.builder.lanes
        by_tensor = list(zip(*(axis.strides for axis in (*self.tile, self.lanes)), strict=True))
        vectors = []
        for point in itertools.product(*(range(axis.size) for axis in self.tile), range(0, width, lanes)):
            offsets = [sum(map(math.prod, zip(point, strides, strict=True))) for strides in by_tensor]
            vectors.append(_TileVector(offsets, min(lanes, width - point[-1])))
        return vectors

    def _lane_blocks(self, width: int, pointers: Values, sums: Values) -> Iterator[tuple[int, Values]]:
        """Loop over the lanes' axis in blocks of `width`, and then over a narrower remainder."""
        blocks = self.lanes.in_steps(width)
        for index in self.builder.loop(blocks.size, sums):
            yield width, self.advance(pointers, [index], [blocks])
        if remainder := self.lanes.size % width:
            ends = [blocks.size * stride for stride in blocks.strides]
            yield remainder, list(map(self.builder.offset, pointers, ends))

    def _loop_nest(self, axes: list[Axis], pointers: Values, sums: Values) -> Iterator[Values]:
        """Emit a loop for each axis, and yield the pointers inside the innermost."""
        if not axes:
            yield pointers
            return
        axis, *inner = axes
        unrolled = not inner and axis.size <= LONGEST_UNROLLED
        for index in map(INDEX, range(axis.size)) if unrolled else self.builder.loop(axis.size, sums):
            yield from self._loop_nest(inner, self.advance(pointers, [index], [axis]), sums)

    def _read(self, pointers: Values, position: int, vector: _TileVector, along: Axis) -> Value:
        pointer = self.builder.offset(pointers[position], vector.offsets[position])
        if not along.strides[position]:
            return self.builder.splat(self.builder.load_scalar(pointer))
        if position == self.prefetched:
            self.builder.prefetch(self.builder.offset(pointer, PREFETCH_DISTANCE))
        return self.builder.load(pointer, vector.lanes)

    def _add_products(self, width: int, pointers: Values, sums: Values) -> None:
        loaded: dict[tuple[int, int, int], Value] = {}

        def operand(side: int, vector: _TileVector) -> Value:
            key = side, vector.offsets[side], vector.lanes if self.lanes.strides[side] else 0
            if key not in loaded:
                loaded[key] = self._read(pointers, side, vector, self.lanes)
            return loaded[key]

        for k, vector in enumerate(self._vectors(width)):
            sums[k] = self.builder.multiply_add(operand(LEFT, vector), operand(RIGHT, vector), sums[k])

    def _horizontal_sums(self, vectors: Values) -> Values:
        """Each vector's sum, one to a lane. Adding neighbours in two vectors at once wastes no lane."""
        builder = self.builder
        even, odd = (range(first, 2 * builder.lanes, 2) for first in (0, 1))
        for _ in range(builder.lanes.bit_length() - 1):
            pairs = itertools.zip_longest(vectors[::2], vectors[1::2], fillvalue=builder.zero)
            vectors = [builder.code.fadd(builder.shuffle(*p, even), builder.shuffle(*p, odd)) for p in pairs]
        return vectors

    def _store(self, pointers: Values, vector: _TileVector, total: Value, along: Axis) -> None:
        """Apply the epilogue that `contract` describes, and store the result."""
        builder, code = self.builder, self.builder.code
        read = {
            name: self._read(pointers, k, vector, along) for k, name in enumerate(self.epilogue, EPILOGUE)
        }
        if "offsets" in read:
            total = code.fadd(total, builder.multiply_add(read["slopes"], read["base"], read["offsets"]))
        elif "slopes" in read:
            total = code.fadd(total, code.fmul(read["slopes"], read["base"]))
        if "scales" in read:
            total = builder.multiply_add(read["scales"], total, read["base"])
        elif "base" in read:
            total = code.fadd(total, read["base"])
        mask = total if self.relu else read.get("mask")
        if mask is not None:  # A NaN compares as false, so it passes, as in PyTorch.
            total = code.select(code.fcmp_ordered("<=", mask, builder.zero), builder.zero, total)
        builder.store(total, builder.offset(pointers[RESULT], vector.offsets[RESULT]), vector.lanes)
