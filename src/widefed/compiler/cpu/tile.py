"""The instructions that evaluate and store expressions, for the vectors of one tile."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch

from widefed.compiler.cpu import accesses
from widefed.compiler.cpu.arithmetic import constant, emit
from widefed.compiler.cpu.assembly import ELEMENTS, Assembly, Vector, listed
from widefed.compiler.cpu.schedule import SHORT_STRIDE, Schedule
from widefed.compiler.ir.expressions import Expr, nodes_of


class Place(NamedTuple):
    """Where a vector lies in its tile."""

    offsets: tuple[tuple[int, int], ...]  # Axes, each with a position along it.
    count: int  # type: ignore[assignment]  # How many lanes are in use.


@dataclass
class Tile:
    code: Assembly
    schedule: Schedule
    pointers: list[str]  # To the tile's first point.
    extents: dict[int, int]
    lane_axis: int
    width: int

    def places(self) -> Iterator[Place]:
        """The axis with the most vectors goes outermost, so that few operands have to stay in registers."""
        extents, lane_axis = {self.lane_axis: 1} | self.extents, self.lane_axis
        steps = {at: range(0, size, self.width if at == lane_axis else 1) for at, size in extents.items()}
        order = sorted(steps, key=lambda at: -len(steps[at]))
        for point in itertools.product(*(steps[at] for at in order)):
            offsets = dict(zip(order, point, strict=True))
            yield Place(
                tuple(sorted(offsets.items())), min(self.width, extents[lane_axis] - offsets[lane_axis])
            )

    def evaluate(self, node: Expr, place: Place, known: dict[Expr, Vector]) -> Vector:
        """`known` has the results so far at this place."""
        if node not in known:
            if node.op == "const":
                known[node] = constant(node.value, node.dtype, self.width)
            elif node.op == "index":
                known[node] = self._index(node, place)
            elif node.op == "load":
                known[node] = self._load(node, place, known)
            else:
                known[node] = emit(self.code, node, [self.evaluate(each, place, known) for each in node.args])
        return known[node]

    def store(self, target: Expr, vector: Vector, place: Place) -> None:
        if target.dtype == torch.bool:
            vector = Vector(self.code.value(f"zext {vector} to <{self.width} x i8>"), "i8", self.width)
        assert not self._shift_varies(target)
        accesses.store(self.code, vector, self.address(target, place), place.count, self._stride(target))

    def address(self, leaf: Expr, place: Place, shifted: bool = True) -> str:
        at = self.schedule.pointer_of(leaf)
        elements = leaf.offset - self.schedule.pointers[at].offset
        elements += sum(position * self.schedule.axes[axis].strides[at] for axis, position in place.offsets)
        pointer, size = self.pointers[at], element_bytes(leaf)
        if leaf.args and shifted:
            scalars = Tile(self.code, self.schedule, self.pointers, self.extents, self.lane_axis, 1)
            shift = self.code.lane(scalars.evaluate(leaf.args[0], Place(place.offsets, 1), {}), 0)
            pointer = self.code.offset(pointer, self.code.value(f"mul i64 {shift}, {size}"))
        return self.code.offset(pointer, elements * size)

    def _stride(self, leaf: Expr, axis: int | None = None) -> int:
        return self.schedule.axes[self.lane_axis if axis is None else axis].strides[
            self.schedule.pointer_of(leaf)
        ]

    def _shift_varies(self, leaf: Expr) -> bool:
        return any(self._stride(node) for node in nodes_of(leaf.args) if node.op in ("load", "index"))

    def _index(self, leaf: Expr, place: Place) -> Vector:
        code, element = self.code, ELEMENTS[leaf.dtype]
        first = code.splat(
            code.value(f"ptrtoint ptr {self.address(leaf, place)} to {element}"), element, self.width
        )
        return first._replace(name=code.value(f"add {first}, {self._steps(leaf, element).name}"))

    def _steps(self, leaf: Expr, element: str) -> Vector:
        return listed(element, [lane * self._stride(leaf) for lane in range(self.width)])

    def _load(self, leaf: Expr, place: Place, known: dict[Expr, Vector]) -> Vector:
        code, stride = self.code, self._stride(leaf)
        element = "i8" if leaf.dtype == torch.bool else ELEMENTS[leaf.dtype]
        across = next(
            (
                axis
                for axis, size in self.extents.items()
                if 1 < size <= self.width and self._stride(leaf, axis) == 1
            ),
            None,
        )
        if leaf.args and self._shift_varies(leaf):
            shifts = self.evaluate(leaf.args[0], place, known)
            offsets = shifts._replace(name=code.value(f"add {shifts}, {self._steps(leaf, 'i64').name}"))
            vector = accesses.gather(
                code, self.address(leaf, place, shifted=False), element, offsets, place.count
            )
        elif across is not None and not leaf.args and not 0 <= stride <= SHORT_STRIDE:
            vector = self._columns(leaf, element, place, across)[dict(place.offsets)[across]]
        else:
            vector = accesses.load(code, self.address(leaf, place), element, self.width, place.count, stride)
        if leaf.dtype == torch.bool:
            return Vector(code.value(f"icmp ne {vector}, zeroinitializer"), "i1", self.width)
        return vector

    def _columns(self, leaf: Expr, element: str, place: Place, across: int) -> list[Vector]:
        """The leaf's vectors at each position along `across`, the axis that is contiguous in memory."""
        corner = Place(tuple(each for each in place.offsets if each[0] != across), place.count)
        if (leaf, corner) not in self._squares:
            first, step = self.address(leaf, corner), self._stride(leaf) * element_bytes(leaf)
            rows = [
                accesses.load(
                    self.code, self.code.offset(first, lane * step), element, self.width, self.extents[across]
                )
                for lane in range(place.count)
            ]
            self._squares[leaf, corner] = accesses.transposed(self.code, rows)
        return self._squares[leaf, corner]

    def __post_init__(self) -> None:
        self._squares: dict[tuple[Expr, Place], list[Vector]] = {}


def element_bytes(leaf: Expr) -> int:
    """An index is kept as a pointer to bytes from the address 0."""
    return leaf.dtype.itemsize if leaf.buffer else 1
