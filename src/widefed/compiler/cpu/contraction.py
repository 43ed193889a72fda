"""A kernel for any small sum of products, written for its exact shapes.

The libraries' kernels spend most of a small product on packing it, and a convolution of few channels on
empty lanes. This one keeps a tile of sums in registers and reads its operands where they lie.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from widefed.compiler.cpu.program import REGISTERS, Kernel, Program, Value
from widefed.compiler.cpu.tape import launch
from widefed.compiler.cpu.tiles import LEFT, RIGHT, Axis, Finish, TileWriter

# Two units with a latency of four cycles need this many independent sums to stay busy.
SUMS_IN_FLIGHT = 8
# Against a load of one number. A vector usually straddles two cache lines.
VECTOR_LOAD_COST = 3
CACHE_BYTES = 1 << 20


@dataclass(frozen=True)
class _Problem:
    dtype: torch.dtype
    clients: Axis  # Its size is left open.
    axes: tuple[tuple[str, Axis], ...]
    kept: str
    lanes: str
    tiled: str
    finish: Finish


def contract(
    equation: str,
    result: Tensor,
    left: Tensor,
    right: Tensor,
    *,
    lanes: str,
    tiled: str,
    base: Tensor | None = None,
    scales: Tensor | None = None,
    gate: Tensor | None = None,
    slopes: Tensor | None = None,
    offsets: Tensor | None = None,
    rectify: bool = False,
) -> Tensor:
    """result ← base + scales · (einsum(equation, left, right) + slopes · base + offsets).

    Every tensor's first axis is the clients'.

    Args:
        lanes: The axis that fills a vector. It has stride 1 in each tensor that it varies in.
        tiled: Further axes of the result to keep in registers. If `lanes` is summed over, the last of
            these has stride 1 in `result`, `base` and `gate`.
        base: Broadcasts to the result, and may be the result itself.
        scales: One for each client. They need a `base`.
        gate: The result is 0 wherever this is 0 or less.
        slopes: One for each client. They need a `base`.
        offsets: Shaped like the result. They need `slopes`.
        rectify: Whether to end with ReLU.
    """
    operands, kept = equation.split("->")
    named = list(zip((kept, *operands.split(",")), (result, left, right), strict=True))

    def include(names: str, tensor: Tensor | None) -> int | None:
        if tensor is None:
            return None
        named.append((names, tensor.expand(result.shape[: len(names)])))
        return len(named) - 1

    finish = Finish(
        base=include(kept, base),
        scales=include(kept[0], scales),
        gate=include(kept, gate),
        slopes=include(kept[0], slopes),
        offsets=include(kept, offsets),
        rectify=rectify,
    )
    sizes = {name: size for names, tensor in named for name, size in zip(names, tensor.shape, strict=True)}
    strides = [dict(zip(names, tensor.stride(), strict=True)) for names, tensor in named]
    for each in strides:
        # PyTorch leaves any stride on an axis of one, and 0 would fill every lane.
        if sizes[lanes] == 1 and lanes in each:
            each[lanes] = 1
        assert each.get(lanes, 0) <= 1
    axes = {name: Axis(size, tuple(each.get(name, 0) for each in strides)) for name, size in sizes.items()}
    clients = Axis(0, axes.pop(kept[0]).strides)
    problem = _Problem(result.dtype, clients, tuple(axes.items()), kept[1:], lanes, tiled, finish)
    launch(_kernel(problem), *(tensor for _, tensor in named))
    return result


@functools.lru_cache(maxsize=1024)
def _kernel(problem: _Problem) -> Kernel:
    program = Program(problem.dtype, len(problem.clients.strides))
    axes = dict(problem.axes)
    lanes, lanes_kept = axes.pop(problem.lanes), problem.lanes in problem.kept
    most_vectors = math.ceil(lanes.size / program.lanes) if lanes_kept else 1
    *extents, vectors = _best_tile([axes[name] for name in problem.tiled], lanes, most_vectors)
    steps = dict(zip(problem.tiled, extents, strict=True))
    tile = [Axis(extent, axes[name].strides) for name, extent in steps.items()]
    summed = [axis for name, axis in axes.items() if name not in problem.kept]
    items = [axis.in_steps(steps.get(name, 1)) for name, axis in axes.items() if name in problem.kept]
    # The right operand is the larger. Its axes go outermost, so that each part of it is read while in cache.
    items.sort(key=lambda axis: -axis.strides[RIGHT])
    weights = RIGHT if problem.finish.scales is None else problem.finish.base
    large = weights is not None and problem.clients.strides[weights] * problem.dtype.itemsize > CACHE_BYTES
    writer = TileWriter(program, tile, lanes, summed, problem.finish, weights if large else None)

    def write_item(indices: list[Value]) -> None:
        pointers = writer.moved(program.tensors, indices, [problem.clients, *items])
        if lanes_kept:
            writer.lanes_kept(pointers, vectors)
        else:
            writer.lanes_summed(pointers)

    return program.compile([axis.size for axis in items], write_item)


def _best_tile(axes: Sequence[Axis], lanes: Axis, most_vectors: int) -> tuple[int, ...]:
    """Its extent along each axis, which it divides evenly, and then its vectors along the lanes."""

    def waiting_per_sum(extents: tuple[int, ...]) -> tuple[float, float]:
        sums = math.prod(extents)
        spans = list(zip(extents, [*axes, lanes], strict=True))
        loads = {
            side: math.prod(extent for extent, axis in spans if axis.strides[side]) for side in (LEFT, RIGHT)
        }
        if sums + min(loads.values()) + 1 > REGISTERS:
            return math.inf, math.inf
        loading = sum(
            count * (VECTOR_LOAD_COST if lanes.strides[side] else 1) for side, count in loads.items()
        )
        return max(sums, SUMS_IN_FLIGHT) / sums, loading / sums

    divisors = [[count for count in range(1, REGISTERS) if axis.size % count == 0] for axis in axes]
    return min(itertools.product(*divisors, range(1, min(most_vectors, REGISTERS) + 1)), key=waiting_per_sum)
