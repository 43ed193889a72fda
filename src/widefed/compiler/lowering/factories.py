"""Lowering rules for new tensors, whose elements are constants or follow from their positions."""

from collections.abc import Sequence
from typing import Any

import torch

from widefed.compiler.ir.expressions import Expr, dense_strides
from widefed.compiler.ir.values import Value, full, positions_along, where
from widefed.compiler.lowering.table import lowers_purely
from widefed.compiler.torch_internals import aten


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


@lowers_purely(aten.eye.default, aten.eye.m)
def _eye(*sizes: int, **_options: Any) -> Any:
    shape = sizes[0], sizes[-1]
    return positions_along(shape, 0).eq(positions_along(shape, 1))


def _triangle(value: Value, diagonal: int, upper: bool) -> Value:
    above = positions_along(value.shape, -1) - positions_along(value.shape, -2)
    return where(above >= diagonal if upper else above <= diagonal, value, full((), 0, value.dtype))


lowers_purely(aten.triu.default)(lambda value, diagonal=0: _triangle(value, diagonal, upper=True))
lowers_purely(aten.tril.default)(lambda value, diagonal=0: _triangle(value, diagonal, upper=False))
