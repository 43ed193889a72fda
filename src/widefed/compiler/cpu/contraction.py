"""A kernel for any small tensor contraction, generated for its exact shapes and strides.

The libraries' kernels spend most of a small product on packing, and leave most lanes empty in a convolution
of few channels. This one keeps a tile of sums in registers, and reads its operands in place.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from widefed.compiler.cpu.codegen import REGISTERS, Kernel, KernelBuilder
from widefed.compiler.cpu.recording import launch
from widefed.compiler.cpu.tiles import EPILOGUE, LEFT, RIGHT, Axis, TileEmitter

# Two FMA units with a latency of four cycles need this many independent sums to stay busy.
SUMS_IN_FLIGHT = 8
# Relative to a scalar load. A vector usually straddles two cache lines.
VECTOR_LOAD_COST = 3
CACHE_BYTES = 1 << 20


@dataclass(frozen=True)
class _Problem:
    dtype: torch.dtype
    clients: Axis  # Its size is left open.
    axes: tuple[tuple[str, Axis], ...]
    kept: str  # The result's axes.
    lanes: str
    tiled: str
    epilogue: tuple[str, ...]
    relu: bool


def contract(
    equation: str,
    result: Tensor,
    left: Tensor,
    right: Tensor,
    *,
    lanes: str,
    tiled: str,
    relu: bool = False,
    **epilogue: Tensor | None,
) -> Tensor:
    """result ← base + scales · (einsum(equation, left, right) + slopes · base + offsets).

    Every tensor's first axis is the clients'.

    Args:
        lanes: The axis that fills a vector. It has stride 1 in each tensor that it varies in.
        tiled: Further axes of the result to keep in registers. If `lanes` is summed over, the last of
            these has stride 1 in `result`, `base` and `mask`.
        relu: Whether to end with ReLU.
        epilogue: `base` broadcasts to the result, and may be the result itself. `scales` and `slopes` have a
            value for each client, and need `base`. `offsets` have the result's shape, and need `slopes`.
            The result is 0 wherever `mask` is 0 or less.
    """
    operands, kept = equation.split("->")
    named = list(zip((kept, *operands.split(",")), (result, left, right), strict=True))
    given = {name: tensor for name, tensor in epilogue.items() if tensor is not None}
    for name, tensor in given.items():
        names = kept[0] if name in ("scales", "slopes") else kept
        named.append((names, tensor.expand(result.shape[: len(names)])))
    sizes = {name: size for names, tensor in named for name, size in zip(names, tensor.shape, strict=True)}
    strides = [dict(zip(names, tensor.stride(), strict=True)) for names, tensor in named]
    for each in strides:
        # PyTorch leaves any stride on an axis of one, and 0 would fill every lane.
        if sizes[lanes] == 1 and lanes in each:
            each[lanes] = 1
        assert each.get(lanes, 0) <= 1
    axes = {name: Axis(size, tuple(each.get(name, 0) for each in strides)) for name, size in sizes.items()}
    clients = Axis(0, axes.pop(kept[0]).strides)
    problem = _Problem(result.dtype, clients, tuple(axes.items()), kept[1:], lanes, tiled, tuple(given), relu)
    launch(_kernel(problem), *(tensor for _, tensor in named))
    return result


@functools.lru_cache(maxsize=1024)
def _kernel(problem: _Problem) -> Kernel:
    builder = KernelBuilder(problem.dtype, len(problem.clients.strides))
    axes = dict(problem.axes)
    lanes, lanes_kept = axes.pop(problem.lanes), problem.lanes in problem.kept
    most_vectors = math.ceil(lanes.size / builder.lanes) if lanes_kept else 1
    *extents, vectors = _best_tile([axes[name] for name in problem.tiled], lanes, most_vectors)
    steps = dict(zip(problem.tiled, extents, strict=True))
    tile = [Axis(extent, axes[name].strides) for name, extent in steps.items()]
    reduced = [axis for name, axis in axes.items() if name not in problem.kept]
    grid = [axis.in_steps(steps.get(name, 1)) for name, axis in axes.items() if name in problem.kept]
    # The right operand is the larger. Its axes go outermost, so that each part of it is read while in cache.
    grid.sort(key=lambda axis: -axis.strides[RIGHT])
    weights = EPILOGUE + problem.epilogue.index("base") if "scales" in problem.epilogue else RIGHT
    prefetched = weights if problem.clients.strides[weights] * problem.dtype.itemsize > CACHE_BYTES else None
    emitter = TileEmitter(builder, tile, lanes, reduced, problem.epilogue, problem.relu, prefetched)
    item = builder.work_item(*(axis.size for axis in grid))
    pointers = emitter.advance(builder.tensors, item, [problem.clients, *grid])
    if lanes_kept:
        emitter.emit_with_lanes_kept(pointers, vectors)
    else:
        emitter.emit_with_lanes_reduced(pointers)
    return builder.compile()


def _best_tile(axes: Sequence[Axis], lanes: Axis, most_vectors: int) -> tuple[int, ...]:
    """The tile's extent along each axis, which it divides evenly, and then its number of vectors."""

    def cost_per_sum(extents: tuple[int, ...]) -> tuple[float, float]:
        sums = math.prod(extents)
        spans = list(zip(extents, [*axes, lanes], strict=True))
        loads = {
            side: math.prod(extent for extent, axis in spans if axis.strides[side]) for side in (LEFT, RIGHT)
        }
        if sums + min(loads.values()) + 1 > REGISTERS:
            return math.inf, math.inf
        loading = sum(loads[side] * (VECTOR_LOAD_COST if lanes.strides[side] else 1) for side in loads)
        return max(sums, SUMS_IN_FLIGHT) / sums, loading / sums

    divisors = [[count for count in range(1, REGISTERS) if axis.size % count == 0] for axis in axes]
    return min(itertools.product(*divisors, range(1, min(most_vectors, REGISTERS) + 1)), key=cost_per_sum)
