"""How a stage's points are visited: the axis along the vectors, the tile in registers, and the loops.

The choices come from a rough count of the processor's cycles, and so from shapes and strides alone.
"""

import functools
import itertools
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from widefed.compiler.cpu.targets import Target
from widefed.compiler.ir.expressions import REDUCTIONS, Expr, nodes_of
from widefed.compiler.ir.fusion import operations_in
from widefed.compiler.ir.program import Stage

# Up to this stride, whole vectors are loaded or stored, and their lanes shuffled.
SHORT_STRIDE = 4
# Two multipliers with a latency of four cycles need this many independent sums to stay busy.
SUMS_IN_FLIGHT = 8
MOST_UNROLLED_OPERATIONS = 64
NARROWEST_SUM = 4  # The products of bfloat16 take no fewer lanes.
# With fewer terms, or operands with fewer elements, the results are what has to be visited in order.
FEW_TERMS, FEW_ELEMENTS = 32, 1 << 16


class Axis(NamedTuple):
    size: int
    strides: tuple[int, ...]  # For each pointer.
    is_reduced: bool


class _Body(NamedTuple):
    """What is done at each point. Pointers are given by their positions."""

    loads: tuple[tuple[int, tuple[int, ...]], ...]  # Each with the pointers that its shift depends on.
    stores: tuple[int, ...]
    operations: int
    reductions: int


@dataclass(frozen=True)
class Tiling:
    """Axes are given by their positions."""

    lane_axis: int
    result_axis: int  # Where the lanes are reduced, the axis that then fills the vectors of results.
    width: int
    extents: dict[int, int]  # The tile's, in elements. Missing ones are 1.
    order: list[int]  # The axes that are kept, from the outermost loop.


@dataclass(frozen=True)
class Schedule:
    pointers: list[Expr]  # Leaves with the same buffer and strides share the pointer to the first of them.
    positions: dict[Hashable, int]
    axes: tuple[Axis, ...]  # Without the axis of the stage's loop. The last one has the size 1.
    tiling: Tiling

    def pointer_of(self, leaf: Expr) -> int:
        return self.positions[leaf.buffer, leaf.strides]


def schedule_of(stage: Stage, target: Target) -> Schedule:
    leaves: dict[Hashable, Expr] = {}
    for node in (*stage.targets, *stage.nodes):
        if node.op in ("load", "index"):
            leaves.setdefault((node.buffer, node.strides), node)
    positions = {key: at for at, key in enumerate(leaves)}

    def pointers_in(nodes: Sequence[Expr]) -> tuple[int, ...]:
        return tuple(positions[node.buffer, node.strides] for node in nodes if node.op in ("load", "index"))

    by_axis = zip(*(leaf.strides or () for leaf in leaves.values()), strict=True)
    axes = [
        Axis(size, each, at in stage.reduced)
        for at, (size, each) in enumerate(zip(stage.shape, by_axis, strict=True))
    ]
    merged = *_merged(axes[1:] if stage.loop else axes), Axis(1, (0,) * len(leaves), False)
    reductions = [node for node in stage.nodes if node.op in REDUCTIONS]
    inner = nodes_of(node.args[0] for node in reductions) if reductions else stage.nodes
    loads = [
        (pointers_in([node])[0], pointers_in(nodes_of(node.args))) for node in inner if node.op == "load"
    ]
    body = _Body(tuple(loads), pointers_in(stage.targets), operations_in(inner), len(reductions))
    is_double = any(node.dtype == torch.float64 for node in stage.nodes)
    lanes = target.lanes(torch.float64 if is_double else torch.float32)
    if stage.scatters:
        (scattered,) = stage.targets
        tiling = _tile_scatter(merged, body.stores[0], pointers_in(nodes_of(scattered.args)), lanes)
    elif reductions:
        tiling = _tile_reduction(merged, body, lanes, target.registers)
    else:
        tiling = _tile(merged, body, lanes)
    return Schedule(list(leaves.values()), positions, merged, tiling)


def _merged(axes: Sequence[Axis]) -> list[Axis]:
    """Two axes become one if every pointer runs on from the end of the one into the other."""
    axes = [axis for axis in axes if axis.size > 1]
    for (at, outer), (other, inner) in itertools.permutations(enumerate(axes), 2):
        if outer.is_reduced == inner.is_reduced and outer.strides == tuple(
            s * inner.size for s in inner.strides
        ):
            axes[other] = inner._replace(size=inner.size * outer.size)
            return _merged(axes[:at] + axes[at + 1 :])
    return axes


