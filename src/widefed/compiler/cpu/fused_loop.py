"""Many steps in one call, a client at a time, for a step that consists of widefed's kernels alone.

A client's weights then stay in its core's cache from step to step, and no thread waits for another or for
Python. Each kernel touches only its own client's numbers, so this order gives the same bits.
"""

import ctypes
import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from widefed.compiler.cpu.codegen import INDEX, POINTER, SIGNATURE, Kernel, KernelBuilder


class FusedLoop:
    def __init__(self, launches: Sequence[tuple[Kernel, Sequence[Tensor]]]) -> None:
        self._launches = launches  # They own the code and the memory that the table points to.
        self._addresses = [kernel.addresses_of(tensors) for kernel, tensors in launches]
        rows = [
            (kernel.entry, kernel.items_per_client, ctypes.addressof(addresses))
            for (kernel, _), addresses in zip(launches, self._addresses, strict=True)
        ]
        self._table = torch.tensor(rows, device="cpu")

    def __call__(self, current: Tensor, schedule: Tensor) -> None:
        """Step through `schedule`. The kernels read each entry from `current`: [1, client, batch]."""
        sizes = torch.tensor([len(schedule), *current.shape[1:], len(self._table)], device="cpu")
        _driver()(current[0], schedule.contiguous(), self._table, sizes)
        for (kernel, _), addresses in zip(self._launches, self._addresses, strict=True):
            kernel.raise_if_reported(addresses)


@functools.cache
def _driver() -> Kernel:
    builder = KernelBuilder(torch.float32, 4)
    code = builder.code
    current, schedule, table, sizes = builder.tensors
    steps, clients, batch_size, kernels = (builder.load_scalar(sizes, column, INDEX) for column in range(4))
    (client,) = builder.work_item()
    for step in builder.loop(steps):
        batch = code.add(code.mul(step, clients), client)
        source = builder.address(schedule, [code.mul(batch, batch_size)], [1], INDEX)
        target = builder.address(current, [code.mul(client, batch_size)], [1], INDEX)
        builder.memcpy(target, source, code.mul(batch_size, INDEX(torch.int64.itemsize)))
        for position in builder.loop(kernels):
            row = builder.address(table, [position], [3], INDEX)
            entry, items, addresses = (builder.load_scalar(row, column, INDEX) for column in range(3))
            first = code.mul(client, items)
            function = code.inttoptr(entry, SIGNATURE.as_pointer())
            code.call(function, [first, code.add(first, items), code.inttoptr(addresses, POINTER)])
    return builder.compile()
