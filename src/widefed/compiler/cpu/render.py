"""A stage as the text of an LLVM function: loops over tiles, and a tile's sums in registers.

The loops' counts and most strides are arguments, so layers and batch sizes with equal tiles share a kernel.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from widefed.compiler.cpu import accesses
from widefed.compiler.cpu.arithmetic import add_pair_products, combine, constant
from widefed.compiler.cpu.assembly import Assembly, Vector
from widefed.compiler.cpu.schedule import schedule_of
from widefed.compiler.cpu.targets import Target
from widefed.compiler.cpu.tile import Place, Tile, element_bytes
from widefed.compiler.ir.expressions import REDUCTIONS, Expr, nodes_of
from widefed.compiler.ir.program import Stage

# An innermost sum this short, such as that over a filter's row, is unrolled.
LONGEST_UNROLLED = 5
# From this many terms, a tile takes long enough to be a work item of its own.
MANY_TERMS = 64
FEWEST_TERMS_TO_PREFETCH, CACHED_ELEMENTS = 32, 1 << 18
MOST_KEPT = 4096
IDENTITIES = {"sum": 0, "max": -math.inf}

Extents = dict[int, int]


@dataclass(frozen=True)
class Kernel:
    """The function's words are the addresses of the `pointers`, and then the `numbers`."""

    text: str
    declarations: frozenset[str]
    pointers: list[Expr]
    numbers: list[int]
    items: int  # Work items are independent, so threads may share them.


# By the structure of a stage: its kernel, and the positions of the pointers among its nodes.
_rendered: dict[object, tuple[Kernel, list[int]]] = {}


def render(stage: Stage, target: Target) -> Kernel:
    """Repeated layers give stages that differ only in their buffers, and those are rendered once."""
    nodes = nodes_of([*stage.targets, *stage.sources])
    numbers: dict[object, int] = {node: at for at, node in enumerate(nodes)}
    structure = [
        (
            node.op,
            node.dtype,
            node.strides,
            node.offset,
            repr(node.value),
            *map(numbers.get, node.args),
            node.buffer and (numbers.setdefault(node.buffer, len(numbers)), node.buffer.size),
        )
        for node in nodes
    ]
    roots = map(numbers.get, (*stage.targets, *stage.sources))
    key = target, stage.shape, stage.reduced, stage.loop is None, *roots, *structure
    if key not in _rendered:
        if len(_rendered) >= MOST_KEPT:
            _rendered.clear()
        kernel = _Renderer(stage, target).kernel()
        _rendered[key] = replace(kernel, pointers=[]), [numbers[leaf] for leaf in kernel.pointers]
    kernel, pointers = _rendered[key]
    return replace(kernel, pointers=[nodes[at] for at in pointers])


