"""A kernel that copies each client's batch out of the pool."""

import functools

import torch
from torch import Tensor

from widefed.compiler.cpu.program import BYTE, INDEX, Kernel, Program, Value
from widefed.compiler.cpu.tape import launch


def rows_at(table: Tensor, positions: Tensor) -> Tensor:
    """table[positions], for positions with axes [client, batch]. Both are contiguous."""
    result = table.new_empty((*positions.shape, *table.shape[1:]))
    launch(_kernel(positions.shape[1], len(table), table.nbytes // len(table)), result, table, positions)
    return result


@functools.lru_cache(maxsize=1024)
def _kernel(batch_size: int, rows: int, row_bytes: int) -> Kernel:
    program = Program(torch.float32, 3)
    result, table, positions = program.tensors

    def write_row(indices: list[Value]) -> None:
        position = program.code.load(program.moved(positions, indices, [batch_size, 1], INDEX), typ=INDEX)
        position = program.checked_index(position, rows, f"A row number is out of bounds for {rows} rows.")
        target = program.moved(result, indices, [batch_size * row_bytes, row_bytes], BYTE)
        program.copy(target, program.moved(table, [position], [row_bytes], BYTE), row_bytes)

    return program.compile([batch_size], write_row)
