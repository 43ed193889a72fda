"""Lowering rules for reading, writing and adding to the elements that a tensor of indices names."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from widefed.compiler.ir.program import Program
from widefed.compiler.ir.values import Value, full, where
from widefed.compiler.lowering.reductions import fail_where
from widefed.compiler.lowering.table import lowers
from widefed.compiler.torch_internals import aten


def checked(program: Program, indices: Value, size: int) -> Value:
    """An index outside range(size) becomes 0, so that no other memory is touched, and the step fails."""
    indices = program.stored(indices.to(torch.int64))
    outside = (indices < 0) | (indices >= size)
    fail_where(program, outside)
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
    if by_frequency:
        return NotImplemented
    result = program.copied(full((rows, gradient.shape[-1]), 0, gradient.dtype))
    target = rows_of(result, checked(program, indices, rows))
    _write(program, target, program.stored(gradient, range(gradient.ndim)), adds=True)
    if padding >= 0:
        program.write((result.select(0, padding), full((), 0, gradient.dtype)))
    return result


@lowers(aten.index_select.default)
def _index_select(program: Program, table: Value, axis: int, indices: Value) -> Any:
    if not table.ndim or indices.ndim != 1:
        return NotImplemented
    return rows_of(program.stored(table), checked(program, indices, table.shape[axis]), axis % table.ndim)


def _has_masks(by_axis: Sequence[Value | None]) -> bool:
    return any(each and each.dtype in (torch.bool, torch.uint8) for each in by_axis)


@lowers(aten.index.Tensor)
def _index(program: Program, table: Value, by_axis: Sequence[Value | None]) -> Any:
    """The indices' common axes replace the indexed ones, or come first if those are not neighbours."""
    if _has_masks(by_axis):
        return NotImplemented
    table, given = program.stored(table), {axis: each for axis, each in enumerate(by_axis) if each}
    shifts: Any = 0
    for axis, indices in given.items():
        size, indices = table.shape[axis], indices.to(torch.int64)
        shifts += checked(program, where(indices < 0, indices + size, indices), size) * table.strides[axis]
    others = [each for axis, each in enumerate(table.axes()) if axis not in given]
    at = min(given) if max(given) - min(given) < len(given) else 0
    first = table.view([*others[:at], *((size, None, 0) for size in shifts.shape), *others[at:]])
    return first.shifted_by(shifts.permute(*range(shifts.ndim), *[None] * (len(others) - at)))


@lowers(aten.index_put.default, aten._index_put_impl.default)
def _index_put(
    program: Program, whole: Value, by_axis: Sequence[Any], values: Value, adds: bool = False, *_unsafe: bool
) -> Any:
    if _has_masks(by_axis):
        *others, mask = by_axis
        if any(others) or values.size > 1:
            return NotImplemented
        mask = mask.permute(*range(mask.ndim), *[None] * (whole.ndim - len(others) - mask.ndim))
        return where(mask, whole + values.permute() if adds else values.permute(), whole)
    result = program.copied(whole)
    target = _index(program, result, by_axis)
    _write(program, target, values.permute(*range(max(0, values.ndim - target.ndim), values.ndim)), adds)
    return result


def _write(program: Program, target: Value, values: Value, adds: bool) -> None:
    program.write((target, target + values if adds else values))


@lowers(aten.index_add.default)
def _index_add(
    program: Program, whole: Value, axis: int, indices: Value, part: Value, alpha: float = 1
) -> Any:
    if not whole.ndim or not part.ndim or indices.ndim != 1:
        return NotImplemented
    result = program.copied(whole)
    _write(program, _index_select(program, result, axis, indices), part * alpha, adds=True)
    return result


@lowers(aten.gather.default)
def gather(program: Program, table: Value, axis: int, indices: Value, **_sparse: bool) -> Any:
    if not table.ndim or table.ndim != indices.ndim:
        return NotImplemented
    table, axis = program.stored(table), axis % table.ndim
    first = table.view([(size, None if at == axis else at, 1) for at, size in enumerate(indices.shape)])
    return first.shifted_by(checked(program, indices, table.shape[axis]) * table.strides[axis])


def _scatter(program: Program, whole: Value, axis: int, indices: Value, source: Any, adds: bool) -> Any:
    source = source if isinstance(source, Value) else full(indices.shape, source, whole.dtype)
    if not whole.ndim or not whole.ndim == indices.ndim == source.ndim:
        return NotImplemented
    result, used = (
        program.copied(whole),
        source.view([(size, at, 1) for at, size in enumerate(indices.shape)]),
    )
    _write(program, gather(program, result, axis, indices), used, adds)
    return result


lowers(aten.scatter.src, aten.scatter.value)(partial(_scatter, adds=False))
lowers(aten.scatter_add.default)(partial(_scatter, adds=True))