def _width(size: int, lanes: int) -> int:
    return min(lanes, 1 << (size - 1).bit_length())


def _access_cost(stride: int, count: int) -> float:
    return 1 if stride in (0, 1) else 2 * stride if 1 < stride <= SHORT_STRIDE else 2 * count


def _load_cost(axis: Axis, load: tuple[int, tuple[int, ...]], count: int) -> float:
    pointer, shift = load
    return (
        2 * count if any(axis.strides[each] for each in shift) else _access_cost(axis.strides[pointer], count)
    )


def _in_memory_order(axes: Sequence[Axis], pointer: int) -> list[int]:
    kept = (at for at, axis in enumerate(axes) if not axis.is_reduced)
    return sorted(kept, key=lambda at: -abs(axes[at].strides[pointer]) or -math.inf)


@functools.lru_cache(maxsize=4096)
def _tile(axes: Sequence[Axis], body: _Body, lanes: int) -> Tiling:
    """An elementwise stage takes a vector at a time, or a square of them if it transposes what it loads."""

    def cost(at: int, across: int | None) -> float:
        axis = axes[at]
        count = min(lanes, axis.size)
        each = body.operations / 2 + sum(_access_cost(axis.strides[store], count) for store in body.stores)
        for load in body.loads:
            is_transposed = across is not None and axes[across].strides[load[0]] == 1 and not load[1]
            square = (
                3 + count / min(count, axes[across].size)
                if across is not None and is_transposed
                else math.inf
            )
            each += min(square, _load_cost(axis, load, count))
        return (
            (each + (across is not None) * body.operations / 4 + (across is not None))
            * math.ceil(axis.size / count)
            / axis.size
        )

    real = range(max(1, len(axes) - 1))
    choices = [(at, across) for at in real for across in (None, *real) if across != at]
    at, across = min(choices, key=lambda choice: cost(*choice))
    width = _width(axes[at].size, lanes)
    extents = {at: width} | ({} if across is None else {across: width})
    return Tiling(at, at, width, extents, _in_memory_order(axes, body.stores[0]))


def _tile_scatter(axes: Sequence[Axis], store: int, shift: Sequence[int], lanes: int) -> Tiling:
    """No two lanes may name one element, so the vectors run along an axis on which the shift is constant."""
    order = _in_memory_order(axes, store)
    apart = (at for at in order if axes[at].strides[store] and not any(axes[at].strides[p] for p in shift))
    *_, at = len(axes) - 1, *apart
    width = _width(axes[at].size, lanes)
    return Tiling(at, at, width, {at: width}, order)


@functools.lru_cache(maxsize=4096)
def _tile_reduction(axes: Sequence[Axis], body: _Body, lanes: int, registers: int) -> Tiling:
    def lane_cost(axis: Axis) -> float:
        return sum(_load_cost(axis, load, min(lanes, axis.size)) for load in body.loads)

    real = range(max(1, len(axes) - 1))
    direct = [at for at in real if lane_cost(axes[at]) == len(body.loads)]
    options = (_best_tile(axes, body, at, lanes, registers) for at in direct or real)
    return min(options, key=lambda option: option[0])[1]


