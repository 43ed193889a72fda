"""Products in bfloat16. Two terms of a sum are rounded into one 32-bit element, and multiplied at once.

Any pairing of a sum's terms will do if both factors use it. Pairing the two halves of an axis keeps every
stride as it is, so the layouts and kernels for float32 serve unchanged.
"""

import torch

from widefed.compiler.ir.expressions import Expr
from widefed.compiler.ir.program import Program
from widefed.compiler.ir.values import Value, apply

PAIRS = torch.int32
# Rounding a factor takes a pass over it, which is repaid if each of its elements is used this often.
USES_TO_REPAY = 32


def suits(program: Program, like: Value, terms: int, *uses: int) -> bool:
    """`terms` is the size of the axis to pair, and `uses` says how often each factor's elements are read."""
    return (
        program.uses_bfloat16
        and like.dtype == torch.float32
        and terms % 2 == 0
        and min(uses) >= USES_TO_REPAY
    )


def halves(value: Value, axis: int) -> tuple[Value, Value]:
    size = value.shape[axis] // 2
    return value.narrow(axis, 0, size), value.narrow(axis, size, size)


def pair(first: Value, second: Value) -> Value:
    return Value(first.shape, Expr("pair", PAIRS, (first.expr, second.expr)))


def paired(program: Program, value: Value, axis: int) -> Value:
    """The pairs along an axis, in memory, in the value's own layout."""
    value = program.stored(value)
    if (value, axis) not in program.cache:
        program.cache[value, axis] = program.stored(pair(*halves(value, axis)))
    pairs: Value = program.cache[value, axis]
    return pairs


def product(left: Value, right: Value) -> Value:
    """left · right, or for pairs the sum of their two products in float32."""
    result = apply("mul", left, right)
    are_pairs = left.dtype == PAIRS
    return Value(result.shape, Expr("dot", torch.float32, result.expr.args)) if are_pairs else result
