"""Lowering rules for views, for new tensors, and for operations that only move elements."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from widefed.compiler import ops
from widefed.compiler.ir.expressions import Buffer, Expr, dense_strides
from widefed.compiler.ir.program import Program
from widefed.compiler.ir.values import Value, full, in_buffer, positions_along, result_type, where
from widefed.compiler.lowering.table import lowers, lowers_purely
from widefed.compiler.torch_internals import aten

# The operations whose rules allow for an argument without elements.
ACCEPT_EMPTY = (aten.cat.default, aten.native_batch_norm_backward.default)
Pads = Sequence[tuple[int, int]]


@lowers_purely(aten.clone.default, aten.detach.default, aten.alias.default, aten.lift_fresh_copy.default)
@lowers_purely(aten._to_copy.default)
def _identity(value: Value, **_options: Any) -> Value:
    return value


@lowers(aten.view.default, aten._unsafe_view.default)
def _view(program: Program, value: Value, shape: Sequence[int]) -> Value:
    rest = -value.size // math.prod(shape)
    return program.reshape(value, [rest if size == -1 else size for size in shape])


lowers_purely(aten.t.default)(lambda value: value.transpose() if value.ndim == 2 else value)
lowers_purely(aten.transpose.int)(lambda value, *axes: value.transpose(*axes) if value.ndim else value)
lowers_purely(aten.permute.default)(lambda value, order: value.permute(*order))
lowers_purely(aten.select.int)(lambda value, axis, at: value.select(axis, at % value.shape[axis]))
lowers_purely(aten.copy.default)(lambda like, value, *_: value.expand(like.shape))


@lowers_purely(aten.unsqueeze.default)
def _unsqueeze(value: Value, axis: int) -> Value:
    axes = value.axes()
    axes.insert(axis % (value.ndim + 1), (1, None, 0))
    return value.view(axes)


@lowers_purely(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims)
def _squeeze(value: Value, axes: int | Sequence[int] | None = None) -> Value:
    named = range(value.ndim) if axes is None else [axes] if isinstance(axes, int) else axes
    dropped = {axis % value.ndim for axis in named if value.ndim and value.shape[axis] == 1}
    return value.permute(*(axis for axis in range(value.ndim) if axis not in dropped))


@lowers(aten.expand.default)
def _expand(program: Program, value: Value, shape: Sequence[int], **_implicit: bool) -> Value:
    shape = [value.shape[axis] if size == -1 else size for axis, size in enumerate(shape, -len(shape))]
    return for_broadcast(program, value, math.prod(shape)).expand(shape)


def for_broadcast(program: Program, value: Any, size: int) -> Any:
    """Store what would otherwise be computed again for each of its copies."""
    return (
        program.stored(value) if isinstance(value, Value) and value.expr.args and value.size < size else value
    )


@lowers_purely(aten.slice.Tensor)
def _slice(
    value: Value, axis: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Value:
    taken = range(value.shape[axis])[start:end:step]
    return value.narrow(axis, taken.start, len(taken), step)


@lowers_purely(aten.split.Tensor, aten.unsafe_split.Tensor)
def _split(value: Value, size: int, axis: int = 0) -> list[Value]:
    return [_slice(value, axis, start, start + size) for start in range(0, value.shape[axis], size)]


@lowers_purely(aten.split_with_sizes.default)
def _split_with_sizes(value: Value, sizes: Sequence[int], axis: int = 0) -> list[Value]:
    return [value.narrow(axis, sum(sizes[:at]), size) for at, size in enumerate(sizes)]


@lowers_purely(aten.unbind.int)
def _unbind(value: Value, axis: int = 0) -> list[Value]:
    return [value.select(axis, at) for at in range(value.shape[axis])]


@lowers_purely(aten.flip.default)
def _flip(value: Value, axes: Sequence[int]) -> Value:
    for axis in axes if value.ndim else ():
        value = value.flip(axis)
    return value


@lowers(aten.cat.default)
def _cat(program: Program, values: Sequence[Value], axis: int = 0) -> Any:
    parts = [value for value in values if value.size]
    if len(parts) < 2:
        return parts[0] if parts else NotImplemented
    shape = list(parts[0].shape)
    sizes = [part.shape[axis] for part in parts]
    shape[axis] = sum(sizes)
    result = program.empty(shape, result_type(parts), max(parts, key=lambda part: part.size).order())
    for pair in zip(_split_with_sizes(result, sizes, axis), parts, strict=True):
        program.write(pair)
    return result


@lowers(aten.stack.default)
def _stack(program: Program, values: Sequence[Value], axis: int = 0) -> Any:
    return _cat(program, [_unsqueeze(value, axis) for value in values], axis)


@lowers(aten.select_scatter.default)
def _select_scatter(_program: Program, whole: Value, part: Value, axis: int, at: int) -> Value:
    chosen = positions_along(whole.shape, axis, torch.int32).eq(at % whole.shape[axis])
    return where(chosen, _unsqueeze(part, axis), whole)


@lowers(aten.select_backward.default)
def _select_backward(program: Program, gradient: Value, shape: Sequence[int], axis: int, at: int) -> Value:
    return _select_scatter(program, full(shape, 0, gradient.dtype), program.stored(gradient), axis, at)


@lowers(aten.slice_scatter.default)
def _slice_scatter(program: Program, whole: Value, part: Value, *bounds: Any) -> Value:
    if part.shape == whole.shape:
        return part
    result = program.copied(whole, part.order())
    program.write((_slice(result, *bounds), part))
    return result


@lowers(aten.slice_backward.default)
def _slice_backward(program: Program, gradient: Value, shape: Sequence[int], *bounds: Any) -> Value:
    return _slice_scatter(program, full(shape, 0, gradient.dtype), gradient, *bounds)


def padded(program: Program, value: Value, pads: Pads, order: Sequence[int], fill: float = 0) -> Value:
    """The stored value, with this many elements before and after it on each of its last axes.

    A negative number cuts elements off.
    """
    by_axis = list(enumerate(pads, value.ndim - len(pads)))
    for axis, (low, high) in by_axis:
        if min(low, high) < 0:
            value = value.narrow(axis, max(0, -low), value.shape[axis] + min(0, low) + min(0, high))
    widths = tuple((axis, max(0, low), max(0, high)) for axis, (low, high) in by_axis if max(low, high) > 0)
    if not widths:
        return program.stored(value, order)
    key = widths, tuple(order), fill
    if (known := program.cache.get((program.current(value), key))) is not None:
        return known  # type: ignore[no-any-return]
    shape = list(value.shape)
    for axis, low, high in widths:
        shape[axis] += low + high
    result = inside = program.empty(shape, value.dtype, order)
    for axis, low, high in widths:
        edges = inside.narrow(axis, 0, low), inside.narrow(axis, low + value.shape[axis], high)
        for together in [edges] if low == high else [edges[:1], edges[1:]]:
            program.write(*((edge, full(edge.shape, fill, value.dtype)) for edge in together))
        inside = inside.narrow(axis, low, value.shape[axis])
    program.write((inside, program.current(value)))
    program.remember(value, inside)
    program.cache[program.current(value), key] = result
    return result


@lowers(aten.constant_pad_nd.default)
def _pad(program: Program, value: Value, widths: Sequence[int], fill: float = 0) -> Any:
    pads = list(zip(widths[::2], widths[1::2], strict=True))[::-1]
    sizes = value.shape[value.ndim - len(pads) :]
    if any(size + min(0, low) + min(0, high) <= 0 for size, (low, high) in zip(sizes, pads, strict=True)):
        return NotImplemented
    return padded(program, value, pads, value.order(), fill)


@lowers(ops.restride)
def _restride(program: Program, value: Value, strides: Sequence[int]) -> Value:
    result = in_buffer(Buffer(value.size, value.dtype), value.shape, strides)
    program.write((result, value))
    return result


@lowers_purely(aten.as_strided.default)
def _as_strided(
    whole: Value, shape: Sequence[int], strides: Sequence[int], offset: int | None = None
) -> Value:
    """`whole` comes from `restride`."""
    assert whole.expr.buffer
    result = in_buffer(whole.expr.buffer, shape, strides)
    result.expr.offset = offset or 0
    return result


@lowers(aten.as_strided_scatter.default)
def _as_strided_scatter(program: Program, whole: Value, part: Value, *geometry: Any) -> Value:
    program.write((_as_strided(whole, *geometry), part))
    return whole


@lowers_purely(aten.full.default)
def _full(shape: Sequence[int], value: float, dtype: torch.dtype | None = None, **_options: Any) -> Value:
    return full(shape, value, dtype or torch.tensor(value).dtype)


@lowers_purely(aten.empty_like.default)
def _empty_like(like: Value, dtype: torch.dtype | None = None, **_options: Any) -> Value:
    """It keeps the layout, for the random numbers that usually fill it."""
    return Value(
        like.shape, Expr("const", dtype or like.dtype, strides=dense_strides(like.shape, like.order()))
    )


@lowers_purely(aten.full_like.default, aten.fill.Scalar)
def _full_like(like: Value, value: float, dtype: torch.dtype | None = None, **_options: Any) -> Value:
    return full(like.shape, value, dtype or like.dtype)


@lowers_purely(aten.new_full.default)
def _new_full(like: Value, shape: Sequence[int], value: float, **options: Any) -> Value:
    return full(shape, value, options.get("dtype") or like.dtype)


lowers_purely(aten.scalar_tensor.default)(lambda value, **options: _full((), value, **options))
lowers_purely(aten.zeros.default, aten.empty.memory_format)(
    lambda shape, **options: _full(shape, 0.0, **options)
)
lowers_purely(aten.ones.default)(lambda shape, **options: _full(shape, 1.0, **options))
lowers_purely(aten.zeros_like.default, aten.zero.default)(
    lambda like, **options: _full_like(like, 0, **options)
)
lowers_purely(aten.ones_like.default)(lambda like, **options: _full_like(like, 1, **options))
lowers_purely(aten.new_ones.default)(lambda like, shape, **options: _new_full(like, shape, 1, **options))
lowers_purely(aten.new_zeros.default, aten.new_empty.default, aten.new_empty_strided.default)(
    lambda like, shape, *_strides, **options: _new_full(like, shape, 0, **options)
)


@lowers_purely(aten.arange.default, aten.arange.start, aten.arange.start_step)
def _arange(*bounds: Any, **_options: Any) -> Any:
    if not all(isinstance(bound, int) for bound in bounds):
        return NotImplemented
    numbers = range(*bounds)
    return positions_along([len(numbers)], 0) * numbers.step + numbers.start


def _triangle(value: Value, diagonal: int, upper: bool) -> Value:
    above = positions_along(value.shape, -1) - positions_along(value.shape, -2)
    return where(above >= diagonal if upper else above <= diagonal, value, full((), 0, value.dtype))


lowers_purely(aten.triu.default)(lambda value, diagonal=0: _triangle(value, diagonal, upper=True))
lowers_purely(aten.tril.default)(lambda value, diagonal=0: _triangle(value, diagonal, upper=False))