class _Renderer:
    def __init__(self, stage: Stage, target: Target) -> None:
        self._stage, self._code, self._schedule = stage, Assembly(), schedule_of(stage, target)
        self._axes, self._tiling = self._schedule.axes, self._schedule.tiling
        self._reductions = [node for node in stage.nodes if node.op in REDUCTIONS]
        self._terms = math.prod(axis.size for axis in self._axes if axis.is_reduced)
        self._prefetched = self._far_results()
        self._numbers: list[int] = []
        self._number_names: dict[tuple[int, int], str] = {}

    def kernel(self) -> Kernel:
        code, schedule = self._code, self._schedule
        pointers = [code.word("ptr") for _ in schedule.pointers]
        self._evaluate_invariants(pointers)
        looped = [at for at in self._tiling.order if self._tiles(at) > 1]
        shared = [] if self._stage.scatters else looped if self._terms >= MANY_TERMS else looped[:1]
        for item in code.loop("%first", "%stop"):
            self._over_tiles(self._tiling.order, self._indices(item, shared), pointers, {})
        items = math.prod(map(self._tiles, shared))
        return Kernel(code.text(), frozenset(code.declarations), schedule.pointers, self._numbers, items)

    def _far_results(self) -> list[Expr]:
        """What a tile touches after its sums, if that is too large for the cache and can arrive meanwhile."""
        if self._terms < FEWEST_TERMS_TO_PREFETCH or self._tiling.lane_axis != self._tiling.result_axis:
            return []
        leaves = [*self._stage.targets, *nodes_of(self._stage.sources, REDUCTIONS)]
        large = (
            leaf for leaf in leaves if leaf.buffer and leaf.buffer.size >= CACHED_ELEMENTS and not leaf.args
        )
        return list({(leaf.buffer, leaf.strides, leaf.offset): leaf for leaf in large}.values())

    def _tile(self, pointers: list[str], extents: Extents, lane_axis: int) -> Tile:
        return Tile(self._code, self._schedule, pointers, extents, lane_axis, self._tiling.width)

    def _evaluate_invariants(self, pointers: list[str]) -> None:
        """What is the same at every point is computed once, and is then in scope throughout."""
        tile, known = self._tile(pointers, {}, self._tiling.lane_axis), dict[Expr, Vector]()
        for node in self._stage.nodes:
            is_leaf = node.op in ("load", "index")
            varies = is_leaf and any(axis.strides[self._schedule.pointer_of(node)] for axis in self._axes)
            changes = varies or node.op == "dot" or node.buffer in self._stage.writes
            if not changes and node.op not in REDUCTIONS and all(each in known for each in node.args):
                tile.evaluate(node, Place((), 1), known)

    def _extent(self, at: int) -> int:
        return min(self._tiling.extents.get(at, 1), self._axes[at].size)

    def _tiles(self, at: int) -> int:
        return -(-self._axes[at].size // self._extent(at))

    def _number(self, at: int, purpose: int, value: int) -> str:
        """An argument that belongs to an axis: a pointer's stride, or with a negative purpose a count."""
        if (at, purpose) not in self._number_names:
            self._number_names[at, purpose] = self._code.word("i64")
            self._numbers.append(value)
        return self._number_names[at, purpose]

    def _indices(self, item: str, shared: Sequence[int]) -> dict[int, str]:
        indices = {}
        for at in reversed(shared[1:]):
            count = self._number(at, -1, self._tiles(at))
            indices[at], item = (self._code.value(f"{op} i64 {item}, {count}") for op in ("urem", "udiv"))
        return indices | dict.fromkeys(shared[:1], item)

    def _advance(self, pointers: list[str], at: int, index: str | int) -> list[str]:
        """The pointers, this many tiles further along an axis."""
        moved = list(pointers)
        for position, stride in enumerate(self._axes[at].strides):
            step = stride * self._extent(at) * element_bytes(self._schedule.pointers[position])
            if step and isinstance(index, int):
                moved[position] = self._code.offset(pointers[position], step * index)
            elif step:
                factor = step if stride == 1 else self._number(at, position, step)
                moved[position] = self._code.offset(
                    pointers[position], self._code.value(f"mul i64 {index}, {factor}")
                )
        return moved

    def _along(
        self, at: int, pointers: list[str], sums: list[Vector] | None = None, unrolled: bool = False
    ) -> Iterator[tuple[list[str], int]]:
        """Loop over an axis's whole tiles, and then any remainder. Yields the pointers and the extent."""
        extent = self._extent(at)
        whole, remainder = divmod(self._axes[at].size, extent)
        count = whole if unrolled or whole == 1 else self._number(at, -2, whole)
        for index in range(count) if isinstance(count, int) else self._code.loop(0, count, sums):
            yield self._advance(pointers, at, index), extent
        if remainder:
            yield self._advance(pointers, at, count), remainder

    def _at_item(self, at: int, pointers: list[str], index: str) -> Iterator[tuple[list[str], int]]:
        extent, moved = self._extent(at), self._advance(pointers, at, index)
        whole, remainder = divmod(self._axes[at].size, extent)
        if not remainder:
            yield moved, extent
            return
        for is_whole in self._code.branches(
            self._code.value(f"icmp ult i64 {index}, {self._number(at, -2, whole)}")
        ):
            yield moved, extent if is_whole else remainder

    def _over_tiles(
        self, order: Sequence[int], indices: dict[int, str], pointers: list[str], extents: Extents
    ) -> None:
        if not order:
            self._emit_tile(pointers, extents)
            return
        at = order[0]
        for moved, extent in (
            self._at_item(at, pointers, indices[at]) if at in indices else self._along(at, pointers)
        ):
            self._over_tiles(
                order[1:], indices, moved, extents | ({at: extent} if at in self._tiling.extents else {})
            )

    def _emit_tile(self, pointers: list[str], extents: Extents) -> None:
        tile, stage = self._tile(pointers, extents, self._tiling.result_axis), self._stage
        for place, leaf in itertools.product(tile.places(), self._prefetched):
            accesses.prefetch(self._code, tile.address(leaf, place))
        totals = self._totals(pointers, extents) if self._reductions else {}
        for place in tile.places():
            known = totals.get(self._key(place), {})
            # A result is stored at once, to free its register, unless another may read the old value.
            for source in stage.sources if stage.reads & stage.writes else ():
                tile.evaluate(source, place, known)
            for target, source in zip(stage.targets, stage.sources, strict=True):
                tile.store(target, tile.evaluate(source, place, known), place)

    def _key(self, place: Place, without: int | None = None) -> tuple[tuple[int, int], ...]:
        return tuple(each for each in place.offsets if each[1] and each[0] != without)

    def _totals(self, pointers: list[str], extents: Extents) -> dict[object, dict[Expr, Vector]]:
        """Each reduction's vector of results, by its place in the tile."""
        tiling, count = self._tiling, len(self._reductions)
        places = list(self._tile(pointers, extents, tiling.lane_axis).places())
        sums = [
            constant(IDENTITIES[node.op], node.dtype, tiling.width)
            for _ in places
            for node in self._reductions
        ]
        reduced = [at for at, axis in enumerate(self._axes) if axis.is_reduced and at != tiling.lane_axis]
        reduces_lanes = tiling.lane_axis != tiling.result_axis
        self._over_terms([*reduced, *[tiling.lane_axis] * reduces_lanes], pointers, extents, sums)
        by_place = {place: sums[at * count : (at + 1) * count] for at, place in enumerate(places)}
        if not reduces_lanes:
            return {
                self._key(place): dict(zip(self._reductions, own, strict=True))
                for place, own in by_place.items()
            }
        rows: dict[object, list[list[Vector]]] = {}
        for place, own in by_place.items():
            rows.setdefault(self._key(place, without=tiling.result_axis), []).append(own)
        return {
            key: {
                node: self._across_lanes(node, [own[at] for own in row])
                for at, node in enumerate(self._reductions)
            }
            for key, row in rows.items()
        }

    def _over_terms(
        self, reduced: Sequence[int], pointers: list[str], extents: Extents, sums: list[Vector]
    ) -> None:
        if not reduced:
            self._add_terms(self._tile(pointers, extents, self._tiling.lane_axis), sums)
            return
        at, *inner = reduced
        is_lanes = at == self._tiling.lane_axis
        unrolled = not inner and self._tiles(at) <= (2 if is_lanes else LONGEST_UNROLLED)
        for moved, extent in self._along(at, pointers, sums, unrolled):
            self._over_terms(inner, moved, extents | ({at: extent} if is_lanes else {}), sums)

    def _add_terms(self, tile: Tile, sums: list[Vector]) -> None:
        code, positions = self._code, iter(range(len(sums)))
        reduces_lanes = self._axes[tile.lane_axis].is_reduced
        for place in tile.places():
            known: dict[Expr, Vector] = {}
            for node, at in zip(self._reductions, positions, strict=False):
                (term,) = node.args
                if term.op == "dot":
                    total = add_pair_products(
                        code, sums[at], *(tile.evaluate(each, place, known) for each in term.args)
                    )
                else:
                    total = combine(code, node, sums[at], tile.evaluate(term, place, known))
                if reduces_lanes and place.count < tile.width:
                    total = total._replace(
                        name=code.value(
                            f"select {accesses.first_lanes(place.count, tile.width)}, {total}, {sums[at]}"
                        )
                    )
                sums[at] = total

    def _across_lanes(self, reduction: Expr, vectors: list[Vector]) -> Vector:
        """Each vector's total, one to a lane. Combining neighbours in two vectors at once wastes no lane."""
        for _ in range(vectors[0].width.bit_length() - 1):
            pairs = zip(*accesses.even_and_odd(self._code, vectors), strict=True)
            vectors = [combine(self._code, reduction, *pair) for pair in pairs]
        return vectors[0]
