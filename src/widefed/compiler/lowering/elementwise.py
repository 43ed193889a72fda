"""Lowering rules for elementwise operations, with the activations and their derivatives."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from widefed.compiler.ir.program import Program
from widefed.compiler.ir.values import Value, apply, broadcast_shape, full, result_type, where
from widefed.compiler.lowering.table import lowers
from widefed.compiler.lowering.views import for_broadcast, halves
from widefed.compiler.torch_internals import aten, mutates

GELU_CUBIC, GELU_SCALE = 0.044715, math.sqrt(2 / math.pi)
FUNCTIONS = "sqrt", "exp", "expm1", "log", "log1p", "log2", "log10", "sinh", "cosh", "tanh", "erf"
TRIGONOMETRIC = "sin", "cos", "tan", "asin", "acos", "atan"
ROUNDED_SIXTH = float(np.float32(1 / 6))  # The slope that PyTorch gives the hard sigmoid, even in float64.


def _real(value: Value) -> Value:
    return value if value.dtype.is_floating_point else value.to(torch.get_default_dtype())


def _divide(first: Any, second: Any, rounding_mode: str | None = None) -> Any:
    if rounding_mode:
        return _floor_divide(first, second) if rounding_mode == "floor" else NotImplemented
    # A reciprocal is faster, but 49 · (1/49) < 1, which would spoil a quotient of integers that is rounded.
    if isinstance(second, float | int) and second and first.dtype == torch.float32:
        return first * (1 / second)
    return apply("div", first if result_type((first, second)).is_floating_point else first * 1.0, second)


def _floor_divide(first: Any, second: Any) -> Any:
    """By a positive number. `division.py` has the other cases."""
    if not isinstance(second, int) or second <= 0 or first.dtype.is_floating_point:
        return NotImplemented
    quotient = apply("div", first, second)
    return where(quotient * second > first, quotient - 1, quotient)


def _floor(x: Value) -> Value:
    return x.floor() if x.dtype.is_floating_point else x


def _ceil(x: Value) -> Any:
    return -_floor(-x)


def _round(x: Value, decimals: int = 0) -> Any:
    """To the nearest even integer, which is what adding 1/ε does."""
    if decimals or not x.dtype.is_floating_point:
        return NotImplemented if decimals else x
    large = 1 / torch.finfo(x.dtype).eps
    return where(x.abs() < large, (x.abs() + large - large) * sign(x), x)


def _nan_to_num(x: Value, nan: Any = None, above: Any = None, below: Any = None) -> Value:
    if not x.dtype.is_floating_point:
        return x
    largest = torch.finfo(x.dtype).max
    for found, given, default in (
        (x.ne(x), nan, 0),
        (x.eq(math.inf), above, largest),
        (x.eq(-math.inf), below, -largest),
    ):
        x = where(found, default if given is None else given, x)
    return x


def _xlogy(x: Any, y: Any) -> Value:
    """x log y, and 0 where x is 0."""
    dtype = result_type((x, y, 1.0))
    x, y = (each.to(dtype) if isinstance(each, Value) else full((), each, dtype) for each in (x, y))
    return where(x.eq(0) & y.eq(y), 0, x * y.log())


def _log_add_exp(first: Value, second: Value) -> Any:
    gap = where(first.eq(second), 0, (first - second).abs())  # Equal infinities have no difference.
    return _maximum(first, second) + (-gap).exp().log1p()


def _remainder(first: Any, second: Any) -> Any:
    quotient = _floor_divide(first, second)
    return quotient if quotient is NotImplemented else first - quotient * second


def power(base: Any, exponent: Any) -> Any:
    if isinstance(base, Value) and not isinstance(exponent, Value):
        if exponent in (1, 2, 3, 4):
            return math.prod([base.to(result_type((base, exponent)))] * int(exponent))
        if exponent in (0.5, -0.5, -1, -2):
            positive = _real(base).sqrt() if abs(exponent) == 0.5 else power(_real(base), -exponent)
            return positive if exponent > 0 else 1 / positive
    return apply("pow", base, exponent) if result_type((base, exponent)).is_floating_point else NotImplemented


def _maximum(first: Value, second: Value) -> Value:
    return where((first > second) | first.ne(first), first, second)


def _minimum(first: Value, second: Value) -> Value:
    return where((first < second) | first.ne(first), first, second)


def _clamp(value: Value, low: Any = None, high: Any = None) -> Value:
    if not isinstance(low, Value) and not isinstance(high, Value):
        return value.clamp(low, high)
    raised = value if low is None else _maximum(value, low)
    return raised if high is None else _minimum(raised, high)


def sign(value: Value) -> Value:
    return where(value > 0, 1, where(value < 0, -1, full((), 0, value.dtype)))


def _gelu(x: Value, approximate: str = "none") -> Any:
    """x Φ(x), where Φ is the normal distribution function or its approximation by tanh."""
    return x * _normal_cdf(x, approximate)


def _normal_cdf(x: Value, approximate: str) -> Any:
    if approximate == "tanh":
        return (2 * GELU_SCALE * (x + GELU_CUBIC * x * x * x)).sigmoid()
    return 0.5 + 0.5 * (x * math.sqrt(0.5)).erf()


def _gelu_backward(gradient: Value, x: Value, approximate: str = "none") -> Any:
    cdf = _normal_cdf(x, approximate)
    if approximate == "tanh":
        density = cdf * (1 - cdf) * (2 * GELU_SCALE) * (1 + 3 * GELU_CUBIC * x * x)
    else:
        density = (-0.5 * x * x).exp() * (1 / math.sqrt(2 * math.pi))
    return gradient * (cdf + x * density)


def _silu_backward(gradient: Value, x: Value) -> Any:
    gate = x.sigmoid()
    return gradient * gate * (1 + x * (1 - gate))


def _elu(x: Value, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Value:
    return where(x > 0, x * scale, (x * input_scale).expm1() * (alpha * scale))


def _elu_backward(
    gradient: Value, alpha: float, scale: float, inner: float, is_result: bool, x: Value
) -> Any:
    below = x + alpha * scale if is_result else (x * inner).exp() * (alpha * scale)
    return gradient * where(x > 0, scale, below * inner)


def softplus(x: Value, beta: float = 1, threshold: float = 20) -> Value:
    return where(x * beta > threshold, x, (x * beta).exp().log1p() * (1 / beta))


def log_sigmoid(x: Value) -> Any:
    return x.clamp(None, 0) - (-x.abs()).exp().log1p()


def _mish_backward(gradient: Value, x: Value) -> Any:
    gate = softplus(x).tanh()
    return gradient * (gate + x * x.sigmoid() * (1 - gate * gate))


def _hard_sigmoid(x: Value) -> Any:
    return (x + 3).clamp(0, 6) * (1 / 6)


def _logical(op: str, *operands: Value) -> Value:
    return apply(op, *(operand.to(torch.bool) for operand in operands))


FORMULAS: dict[Any, Callable[..., Any]] = {
    aten.add: lambda a, b, alpha=1: a + (b if alpha == 1 else b * alpha),
    aten.sub: lambda a, b, alpha=1: a - (b if alpha == 1 else b * alpha),
    aten.rsub: lambda a, b, alpha=1: b - (a if alpha == 1 else a * alpha),
    aten.mul: partial(apply, "mul"),
    aten.div: _divide,
    aten.floor_divide: _floor_divide,
    aten.remainder: _remainder,
    aten.pow: power,
    aten.floor: _floor,
    aten.ceil: _ceil,
    aten.trunc: lambda x: where(x < 0, _ceil(x), _floor(x)),
    aten.round: _round,
    aten.xlogy: _xlogy,
    aten.logaddexp: _log_add_exp,
    aten.nan_to_num: _nan_to_num,
    aten.neg: Value.__neg__,
    aten.abs: Value.abs,
    aten.sgn: sign,
    aten.sign: sign,
    aten.reciprocal: lambda x: 1 / _real(x),
    aten.rsqrt: lambda x: 1 / _real(x).sqrt(),
    aten.addcmul: lambda x, a, b, value=1: x + a * b * value,
    aten.addcdiv: lambda x, a, b, value=1: x + a / b * value,
    aten.lerp: lambda start, end, weight: start + weight * (end - start),
    aten.maximum: _maximum,
    aten.minimum: _minimum,
    aten.clamp: _clamp,
    aten.clamp_min: _clamp,
    aten.clamp_max: lambda x, high: _clamp(x, None, high),
    aten.lt: Value.__lt__,
    aten.le: Value.__le__,
    aten.gt: Value.__gt__,
    aten.ge: Value.__ge__,
    aten.eq: Value.eq,
    aten.ne: Value.ne,
    aten.isnan: lambda x: x.ne(x),
    aten.isinf: lambda x: x.abs().eq(math.inf),
    aten.bitwise_xor: partial(apply, "xor"),
    aten.bitwise_and: partial(apply, "and"),
    aten.bitwise_or: partial(apply, "or"),
    aten.bitwise_not: Value.__invert__,
    aten.logical_and: partial(_logical, "and"),
    aten.logical_or: partial(_logical, "or"),
    aten.logical_xor: partial(_logical, "xor"),
    aten.logical_not: lambda x: ~x.to(torch.bool),
    aten.masked_fill: lambda x, mask, fill: where(
        mask, fill.to(x.dtype) if isinstance(fill, Value) else full((), fill, x.dtype), x
    ),
    aten.relu: Value.relu,
    aten.threshold: lambda x, threshold, fill: where(x <= threshold, fill, x),
    aten.threshold_backward: lambda gradient, x, threshold: where(x <= threshold, 0, gradient),
    aten.leaky_relu: lambda x, slope=0.01: where(x > 0, x, x * slope),
    aten.leaky_relu_backward: lambda gradient, x, slope, _: where(x > 0, gradient, gradient * slope),
    aten.hardtanh: lambda x, low=-1, high=1: x.clamp(low, high),
    aten.hardtanh_backward: lambda gradient, x, low, high: where((x <= low) | (x >= high), 0, gradient),
    aten.hardsigmoid: _hard_sigmoid,
    aten.hardsigmoid_backward: lambda gradient, x: where(x.abs() < 3, gradient * ROUNDED_SIXTH, 0),
    aten.hardswish: lambda x: x * _hard_sigmoid(x),
    aten.hardswish_backward: lambda g, x: where(x <= -3, 0, where(x < 3, g * (x * (1 / 3) + 0.5), g)),
    aten.sigmoid: lambda x: _real(x).sigmoid(),
    aten.sigmoid_backward: lambda gradient, y: gradient * (1 - y) * y,
    aten.tanh_backward: lambda gradient, y: gradient * (1 - y * y),
    aten.gelu: _gelu,
    aten.gelu_backward: _gelu_backward,
    aten.silu: lambda x: x * x.sigmoid(),
    aten.silu_backward: _silu_backward,
    aten.mish: lambda x: x * softplus(x).tanh(),
    aten.mish_backward: _mish_backward,
    aten._prelu_kernel: lambda x, slope: where(x > 0, x, x * slope),
    aten._prelu_kernel_backward: lambda g, x, slope: (where(x > 0, g, g * slope), where(x > 0, 0, g * x)),
    aten.celu: lambda x, alpha=1: _elu(x, alpha, 1, 1 / alpha),
    aten.elu: _elu,
    aten.elu_backward: _elu_backward,
    aten.softplus: softplus,
    aten.softplus_backward: lambda g, x, beta, threshold: where(
        x * beta > threshold, g, g * (x * beta).sigmoid()
    ),
    aten.log_sigmoid_forward: lambda x: (log_sigmoid(x), x),
    aten.log_sigmoid_backward: lambda gradient, x, _saved: gradient * (-x).sigmoid(),
    aten.native_dropout_backward: lambda gradient, mask, scale: gradient * mask * scale,
}
for _name in (*FUNCTIONS, *TRIGONOMETRIC):
    FORMULAS[getattr(aten, _name)] = partial(lambda op, x: apply(op, _real(x)), _name)


def _lower(formula: Callable[..., Any], program: Program, *args: Any, **kwargs: Any) -> Any:
    size = math.prod(broadcast_shape(args))
    return formula(*(for_broadcast(program, argument, size) for argument in args), **kwargs)


for _packet, _formula in FORMULAS.items():
    _overloads = (getattr(_packet, name) for name in _packet.overloads())
    lowers(*(op for op in _overloads if not mutates(op)))(partial(_lower, _formula))
lowers(aten.where.self)(partial(_lower, where))


@lowers(aten.glu.default)
def _glu(_program: Program, x: Value, axis: int = -1) -> Any:
    values, gates = halves(x, axis)
    return values * gates.sigmoid()


@lowers(aten.glu_backward.default)
def _glu_backward(program: Program, gradient: Value, x: Value, axis: int) -> Value:
    (values, gates), result = halves(x, axis), program.empty(x.shape, x.dtype, x.order())
    share = gates.sigmoid()
    gradients = gradient * share, gradient * share * (1 - share) * values
    program.write(*zip(halves(result, axis), gradients, strict=True))
    return result
