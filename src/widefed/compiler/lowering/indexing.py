"""Lowering rules for reading and adding to the elements that a tensor of indices names."""

from collections.abc import Sequence
from typing import Any

import torch

from widefed.compiler.ir.program import Program
from widefed.compiler.ir.values import Value, full, where
from widefed.compiler.lowering.reductions import any_of
from widefed.compiler.lowering.table import lowers
from widefed.compiler.torch_internals import aten


def checked(program: Program, indices: Value, size: int) -> Value:
    """An index outside range(size) becomes 0, so that no other memory is touched, and the step fails."""
    indices = program.stored(indices.to(torch.int64))
    outside = (indices < 0) | (indices >= size)
    program.errors.append(any_of(program, outside))
    return program.stored(where(outside, 0, indices))


def rows_of(table: Value, indices: Value, axis: int = 0) -> Value:
    """The stored table's entries along an axis, which the axes of `indices` replace."""
    axes, trailing = table.axes(), table.ndim - axis - 1
    axes[axis : axis + 1] = [(size, None, 0) for size in indices.shape]
    shifts = indices.permute(*range(indices.ndim), *[None] * trailing) * table.strides[axis]
    return table.view(axes).shifted_by(shifts)


@lowers(aten.embedding.default)
def _embedding(program: Program, table: Value, indices: Value, *_for_backward: Any) -> Value:
    return program.copied(rows_of(program.stored(table), checked(program, indices, table.shape[0])))


@lowers(aten.embedding_dense_backward.default)
def _embedding_backward(
    program: Program, gradient: Value, indices: Value, rows: int, padding: int, by_frequency: bool
) -> Any:
    if by_frequency or gradient.shape[-1] == 1:
        return NotImplemented
    result = program.copied(full((rows, gradient.shape[-1]), 0, gradient.dtype))
    target = rows_of(result, checked(program, indices, rows))
    program.write((target, target + program.stored(gradient, range(gradient.ndim))))
    if padding >= 0:
        program.write((result.select(0, padding), full((), 0, gradient.dtype)))
    return result


@lowers(aten.index_select.default)
def _index_select(program: Program, table: Value, axis: int, indices: Value) -> Any:
    if not table.ndim or indices.ndim != 1:
        return NotImplemented
    return rows_of(program.stored(table), checked(program, indices, table.shape[axis]), axis % table.ndim)


@lowers(aten.index.Tensor)
def _index(program: Program, table: Value, by_axis: Sequence[Value | None]) -> Any:
    *others, indices = by_axis
    if indices is None or any(each is not None for each in others):
        return NotImplemented
    size = table.shape[len(others)]
    wrapped = checked(program, where(indices < 0, indices + size, indices), size)
    return rows_of(program.stored(table), wrapped, len(others))


@lowers(aten.gather.default)
def gather(program: Program, table: Value, axis: int, indices: Value, **_sparse: bool) -> Any:
    if not table.ndim or table.ndim != indices.ndim:
        return NotImplemented
    table, axis = program.stored(table), axis % table.ndim
    first = table.view([(size, None if at == axis else at, 1) for at, size in enumerate(indices.shape)])
    return first.shifted_by(checked(program, indices, table.shape[axis]) * table.strides[axis])