def _best_tile(
    axes: Sequence[Axis], body: _Body, at: int, lanes: int, registers: int
) -> tuple[float, Tiling]:
    lane, store = axes[at], body.stores[0]
    others = [other for other in _in_memory_order(axes, store) if other != at]
    result_axis = (
        ([other for other in others if axes[other].size > 1] or others)[-1] if lane.is_reduced else at
    )
    tiled = _tiled_axes(axes, body, others, result_axis if lane.is_reduced else None)
    width = _width(max(lane.size, axes[result_axis].size, NARROWEST_SUM), lanes)
    vectors = math.ceil(lane.size / width)
    terms = math.prod(
        vectors if other == at else axis.size for other, axis in enumerate(axes) if axis.is_reduced
    )
    is_product = body.reductions == 1 and body.operations == 1
    most_sums = (
        registers - 2
        if is_product
        else max(
            1, min(2 * SUMS_IN_FLIGHT, MOST_UNROLLED_OPERATIONS // (body.operations + 1)) // body.reductions
        )
    )
    spans = tiled if lane.is_reduced else [*tiled, at]
    sizes = [vectors if each == at else axes[each].size for each in spans]
    varies = [[bool(axes[each].strides[pointer]) for each in spans] for pointer, _ in body.loads]
    # A broadcast number stays in the nearest cache, while a vector is often read from the next.
    weights = [_load_cost(lane, load, width) * (2.5 if lane.strides[load[0]] else 1) for load in body.loads]
    finish = 2 + (3 if lane.is_reduced else _access_cost(lane.strides[store], width))

    @functools.cache
    def cycles(extents: tuple[int, ...]) -> float:
        sums = math.prod(extents)
        loads = [math.prod(itertools.compress(extents, along)) for along in varies]
        if sums > most_sums or (is_product and sums + min(loads, default=0) + 1 > registers):
            return math.inf
        arithmetic = max(sums * max(body.operations, body.reductions), SUMS_IN_FLIGHT, sum(loads)) / 2
        loading = sum(count * weight for count, weight in zip(loads, weights, strict=True))
        return terms * (arithmetic + loading / 6) + sums * finish + 12

    def total(extents: tuple[int, ...]) -> float:
        parts = [
            [(extent, size // extent), (size % extent, 1)][: 1 + bool(size % extent)]
            for extent, size in zip(extents, sizes, strict=True)
        ]
        variants = list(itertools.product(*parts))
        time = sum(cycles(tuple(e for e, _ in each)) * math.prod(n for _, n in each) for each in variants)
        return time * (1 + 0.02 * len(variants))  # Each remainder also takes time to compile.

    limits = [
        min(size, width if each == result_axis != at else 8 if each == at else most_sums)
        for each, size in zip(spans, sizes, strict=True)
    ]
    candidates = (
        each
        for each in itertools.product(*(range(1, limit + 1) for limit in limits))
        if math.prod(each) <= most_sums
    )
    # Along another axis of an operand that is read by vectors, a tile would take parts of several panels.
    wide = [any(axes[each].strides[p] and lane.strides[p] for p, _ in body.loads) for each in tiled]

    def takes_whole_rows(extents: tuple[int, ...]) -> bool:
        is_partial = is_product and not lane.is_reduced and extents[-1] < vectors and not all(wide)
        return not is_partial or max(itertools.compress(extents, wide), default=1) == 1

    best = min(filter(takes_whole_rows, candidates), key=total)
    extents = dict(zip(spans, best, strict=True))
    extents[at] = extents.get(at, 1) * width
    repeats = math.prod(axes[other].size for other in others if other not in spans)
    return total(best) * repeats, Tiling(at, result_axis, width, extents, _loop_order(axes, body, at))


def _tiled_axes(axes: Sequence[Axis], body: _Body, others: Sequence[int], required: int | None) -> list[int]:
    """For each of two operands, an axis along which it alone varies, so that the other's loads are reused."""
    pointers = list(dict.fromkeys(pointer for pointer, _ in body.loads))
    chosen = [] if required is None else [required]
    for pointer, other in itertools.permutations(pointers, 2) if len(pointers) == 2 else ():
        own = [at for at in others if axes[at].strides[pointer] and not axes[at].strides[other]]
        if own and required not in own:
            chosen.append(max(reversed(own), key=lambda at: min(axes[at].size, 6)))
    return chosen[:2] or [at for at in others if axes[at].size > 1][-1:]


def _loop_order(axes: Sequence[Axis], body: _Body, lane_axis: int) -> list[int]:
    """A large operand that is read by vectors goes outermost, so that each part is reused from the cache."""
    order = _in_memory_order(axes, body.stores[0])

    def elements(pointer: int) -> int:
        return math.prod(axis.size for axis in axes if axis.strides[pointer])

    by_vectors = [pointer for pointer, _ in body.loads if axes[lane_axis].strides[pointer]]
    if not by_vectors or math.prod(axis.size for axis in axes if axis.is_reduced) <= FEW_TERMS:
        return order
    largest = max(by_vectors, key=elements)
    return (
        sorted(order, key=lambda at: not axes[at].strides[largest])
        if elements(largest) > FEW_ELEMENTS
        else order
    )
