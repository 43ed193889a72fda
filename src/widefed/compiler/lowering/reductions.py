"""Lowering rules for sums, means, maxima and softmax."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from widefed.compiler.ir.program import Program
from widefed.compiler.ir.values import Value, where
from widefed.compiler.lowering.table import lowers
from widefed.compiler.torch_internals import aten

Axes = Sequence[int] | int | None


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
    wide = value.to(dtype or (value.dtype if value.dtype.is_floating_point else torch.int64))
    return _reduce(program, "sum", wide, axes, keepdim)


@lowers(aten.mean.default, aten.mean.dim)
def _mean(program: Program, value: Value, axes: Axes = None, keepdim: bool = False, dtype: Any = None) -> Any:
    return _sum(program, value, axes, keepdim, dtype) / _count(value, axes)


@lowers(aten.amax.default, aten.max.default)
def _amax(program: Program, value: Value, axes: Axes = None, keepdim: bool = False) -> Any:
    return _reduce(program, "max", value, axes, keepdim) if value.dtype.is_floating_point else NotImplemented


@lowers(aten.any.default, aten.any.dim)
def any_of(program: Program, value: Value, axes: Axes = None, keepdim: bool = False) -> Any:
    return _reduce(program, "sum", value.to(torch.bool).to(torch.int32), axes, keepdim).ne(0)


@lowers(aten.all.default, aten.all.dim)
def _all(program: Program, value: Value, axes: Axes = None, keepdim: bool = False) -> Any:
    return ~any_of(program, ~value.to(torch.bool), axes, keepdim)


@lowers(aten.var.correction)
def _variance(
    program: Program, value: Value, axes: Axes = None, correction: float | None = None, keepdim: bool = False
) -> Any:
    value = program.stored(value)
    centred = value - program.stored(_mean(program, value, axes, keepdim=True))
    freedom = _count(value, axes) - (1 if correction is None else correction)
    return _sum(program, centred * centred, axes, keepdim) / max(0, freedom)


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
    return _sum(program, value * value, axes, keepdim).sqrt() if order == 2 else NotImplemented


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
