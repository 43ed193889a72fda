"""A kernel that gathers each client's batch from the rows of the data."""

import functools

import torch
from torch import Tensor

from widefed.compiler.cpu.codegen import BYTE, INDEX, Kernel, KernelBuilder
from widefed.compiler.cpu.recording import launch


def gather_rows(table: Tensor, positions: Tensor) -> Tensor:
    """table[positions], for positions with axes [client, batch]. Both are contiguous."""
    result = table.new_empty((*positions.shape, *table.shape[1:]))
    launch(_kernel(positions.shape[1], len(table), table.nbytes // len(table)), result, table, positions)
    return result


@functools.lru_cache(maxsize=1024)
def _kernel(batch_size: int, rows: int, row_bytes: int) -> Kernel:
    builder = KernelBuilder(torch.float32, 3)
    result, table, positions = builder.tensors
    item = builder.work_item(batch_size)
    position = builder.load_scalar(builder.address(positions, item, [batch_size, 1], INDEX), element=INDEX)
    position = builder.checked_index(position, rows, f"A row number is out of bounds for {rows} rows.")
    target = builder.address(result, item, [batch_size * row_bytes, row_bytes], BYTE)
    builder.memcpy(target, builder.address(table, [position], [row_bytes], BYTE), INDEX(row_bytes))
    return builder.compile()
