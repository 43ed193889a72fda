"""Lowering matrix products, and the layout of any contraction: the sum of a product of two values."""

import math
from collections.abc import Sequence
from typing import Any

from widefed.compiler import ops
from widefed.compiler.ir.program import Program
from widefed.compiler.ir.values import Value, broadcast_shape, full
from widefed.compiler.lowering import bfloat16
from widefed.compiler.lowering.table import lowers
from widefed.compiler.torch_internals import aten

# A longer sum is taken in parts, so that the operands of each part stay in the cache.
LONGEST_WHOLE, LONGEST_PART, SHORTEST_PART = 1536, 1024, 128
# The columns that a kernel takes at once, in vectors.
PANEL_VECTORS = 4
# An operand that is read this often is first copied into panels.
READS_TO_REPAY_PANELS = 96
COLLIDING_BYTES = 2048


def largest_divisor(number: int, limit: float) -> int:
    return max(each for each in range(1, max(1, min(number, int(limit))) + 1) if number % each == 0)


def lane_use(program: Program, size: int) -> float:
    """The share of the vectors' lanes that an axis of this size fills."""
    return size / (math.ceil(size / program.lanes) * program.lanes)


def contract(
    program: Program, left: Value, right: Value, reduced: int, order: Sequence[int] | None = None
) -> Value:
    """Σ left · right over the last `reduced` axes, of stored values that broadcast to one shape."""
    shape = broadcast_shape((left, right))
    kept = len(shape) - reduced
    terms, whole = math.prod(shape[kept:]), [*range(kept), *[None] * reduced]
    products = bfloat16.product(left, right).expand(shape)
    first = next((axis for axis in range(kept, len(shape)) if shape[axis] > 1), None)
    part = first and largest_divisor(shape[first], LONGEST_PART * shape[first] / terms)
    if (
        not first
        or not part
        or program.in_loop
        or terms <= LONGEST_WHOLE
        or part * terms < SHORTEST_PART * shape[first]
    ):
        result = program.empty(shape[:kept], products.dtype, order)
        program.write((result.permute(*whole), products.reduced("sum")), reduced=range(kept, len(shape)))
        return result
    result = program.copied(full(shape[:kept], 0, products.dtype), order)
    parts = products.split_axis(first, part).permute(first, *range(first), *range(first + 1, len(shape) + 1))
    so_far = result.permute(None, *whole)
    with program.loop(parts.shape[0]):
        program.write((so_far, so_far + parts.reduced("sum")), reduced=range(kept + 1, parts.ndim))
    return result


def contract_by_columns(program: Program, left: Value, right: Value, reduced: int) -> Value:
    """`contract`, with vectors along the last axis that is kept. `right` is first laid out for that."""
    shape = broadcast_shape((left, right))
    columns = len(shape) - reduced - 1
    widths = (vectors * program.lanes for vectors in range(PANEL_VECTORS, 1, -1))
    panel = next((width for width in widths if shape[columns] % width == 0), shape[columns])
    repays_panels = panel < shape[columns] and math.prod(shape) >= READS_TO_REPAY_PANELS * right.size
    if right.is_stored and right.strides[columns] in (0, 1) and not repays_panels:
        return contract(program, left, right, reduced)
    left = left.split_axis(columns, min(panel, left.shape[columns]))
    order = [*range(columns + 1), *range(columns + 2, len(shape) + 1), columns + 1]
    panels = program.copied(right.split_axis(columns, panel), order)
    return contract(program, left, panels, reduced).reshape(shape[: columns + 1])


@lowers(aten.mm.default, aten.bmm.default, ops.lazy_matmul)
def matmul(program: Program, left: Value, right: Value) -> Any:
    """left @ right. Leading axes broadcast."""
    if not left.dtype.is_floating_point:
        return NotImplemented
    if left.shape[-1] >= 2 * program.lanes and bfloat16.suits(
        program, left, left.shape[-1], left.shape[-2], right.shape[-1]
    ):
        left, right = (
            bfloat16.paired(program, left, -1),
            bfloat16.pair(*bfloat16.halves(program.stored(right), -2)),
        )
    else:
        right = program.stored(right)
    if _collides_in_cache(program, left := program.stored(left)) and right.shape[-1] >= 2 * program.lanes:
        count = left.ndim
        panels = program.copied(left.split_axis(-2, program.lanes), [*range(count - 1), count, count - 1])
        product = _matmul(program, panels, right.permute(*range(count - 2), None, -2, -1))
        return program.reshape(product, (*product.shape[:-3], left.shape[-2], right.shape[-1]))
    return _matmul(program, left, right)


def _collides_in_cache(program: Program, left: Value) -> bool:
    """Whether a row's terms lie so far apart, and so evenly, that they share a few sets of the cache."""
    *_, rows, terms = left.shape
    apart = left.strides[-1] * left.dtype.itemsize
    return terms >= SHORTEST_PART and rows % program.lanes == 0 and apart > 0 and apart % COLLIDING_BYTES == 0


def _matmul(program: Program, left: Value, right: Value) -> Value:
    *_, rows, terms = left.shape
    leading = range(left.ndim - 2)
    left = left.permute(*leading, -2, None, -1)
    right = right.permute(*leading, None, -1, -2)
    # In multiplications' time for each one: to add up each result's lanes, or to transpose `right`.
    by_terms = (1 + 3 * program.lanes / terms) * 1.1 / lane_use(program, terms)
    by_columns = (1 + 6 / rows) / lane_use(program, right.shape[-2])
    if right.is_stored and left.strides[-1] == right.strides[-1] == 1 and by_terms < by_columns:
        return contract(program, left, right, 1)
    return contract_by_columns(program, left, right, 1)


@lowers(aten.addmm.default, aten.baddbmm.default)
def _addmm(
    program: Program, bias: Value, left: Value, right: Value, beta: float = 1, alpha: float = 1
) -> Any:
    if not left.dtype.is_floating_point:
        return NotImplemented
    product = matmul(program, left, right) * alpha
    return product + bias * beta if beta else product


@lowers(aten.mv.default, aten.dot.default)
def _dot(program: Program, left: Value, right: Value) -> Value:
    return program.sum(left * right, [-1]).select(-1, 0)
