"""Lowering rules for sums, means, norms, extremes and softmax."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from widefed.compiler.ir.expressions import dense_strides
from widefed.compiler.ir.program import Program
from widefed.compiler.ir.values import Value, positions, positions_along, where
from widefed.compiler.lowering.elementwise import power
from widefed.compiler.lowering.table import lowers
from widefed.compiler.torch_internals import aten

Axes = Sequence[int] | int | None

# Each result of a cumulative sum is a sum of its own, so a longer one is left to PyTorch.
LONGEST_CUMULATIVE = 256


def _axes_of(value: Value, axes: Axes) -> list[int]:
    named = [axes] if isinstance(axes, int) else axes or range(value.ndim)
    return [axis % value.ndim for axis in named if value.ndim]


def _reduce(program: Program, op: str, value: Value, axes: Axes, keepdim: bool) -> Value:
    reduced = _axes_of(value, axes)
    (result,) = program.reduce(op, [value], reduced)
    return result if keepdim else result.permute(*(axis for axis in range(value.ndim) if axis not in reduced))


def _count(value: Value, axes: Axes) -> int:
    return math.prod(value.shape[axis] for axis in _axes_of(value, axes))


@lowers(aten.sum.default, aten.sum.dim_IntList)
def _sum(
    program: Program, value: Value, axes: Axes = None, keepdim: bool = False, dtype: Any = None
) -> Value:
    terms = value.to(dtype)
    wide = terms if terms.dtype.is_floating_point else terms.to(torch.int64)
    return _reduce(program, "sum", wide, axes, keepdim)


@lowers(aten.mean.default, aten.mean.dim)
def _mean(program: Program, value: Value, axes: Axes = None, keepdim: bool = False, dtype: Any = None) -> Any:
    return _sum(program, value, axes, keepdim, dtype) / _count(value, axes)


def _extreme(sign: int, program: Program, value: Value, axes: Axes = None, keepdim: bool = False) -> Any:
    """The maximum, or with the sign −1 the minimum. Kernels compare real numbers only."""
    if value.dtype == torch.int64:
        return NotImplemented
    real = value if value.dtype.is_floating_point else value.to(torch.float64)
    return _reduce(program, "max", real * sign, axes, keepdim) * sign


def _extreme_and_position(
    sign: int, program: Program, value: Value, axis: int | None = None, keepdim: bool = False
) -> Any:
    """As in PyTorch, the first of equals wins, and so does the first NaN."""
    if value.dtype == torch.int64:
        return NotImplemented
    value = program.stored(value)
    best = program.stored(_extreme(sign, program, value, axis, keepdim=True))
    steps = dense_strides([size if at in _axes_of(value, axis) else 1 for at, size in enumerate(value.shape)])
    places = positions(value.shape, steps).to(torch.float32 if value.size < 1 << 24 else torch.float64)
    first = _extreme(-1, program, where(value.eq(best) | value.ne(value), places, math.inf), axis, keepdim)
    return best.reshape(first.shape), first


def _position(sign: int, *args: Any) -> Any:
    both = _extreme_and_position(sign, *args)
    return both if both is NotImplemented else both[1]


for _sign, _name in ((1, "max"), (-1, "min")):
    lowers(getattr(aten, f"a{_name}").default, getattr(aten, _name).default)(partial(_extreme, _sign))
    lowers(getattr(aten, _name).dim)(partial(_extreme_and_position, _sign))
    lowers(getattr(aten, f"arg{_name}").default)(partial(_position, _sign))


@lowers(aten.cumsum.default)
def _cumulative_sum(program: Program, value: Value, axis: int, dtype: Any = None) -> Any:
    if not value.ndim or value.shape[axis] > LONGEST_CUMULATIVE:
        return NotImplemented
    axis, axes = axis % value.ndim, value.axes()
    axes.insert(axis, (value.shape[axis], None, 0))
    terms = program.stored(value).view(axes)
    is_earlier = positions_along(terms.shape, axis + 1, torch.int32) <= positions_along(
        terms.shape, axis, torch.int32
    )
    return _sum(program, where(is_earlier, terms, 0), axis + 1, dtype=dtype)


@lowers(aten.any.default, aten.any.dim)
def any_of(program: Program, value: Value, axes: Axes = None, keepdim: bool = False) -> Any:
    return _reduce(program, "sum", value.to(torch.bool).to(torch.int32), axes, keepdim).ne(0)


def fail_where(program: Program, is_invalid: Value) -> None:
    """The step fails if any element is true. That is settled here, before an argument changes."""
    program.errors.append(program.stored(any_of(program, is_invalid)))


@lowers(aten.all.default, aten.all.dim)
def _all(program: Program, value: Value, axes: Axes = None, keepdim: bool = False) -> Any:
    return ~any_of(program, ~value.to(torch.bool), axes, keepdim)


@lowers(aten.var_mean.correction)
def _variance_and_mean(
    program: Program, value: Value, axes: Axes = None, correction: float | None = None, keepdim: bool = False
) -> tuple[Value, Value]:
    value = program.stored(value)
    mean = program.stored(_mean(program, value, axes, keepdim=True))
    centred, freedom = value - mean, _count(value, axes) - (1 if correction is None else correction)
    variance = _sum(program, centred * centred, axes, keepdim) / max(0, freedom)
    return variance, mean.reshape(variance.shape)


lowers(aten.var.correction)(lambda *args, **options: _variance_and_mean(*args, **options)[0])
lowers(aten.std.correction)(lambda *args, **options: _variance_and_mean(*args, **options)[0].sqrt())


@lowers(aten.linalg_vector_norm.default)
def _norm(
    program: Program,
    value: Value,
    order: float = 2,
    axes: Axes = None,
    keepdim: bool = False,
    dtype: Any = None,
) -> Any:
    value = value.to(dtype)
    if math.isinf(order):
        return _extreme(1 if order > 0 else -1, program, value.abs(), axes, keepdim)
    if not order:
        return NotImplemented
    return power(_sum(program, power(value.abs(), order), axes, keepdim), 1 / order)


@lowers(aten._weight_norm_interface.default)
def _weight_norm(program: Program, direction: Value, length: Value, axis: int = 0) -> Any:
    """g v / ‖v‖, with a norm for each position on the axis."""
    norms = program.stored(_sum_beside(program, direction * direction, axis).sqrt())
    return direction * program.stored(length / norms), norms


@lowers(aten._weight_norm_interface_backward.default)
def _weight_norm_backward(
    program: Program, gradient: Value, direction: Value, length: Value, norms: Value, axis: int
) -> Any:
    of_length = program.stored(_sum_beside(program, gradient * direction, axis) / norms)
    across = gradient - direction * program.stored(of_length / norms)
    return across * program.stored(length / norms), of_length


def _sum_beside(program: Program, value: Value, axis: int) -> Value:
    return program.sum(value, [other for other in range(value.ndim) if other != axis])


@lowers(aten.logsumexp.default)
def _log_sum_exp(program: Program, value: Value, axes: Axes, keepdim: bool = False) -> Any:
    value = program.stored(value * 1.0)
    largest = _reduce(program, "max", value, axes, keepdim=True)
    shift = program.stored(where(largest.abs().eq(math.inf), 0, largest))
    total = _sum(program, (value - shift).exp(), axes, keepdim)
    return total.log() + shift.reshape(total.shape)


def shifted_to_zero(program: Program, logits: Value, axis: int) -> Any:
    """x − max x, whose exponentials cannot overflow."""
    logits = program.stored(logits)
    return logits - _reduce(program, "max", logits, axis, keepdim=True)


@lowers(aten._softmax.default)
def _softmax(program: Program, logits: Value, axis: int, _half_to_float: bool) -> Any:
    powers = program.stored(shifted_to_zero(program, logits, axis).exp())
    return powers * program.stored(1 / _sum(program, powers, axis, keepdim=True))


@lowers(aten._safe_softmax.default)
def _safe_softmax(program: Program, logits: Value, axis: int, dtype: Any = None) -> Any:
    """A row whose logits are all −∞ gives zeros."""
    logits = program.stored(logits.to(dtype))
    largest = _reduce(program, "max", logits, axis, keepdim=True)
    powers = program.stored((logits - program.stored(where(largest.eq(-math.inf), 0, largest))).exp())
    total = _sum(program, powers, axis, keepdim=True)
    return powers * program.stored(where(total.eq(0), 0, 1 / total))


@lowers(aten._log_softmax.default)
def log_softmax(program: Program, logits: Value, axis: int, _half_to_float: bool = False) -> Any:
    shifted = shifted_to_zero(program, logits, axis)
    return shifted - program.stored(_sum(program, program.stored(shifted.exp()), axis, keepdim=True).log())


@lowers(aten._softmax_backward_data.default)
def _softmax_backward(program: Program, gradient: Value, outputs: Value, axis: int, _dtype: Any) -> Any:
    gradient = program.stored(gradient)
    return outputs * (gradient - _sum(program, gradient * outputs, axis, keepdim=True))


@lowers(aten._log_softmax_backward_data.default)
def _log_softmax_backward(program: Program, gradient: Value, outputs: Value, axis: int, _dtype: Any) -> Any:
    gradient = program.stored(gradient)
    return gradient - outputs.exp() * _sum(program, gradient, axis, keepdim=True)
