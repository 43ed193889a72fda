"""Many steps of a tape that holds only widefed's kernels, in one call and a client at a time.

A client's weights then stay in its core's cache from step to step, and no thread waits for another or for
Python. Each kernel touches only its own client's numbers, so this order gives the same bits.
"""

import ctypes
import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from widefed.compiler.cpu.program import INDEX, POINTER, SIGNATURE, Kernel, Program, Value


class FusedLoop:
    def __init__(self, launches: Sequence[tuple[Kernel, Sequence[Tensor]]]) -> None:
        self._launches = launches  # They own the code and the memory that the table points to.
        self._addresses = [kernel.addresses_of(tensors) for kernel, tensors in launches]
        self._table = torch.tensor(
            [
                (kernel.entry, kernel.items_per_client, ctypes.addressof(addresses))
                for (kernel, _), addresses in zip(launches, self._addresses, strict=True)
            ],
            device="cpu",
        )

    def __call__(self, current: Tensor, schedule: Tensor) -> None:
        """`schedule` has axes [step, client, batch]. The kernels read each step's rows from `current`."""
        steps, clients, batch_size = schedule.shape
        counts = torch.tensor([steps, clients, batch_size, len(self._table)], device="cpu")
        _driver()(current, schedule.contiguous(), self._table, counts)
        for (kernel, _), addresses in zip(self._launches, self._addresses, strict=True):
            kernel.raise_if_reported(addresses)


@functools.cache
def _driver() -> Kernel:
    program = Program(torch.float32, 4)
    code, (current, schedule, table, counts) = program.code, program.tensors

    def number(pointer: Value, position: int) -> Value:
        return code.load(program.at(pointer, position, INDEX), typ=INDEX)

    steps, clients, batch_size, kernels = (number(counts, position) for position in range(4))

    def write_client(indices: list[Value]) -> None:
        (client,) = indices

        def rows_of(tensor: Value, batch: Value) -> Value:
            return program.moved(tensor, [code.mul(batch, batch_size)], [1], INDEX)

        def call(position: Value, _nothing: list[Value]) -> list[Value]:
            row = program.moved(table, [position], [3], INDEX)
            entry, items, addresses = (number(row, column) for column in range(3))
            first = code.mul(client, items)
            function = code.inttoptr(entry, SIGNATURE.as_pointer())
            code.call(function, [first, code.add(first, items), code.inttoptr(addresses, POINTER)])
            return []

        def take_step(step: Value, _nothing: list[Value]) -> list[Value]:
            source = rows_of(schedule, code.add(code.mul(step, clients), client))
            program.copy(rows_of(current, client), source, code.mul(batch_size, INDEX(torch.int64.itemsize)))
            return program.loop(INDEX(0), kernels, call, [])

        program.loop(INDEX(0), steps, take_step, [])

    return program.compile([], write_client)
