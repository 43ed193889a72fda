"""Stages as the source of a Triton kernel, whose grid has an axis for the blocks and one for the clients.

Sizes are constants, so that dividing a flat index by them is cheap. The strides of a program's arguments,
which can depend on the number of clients, are the kernel's arguments, so one compilation serves any number.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from widefed.compiler.gpu.arithmetic import TYPES, expression, filled
from widefed.compiler.gpu.tiling import Tiling, leaves_of, tiling_of
from widefed.compiler.ir.expressions import REDUCTIONS, Buffer, Expr, nodes_of
from widefed.compiler.ir.program import Stage

# Positions are computed in 32 bits in a stage whose positions all stay below this.
LARGEST_SHORT_POSITION = 1 << 30
POINTS_PER_WARP, MOST_WARPS = 256, 4
# The flat indices of the results and of the terms.
INDICES = "x", "r"


@dataclass(frozen=True)
class Kernel:
    """Its function takes the buffers' addresses, their strides from client to client, and the `numbers`."""

    source: str
    buffers: list[Buffer]
    numbers: list[int]
    blocks: int
    warps: int


def render(stages: Sequence[Stage]) -> Kernel:
    """If there are several stages, each must fit in one block, which then takes them in turn."""
    tilings = [tiling_of(stage) for stage in stages]
    buffers = list(dict.fromkeys(leaf.buffer for stage in stages for leaf in leaves_of(stage) if leaf.buffer))
    pointers = {buffer: f"p{at}" for at, buffer in enumerate(buffers)}
    numbers: list[int] = []
    lines = ["client = tl.program_id(1).to(tl.int64)"]
    lines += [f"{pointer} += client * {pointer}_stride" for pointer in pointers.values()]
    for at, (stage, tiling) in enumerate(zip(stages, tilings, strict=True)):
        if at:
            lines.append("tl.debug_barrier()")  # After it, the block's threads see each other's stores.
        lines += _Renderer(stage, tiling, f"s{at}_", pointers, numbers).lines()
    parameters = [*pointers.values(), *(f"{pointer}_stride" for pointer in pointers.values())]
    parameters += [f"n{at}" for at in range(len(numbers))]
    source = "\n    ".join([f"def stages({', '.join(parameters)}):", *lines]) + "\n"
    points = max(tiling.results.block * tiling.terms.block for tiling in tilings)
    warps = min(MOST_WARPS, max(1, points // POINTS_PER_WARP))
    return Kernel(source, buffers, numbers, max(tiling.blocks for tiling in tilings), warps)


class _Renderer:
    """Tensors have the axes [result, term] in a stage that reduces, and otherwise only the first."""

    def __init__(
        self, stage: Stage, tiling: Tiling, prefix: str, pointers: dict[Buffer, str], numbers: list[int]
    ) -> None:
        self._stage, self._tiling, self._prefix = stage, tiling, prefix
        self._pointers, self._numbers = pointers, numbers
        self._ranges = {prefix + index: each for index, each in zip(INDICES, tiling, strict=True)}
        self._lines: list[str] = []
        self._indent = ""
        self._varies: dict[Expr, set[str]] = {}  # The flat indices that each node depends on.
        largest = max(math.prod(stage.shape), *(_reach(leaf, stage.shape) for leaf in leaves_of(stage)))
        self._position_type = TYPES[torch.int32 if largest < LARGEST_SHORT_POSITION else torch.int64]

    def lines(self) -> list[str]:
        stage, (x, _), block = self._stage, self._ranges, self._tiling.results.block
        reductions = [node for node in stage.nodes if node.op in REDUCTIONS]
        start = f"tl.program_id(0).to({self._position_type}) * {block}"
        self._start_range(x, f"{start} + tl.arange(0, {block}){'[:, None]' if reductions else ''}")
        names = self._totals(reductions) if reductions else {}
        self._evaluate(nodes_of(stage.sources, stop_at=REDUCTIONS), names)
        for target, source in zip(stage.targets, stage.sources, strict=True):
            position = self._position(target, names)
            if x not in self._varies[target]:  # The addresses must have the shape of the values.
                position += f" + 0 * {x}"
            assert target.buffer
            address = f"{self._pointers[target.buffer]} + ({position})"
            self._add(f"tl.store({address}, {names[source]}, {self._mask({x})})")
        return self._lines

    def _add(self, line: str) -> None:
        self._lines.append(self._indent + line)

    def _assign(self, text: str) -> str:
        name = f"{self._prefix}v{len(self._lines)}"
        self._add(f"{name} = {text}")
        return name

    def _start_range(self, index: str, points: str) -> None:
        """Define a flat index, and from it a coordinate on each of its axes."""
        self._add(f"{index} = {points}")
        axes, inner = self._ranges[index].axes, 1
        for at, axis in enumerate(axes):
            quotient = f"{index} // {inner}" if at else index
            self._add(f"{index}{at} = {quotient}" + (f" % {axis.size}" if at + 1 < len(axes) else ""))
            inner *= axis.size

    def _mask(self, indices: set[str]) -> str:
        sizes = {index: each.size for index, each in self._ranges.items() if each.size % each.block}
        return (
            " & ".join(f"({index} < {size})" for index, size in sizes.items() if index in indices) or "None"
        )

    def _totals(self, reductions: Sequence[Expr]) -> dict[Expr, str]:
        """Each thread combines its own terms, and the threads' totals are combined once, in a fixed order."""
        (x, r), (results, terms) = self._ranges, self._tiling
        identities = {node: 0 if node.op == "sum" else -math.inf for node in reductions}
        totals = {
            node: self._assign(filled((results.block, terms.block), identity, node.dtype))
            for node, identity in identities.items()
        }
        self._add(f"for {r}_start in range(0, {terms.size}, {terms.block}):")
        self._indent = "    "
        self._start_range(r, f"{r}_start + tl.arange(0, {terms.block})[None, :].to({self._position_type})")
        names: dict[Expr, str] = {}
        self._evaluate(nodes_of(node.args[0] for node in reductions), names)
        for node, total in totals.items():
            term, mask = names[node.args[0]], self._mask({r})
            if mask != "None":
                term = f"tl.where({mask}, {term}, {filled((), identities[node], node.dtype)})"
            largest = f"tl.maximum({total}, {term}, tl.PropagateNan.ALL)"
            self._add(f"{total} = {total} + {term}" if node.op == "sum" else f"{total} = {largest}")
            self._varies[node] = {x}
        self._indent = ""
        return {node: self._assign(_across_threads(node, total)) for node, total in totals.items()}

    def _evaluate(self, nodes: Sequence[Expr], names: dict[Expr, str]) -> None:
        for node in nodes:
            if node.op in REDUCTIONS:
                continue
            self._varies[node] = {index for argument in node.args for index in self._varies[argument]}
            if node.buffer:
                address = f"{self._pointers[node.buffer]} + ({self._position(node, names)})"
                text = f"tl.load({address}, {self._mask(self._varies[node])})"
            elif node.op == "index":
                position = self._position(node, names)
                is_constant = not self._varies[node]
                text = (
                    filled((), node.offset, node.dtype)
                    if is_constant
                    else f"({position}).to({TYPES[node.dtype]})"
                )
            else:
                text = expression(node, [names[argument] for argument in node.args])
            names[node] = self._assign(text)

    def _position(self, leaf: Expr, names: dict[Expr, str]) -> str:
        """offset + strides · coordinates + shift."""
        parts = [str(leaf.offset)] * bool(leaf.offset) + [names[shift] for shift in leaf.args]
        for index, each in self._ranges.items():
            for at, axis in enumerate(each.axes):
                if stride := axis.strides[leaf]:
                    self._varies.setdefault(leaf, set()).add(index)
                    parts.append(f"{index}{at}" + ("" if stride == 1 else f" * {self._stride(leaf, stride)}"))
        self._varies.setdefault(leaf, set())
        return " + ".join(parts) or "0"

    def _stride(self, leaf: Expr, stride: int) -> str:
        if not leaf.buffer or leaf.buffer.is_temporary:
            return str(stride)
        self._numbers.append(stride)
        return f"n{len(self._numbers) - 1}"


def _reach(leaf: Expr, shape: Sequence[int]) -> int:
    return abs(leaf.offset) + sum(
        size * abs(step) for size, step in zip(shape, leaf.strides or (), strict=True)
    )


def _across_threads(reduction: Expr, totals: str) -> str:
    if reduction.op == "sum":
        return f"tl.sum({totals}, 1)[:, None].to({TYPES[reduction.dtype]})"
    # `tl.max` passes over a NaN, which must stay, as in PyTorch.
    return f"(tl.max({totals}, 1) + tl.sum(tl.where({totals} != {totals}, {totals}, 0), 1))[:, None]"
