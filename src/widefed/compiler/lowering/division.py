"""Lowering rounded quotients and remainders, where the divisor is not simply a positive number."""

from typing import Any

import torch

from widefed.compiler.ir.program import Program
from widefed.compiler.ir.values import Value, apply, full, result_type, where
from widefed.compiler.lowering.reductions import fail_where
from widefed.compiler.lowering.table import lowers_otherwise
from widefed.compiler.torch_internals import aten


def _operands(first: Any, second: Any) -> list[Value]:
    dtype = result_type((first, second))
    dtype = dtype if dtype.is_floating_point else torch.int64
    return [each.to(dtype) if isinstance(each, Value) else full((), each, dtype) for each in (first, second)]


def _truncated(program: Program, first: Value, second: Value) -> Any:
    """A divisor of 0 fails the step, as it raises in PyTorch. It would stop the process, and so might −1."""
    fail_where(program, second.eq(0))
    return apply("div", where(second.eq(-1), -first, first), where(second.eq(0) | second.eq(-1), 1, second))


def _has_other_sign(rest: Value, divisor: Value) -> Any:
    return rest.ne(0) & (rest < 0).ne(divisor < 0)


@lowers_otherwise(aten.floor_divide.default, aten.div.Tensor_mode)
def _quotient(program: Program, *operands: Any, rounding_mode: str = "floor") -> Any:
    first, second = _operands(*operands)
    if first.dtype.is_floating_point:
        return NotImplemented
    quotient = _truncated(program, first, second)
    if rounding_mode == "trunc":
        return quotient
    return quotient - _has_other_sign(first - quotient * second, second)


@lowers_otherwise(aten.remainder.Tensor, aten.remainder.Scalar, aten.remainder.Scalar_Tensor)
def _remainder(program: Program, *operands: Any) -> Any:
    first, second = _operands(*operands)
    is_real = first.dtype.is_floating_point
    rest = apply("fmod", first, second) if is_real else first - _truncated(program, first, second) * second
    return where(_has_other_sign(rest, second), rest + second, rest)
