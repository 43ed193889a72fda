"""A function of stacks whose kernels are generated for each layout in which its arguments come."""

from collections.abc import Callable, Collection, Hashable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from widefed.compiler.failures import as_step_failure
from widefed.compiler.gpu.executable import Executable, Layout
from widefed.compiler.ir.expressions import Buffer
from widefed.compiler.ir.program import Program
from widefed.compiler.ir.values import Value, in_buffer
from widefed.compiler.kernel_check import layout_of, require_same_results
from widefed.compiler.lowering.draws import CONSTANT_KEY
from widefed.compiler.torch_internals import aten

LANES = 32  # The threads of a warp.
LARGEST_KEY = (1 << 62) - 1


class _Compiled(NamedTuple):
    executable: Executable  # If there are indices, its last result says whether all were in range.
    draws: bool
    has_indices: bool


class Fused:
    def __init__(
        self,
        name: str,
        lower: Callable[[Program, list[Value]], Sequence[Value]],
        in_pytorch: Callable[[list[Tensor]], Sequence[Tensor]] | None,
        merged_images: Collection[int] = (),
    ) -> None:
        """`lower` adds one client's stages to a program, and returns the results.

        Given `in_pytorch`, which does the same to stacks, the two are compared in each new layout.
        The results at the positions `merged_images` get the layout [batch, height, width, client, channel].
        """
        self.__name__, self._lower, self._in_pytorch = name, lower, in_pytorch
        self._merged_images = merged_images
        self._compiled: dict[Hashable, _Compiled] = {}

    def __call__(self, *stacks: Tensor) -> list[Tensor]:
        """Only a new layout makes the host wait for the device, and a capture comes after real steps."""
        clients = len(stacks[0])
        case = clients if self._merged_images else min(clients, 2), *map(layout_of, stacks)
        with as_step_failure():
            if case not in self._compiled:
                self._compiled[case] = self._compile(stacks)
            compiled = self._compiled[case]
            keys = [_random_keys(stacks[0])] if compiled.draws else []
            results = compiled.executable([*stacks, *keys])
            if compiled.has_indices:
                aten._assert_async.msg(results.pop().all(), "An index or a label is out of bounds.")
        return results

    def _compile(self, stacks: Sequence[Tensor]) -> _Compiled:
        program, clients = Program(LANES), len(stacks[0])
        arguments = [program.argument(stack) for stack in stacks]
        program.key = program.argument(torch.empty(1, dtype=torch.int64, device="meta"))
        layouts: dict[Buffer, Layout] = {}
        results = [
            _as_merged_image(program, value, clients, layouts)
            if at in self._merged_images
            else _in_temporary(program, value)
            for at, value in enumerate(self._lower(program, arguments))
        ]
        if program.errors:
            results.append(program.copied(~program.total(program.errors)))
        program.write_updates()
        if not program.draws:
            program.arguments.pop()
        compiled = _Compiled(Executable(program, results, layouts), bool(program.draws), bool(program.errors))
        if self._in_pytorch:
            require_same_results(self.__name__, partial(_without_chance, compiled), self._in_pytorch, stacks)
        return compiled


def _random_keys(like: Tensor) -> Tensor:
    """A key for each client from PyTorch's generator, which a replayed CUDA graph advances too."""
    return torch.randint(-LARGEST_KEY, LARGEST_KEY, (len(like),), device=like.device)


def _without_chance(compiled: _Compiled, stacks: list[Tensor]) -> list[Tensor] | None:
    """The results under `constant_draws`, or None if an index was out of range."""
    keys = stacks[0].new_full((len(stacks[0]),), CONSTANT_KEY, dtype=torch.int64)
    results = compiled.executable([*stacks, *[keys] * compiled.draws])
    return results if not compiled.has_indices or results.pop().all() else None


def _in_temporary(program: Program, value: Value) -> Value:
    """A result never shares an argument's memory, and PyTorch has no negative strides."""
    value = program.stored(value)
    is_usable = value.expr.buffer and value.expr.buffer.is_temporary and min(value.strides, default=0) >= 0
    return value if is_usable else program.copied(value, value.order())


def _as_merged_image(program: Program, value: Value, clients: int, layouts: dict[Buffer, Layout]) -> Value:
    _, channels, height, width = value.shape
    pixel = clients * channels
    buffer, strides = (
        Buffer(value.size, value.dtype, False),
        (height * width * pixel, 1, width * pixel, pixel),
    )
    layouts[buffer] = value.shape, (channels, *strides)
    result = in_buffer(buffer, value.shape, strides)
    program.write((result, value))
    return result
