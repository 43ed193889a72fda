"""The instructions for one tile of a contraction: its loops, its sums, and how they are stored."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from widefed.compiler.cpu.program import Program, Value

# Positions among a kernel's tensors.
RESULT, LEFT, RIGHT = range(3)
# An innermost loop this short, such as a filter's row, is written out.
LONGEST_UNROLLED = 5
PREFETCH_DISTANCE = 256

Values = list[Value]


class Axis(NamedTuple):
    size: int
    strides: tuple[int, ...]  # In each tensor, and 0 where the tensor does not vary along this axis.

    def in_steps(self, step: int) -> "Axis":
        return Axis(self.size // step, tuple(step * stride for stride in self.strides))


class Finish(NamedTuple):
    """What happens to a sum before it is stored. Tensors are given by position."""

    base: int | None
    scales: int | None
    gate: int | None
    slopes: int | None
    offsets: int | None
    rectify: bool


class _Place(NamedTuple):
    """One vector of a tile."""

    offsets: list[int]  # In each tensor.
    lanes: int  # How many are in use.


class TileWriter:
    def __init__(
        self,
        program: Program,
        tile: list[Axis],
        lanes: Axis,
        summed: list[Axis],
        finish: Finish,
        streamed: int | None,
    ) -> None:
        """`streamed` is the position of a tensor too large for the cache, which is fetched ahead."""
        self._program, self._tile, self._lanes = program, tile, lanes
        self._summed, self._finish, self._streamed = summed, finish, streamed

    def moved(self, pointers: Values, indices: Values, axes: Sequence[Axis]) -> Values:
        return [
            self._program.moved(pointer, indices, [axis.strides[position] for axis in axes])
            for position, pointer in enumerate(pointers)
        ]

    def lanes_kept(self, pointers: Values, vectors: int) -> None:
        """Each lane is a result. The lanes' axis is covered by whole tiles and a narrower last one."""

        def write_tile(width: int, start: Values, _nothing: Values) -> Values:
            places = self._places(width)
            zeros = [self._program.zero] * len(places)
            sums = self._over(self._summed, functools.partial(self._add_products, width), start, zeros)
            for place, total in zip(places, sums, strict=True):
                self._store(start, place, total, self._lanes)
            return []

        self._along_lanes(vectors * self._program.lanes, write_tile, pointers, [])

    def lanes_summed(self, pointers: Values) -> None:
        """Each vector holds the parts of one result."""
        program, places, row = self._program, self._places(1), self._tile[-1]
        add_line = functools.partial(self._along_lanes, program.lanes, self._add_products)
        sums = self._over(self._summed, add_line, pointers, [program.zero] * len(places))
        totals = [*self._lane_totals(sums), program.zero]
        for first, done in itertools.product(
            range(0, len(places), row.size), range(0, row.size, program.lanes)
        ):
            vector, lane = divmod(first + done, program.lanes)
            results = program.pick(totals[vector], totals[vector + 1], range(lane, lane + program.lanes))
            self._store(pointers, _Place(places[first + done].offsets, row.size - done), results, row)

    def _places(self, width: int) -> list[_Place]:
        lanes = self._program.lanes
        points = itertools.product(*(range(axis.size) for axis in self._tile), range(0, width, lanes))
        by_tensor = list(zip(*(axis.strides for axis in (*self._tile, self._lanes)), strict=True))
        return [
            _Place(
                [sum(map(math.prod, zip(point, strides, strict=True))) for strides in by_tensor],
                min(lanes, width - point[-1]),
            )
            for point in points
        ]

    def _along_lanes(
        self, step: int, body: Callable[[int, Values, Values], Values], pointers: Values, carried: Values
    ) -> Values:
        """carried = body(width, pointers, carried), for each stretch of the lanes' axis."""
        blocks, rest = self._lanes.in_steps(step), self._lanes.size % step
        carried = self._program.repeat(
            blocks.size, lambda index, now: body(step, self.moved(pointers, [index], [blocks]), now), carried
        )
        if not rest:
            return carried
        ends = [blocks.size * stride for stride in blocks.strides]
        return body(rest, list(map(self._program.at, pointers, ends)), carried)

    def _over(
        self, axes: list[Axis], body: Callable[[Values, Values], Values], pointers: Values, sums: Values
    ) -> Values:
        """sums = body(pointers, sums), within a loop for each axis."""
        if not axes:
            return body(pointers, sums)
        return self._program.repeat(
            axes[0].size,
            lambda index, now: self._over(axes[1:], body, self.moved(pointers, [index], axes[:1]), now),
            sums,
            unroll=len(axes) == 1 and axes[0].size <= LONGEST_UNROLLED,
        )

    def _read(self, pointers: Values, position: int, place: _Place, along: Axis) -> Value:
        pointer = self._program.at(pointers[position], place.offsets[position])
        if along.strides[position]:
            if position == self._streamed:
                self._program.prefetch(self._program.at(pointer, PREFETCH_DISTANCE))
            return self._program.load(pointer, place.lanes)
        return self._program.broadcast(pointer)

    def _add_products(self, width: int, pointers: Values, sums: Values) -> Values:
        loaded: dict[tuple[int, int, int], Value] = {}

        def operand(side: int, place: _Place) -> Value:
            key = side, place.offsets[side], place.lanes if self._lanes.strides[side] else 0
            if key not in loaded:
                loaded[key] = self._read(pointers, side, place, self._lanes)
            return loaded[key]

        return [
            self._program.multiply_add(operand(LEFT, place), operand(RIGHT, place), total)
            for place, total in zip(self._places(width), sums, strict=True)
        ]

    def _lane_totals(self, vectors: Values) -> Values:
        """Each vector's sum, one to a lane. Adding neighbours in two vectors at once wastes no lane."""
        program = self._program
        even, odd = (range(first, 2 * program.lanes, 2) for first in (0, 1))
        for _ in range(program.lanes.bit_length() - 1):
            pairs = itertools.zip_longest(vectors[::2], vectors[1::2], fillvalue=program.zero)
            vectors = [program.code.fadd(program.pick(a, b, even), program.pick(a, b, odd)) for a, b in pairs]
        return vectors

    def _store(self, pointers: Values, place: _Place, total: Value, along: Axis) -> None:
        program, code, finish = self._program, self._program.code, self._finish
        base, scales, gate, slopes, offsets = (
            None if position is None else self._read(pointers, position, place, along)
            for position in finish[:-1]
        )
        if slopes is not None:
            line = code.fmul(slopes, base) if offsets is None else program.multiply_add(slopes, base, offsets)
            total = code.fadd(total, line)
        if base is not None:
            total = code.fadd(total, base) if scales is None else program.multiply_add(scales, total, base)
        if finish.rectify:
            gate = total
        if gate is not None:  # A NaN compares as false, so it passes, as in PyTorch.
            total = code.select(code.fcmp_ordered("<=", gate, program.zero), program.zero, total)
        program.store(total, program.at(pointers[RESULT], place.offsets[RESULT]), place.lanes)
