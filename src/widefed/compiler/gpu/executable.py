"""A program as launches of Triton kernels, each of which covers all the clients."""

import functools
import hashlib
import linecache
from collections.abc import Sequence
from typing import Any
from weakref import WeakValueDictionary

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice

from widefed.compiler.gpu.render import render
from widefed.compiler.gpu.tiling import tiling_of
from widefed.compiler.graphs import Unsupported
from widefed.compiler.ir.expressions import Buffer
from widefed.compiler.ir.fusion import optimised
from widefed.compiler.ir.program import Call, Program, Stage
from widefed.compiler.ir.values import Value, in_buffer

MOST_STAGES_IN_A_KERNEL = 16  # This bounds the time that one kernel takes to compile.
MOST_CLIENTS_IN_A_GRID = (1 << 16) - 1  # CUDA's limit for a grid's second axis.

# A buffer's shape for one client, and its strides with the client's first.
Layout = tuple[tuple[int, ...], tuple[int, ...]]


def can_render(step: Stage | Call) -> bool:
    """A GPU takes a stage's points in no particular order, so none may depend on another."""
    return (
        isinstance(step, Stage)
        and not (step.loop or step.scatters)
        and all(buffer.tensor is None for buffer in step.reads)
    )


class Executable:
    def __init__(self, program: Program, results: Sequence[Value], layouts: dict[Buffer, Layout]) -> None:
        """The results are stored in temporaries, or in the buffers that `layouts` describes."""
        self._arguments, self._results = program.arguments, results
        # A last step that reads the results keeps the passes from removing them.
        end = Buffer(0, torch.bool)
        reader = Call(list, list(results), [in_buffer(end, (), ())])
        steps = [each for each in optimised([*program.stages, reader], end) if each is not reader]
        stages = [each for each in steps if isinstance(each, Stage) and can_render(each)]
        if len(stages) < len(steps):
            raise Unsupported("widefed's GPU kernels do not cover an operation in this layout")
        existing = set(program.arguments)
        self._launches = []
        for group in _grouped(stages):
            self._launches.append(_Launch(group, existing, layouts))
            existing.update(self._launches[-1].created)

    def __call__(self, stacks: Sequence[Tensor]) -> list[Tensor]:
        """`stacks` has the program's arguments."""
        tensors, clients = dict(zip(self._arguments, stacks, strict=True)), len(stacks[0])
        for each in self._launches:
            read, changed = ([tensors[buffer] for buffer in kind] for kind in (each.read, each.changed))
            created = launch(id(each), read, changed, clients, stacks[0].device)
            tensors.update(zip(each.created, created, strict=True))
        return [_view_of(tensors, value) for value in self._results]


def _view_of(tensors: dict[Buffer, Tensor], value: Value) -> Tensor:
    assert value.expr.buffer
    whole = tensors[value.expr.buffer]
    return whole.as_strided((len(whole), *value.shape), (whole.stride(0), *value.strides), value.expr.offset)


def _grouped(stages: Sequence[Stage]) -> list[list[Stage]]:
    """Neighbouring stages that each fit in one block share a kernel, since a launch outlasts them."""
    groups: list[list[Stage]] = []
    follows_small = False
    for stage in stages:
        is_small = tiling_of(stage).blocks == 1
        if is_small and follows_small and len(groups[-1]) < MOST_STAGES_IN_A_KERNEL:
            groups[-1].append(stage)
        else:
            groups.append([stage])
        follows_small = is_small
    return groups


class _Launch:
    def __init__(self, stages: Sequence[Stage], existing: set[Buffer], layouts: dict[Buffer, Layout]) -> None:
        self._kernel = render(stages)
        buffers, written = self._kernel.buffers, {buffer for stage in stages for buffer in stage.writes}
        self.read = [each for each in buffers if each in existing and each not in written]
        self.changed = [each for each in buffers if each in existing and each in written]
        self.created = [each for each in buffers if each not in existing]
        self._layouts = [layouts.get(each, ((each.size,), (each.size, 1))) for each in self.created]
        _LAUNCHES[id(self)] = self

    def __call__(self, given: list[Tensor], clients: int, device: torch.device) -> list[Tensor]:
        kernel = self._kernel
        created = [
            torch.empty_strided((clients, *shape), strides, dtype=buffer.dtype, device=device)
            for buffer, (shape, strides) in zip(self.created, self._layouts, strict=True)
        ]
        tensors = dict(zip((*self.read, *self.changed, *self.created), (*given, *created), strict=True))
        for first in range(0, clients, MOST_CLIENTS_IN_A_GRID):
            stacks = [tensors[buffer][first : first + MOST_CLIENTS_IN_A_GRID] for buffer in kernel.buffers]
            _function(kernel.source)[kernel.blocks, len(stacks[0])](
                *(*stacks, *(stack.stride(0) for stack in stacks), *kernel.numbers),
                num_warps=kernel.warps,
                num_stages=1,
                sanitize_overflow=False,  # The hashes of random numbers overflow on purpose.
            )
        return created


_LAUNCHES: WeakValueDictionary[int, _Launch] = WeakValueDictionary()


@torch.library.custom_op("widefed::launch", mutates_args=["changed"])
def launch(
    number: int, read: list[Tensor], changed: list[Tensor], clients: int, device: torch.device
) -> list[Tensor]:
    """As a PyTorch operation, a launch shows a capture what it reads, changes and creates."""
    return _LAUNCHES[number]([*read, *changed], clients, device)


@functools.cache
def _function(source: str) -> Any:
    # Triton reads a function's source through `inspect`, which looks in this cache.
    name = f"<widefed kernel {hashlib.sha256(source.encode()).hexdigest()}>"
    linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
    names = {"__name__": __name__, "tl": tl, "libdevice": libdevice}
    exec(compile(source, name, "exec"), names)
    return triton.jit(names["stages"])
