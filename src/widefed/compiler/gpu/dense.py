"""Triton kernels for dense layers at small batches, where cuBLAS leaves most of the GPU idle.

The batch size is an ordinary argument, so one compilation serves every size.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

ROWS = tl.constexpr(16)


class Tile(NamedTuple):
    """The part of a product that one block of threads computes."""

    height: int
    width: int
    depth: int  # Along the axis that is summed over, in each iteration.
    warps: int
    stages: int = 1  # How many iterations' loads are in flight at once.


COLUMN_TILE, ROW_TILE, UPDATE_TILE = Tile(16, 16, 64, 4, 3), Tile(4, 4, 128, 1), Tile(32, 64, 16, 4)


def small_matmul(left: Tensor, right: Tensor, bias: Tensor | None, mask: Tensor | None, relu: bool) -> Tensor:
    """left @ right + bias, through ReLU if `relu`, and 0 wherever `mask` is 0 or less.

    Everything is contiguous, except that `right` may be the transpose of a contiguous stack.
    """
    clients, rows, inner = left.shape
    columns = right.shape[2]
    result = left.new_empty((clients, rows, columns))
    by_columns = right.is_contiguous()
    kernel, tile = (_along_columns, COLUMN_TILE) if by_columns else (_along_rows, ROW_TILE)
    grid = clients, triton.cdiv(columns, tile.width), triton.cdiv(rows, tile.height)
    kernel[grid](
        *(left, right, bias, mask, result, rows, relu, inner, columns, *tile[:4]),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return result


@triton.jit(do_not_specialize=["rows"])
def _along_columns(
    left: tl.tensor, right: tl.tensor, bias: tl.tensor, mask: tl.tensor, result: tl.tensor, rows: tl.tensor,
    RELU: tl.constexpr, INNER: tl.constexpr, COLUMNS: tl.constexpr,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr, WARPS: tl.constexpr,
) -> None:  # fmt: skip
    """The tile is small, so each warp sums its own part of the inner axis."""
    PART: tl.constexpr = DEPTH // WARPS
    client = tl.program_id(0).to(tl.int64)
    row = tl.program_id(2) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    column = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)[None, :]
    left += (client * rows + row[None]) * INNER
    right += client * INNER * COLUMNS + column[None]
    sums = tl.zeros((WARPS, HEIGHT, WIDTH), tl.float32)
    for start in range(0, INNER, DEPTH):
        inner = start + tl.arange(0, WARPS)[:, None] * PART + tl.arange(0, PART)[None, :]
        across, down = inner[:, None, :], inner[:, :, None]
        a = tl.load(left + across, (across < INNER) & (row[None] < rows), 0.0)
        b = tl.load(right + down * COLUMNS, (down < INNER) & (column[None] < COLUMNS), 0.0)
        sums = tl.dot(a, b, sums, input_precision="ieee")
    _epilogue(tl.sum(sums, 0), bias, mask, result, client, row, column, rows, RELU, COLUMNS)


@triton.jit(do_not_specialize=["rows"])
def _along_rows(
    left: tl.tensor, right: tl.tensor, bias: tl.tensor, mask: tl.tensor, result: tl.tensor, rows: tl.tensor,
    RELU: tl.constexpr, INNER: tl.constexpr, COLUMNS: tl.constexpr,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr, WARPS: tl.constexpr,
) -> None:  # fmt: skip
    """Both operands run along the inner axis, so threads divide it among them, four numbers each."""
    client = tl.program_id(0).to(tl.int64)
    row = tl.program_id(2) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    column = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)[None, :]
    left += (client * rows + row[:, :, None]) * INNER
    right += (client * COLUMNS + column[:, :, None]) * INNER
    sums = tl.zeros((HEIGHT, WIDTH, DEPTH // 4), tl.float32)
    for start in range(0, INNER, DEPTH):
        inner = start + tl.arange(0, DEPTH)[None, None, :]
        a = tl.load(left + inner, (inner < INNER) & (row[:, :, None] < rows), 0.0)
        b = tl.load(right + inner, (inner < INNER) & (column[:, :, None] < COLUMNS), 0.0)
        sums += tl.sum(tl.reshape(a * b, (HEIGHT, WIDTH, DEPTH // 4, 4)), 3)
    _epilogue(tl.sum(sums, 2), bias, mask, result, client, row, column, rows, RELU, COLUMNS)


@triton.jit
def _epilogue(
    total: tl.tensor, bias: tl.tensor, mask: tl.tensor, result: tl.tensor,
    client: tl.tensor, row: tl.tensor, column: tl.tensor, rows: tl.tensor,
    RELU: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    offset, inside = (client * rows + row) * COLUMNS + column, (row < rows) & (column < COLUMNS)
    if bias is not None:
        total += tl.load(bias + client * COLUMNS + column, column < COLUMNS)
    # A NaN compares as false, so it passes, as in PyTorch.
    if RELU:
        total = tl.where(total <= 0, 0.0, total)
    if mask is not None:
        total = tl.where(tl.load(mask + offset, inside) <= 0, 0.0, total)
    tl.store(result + offset, total, inside)


def add_outer_products(weights: Tensor, left: Tensor, right: Tensor, scales: Tensor) -> None:
    """weights += scales · leftᵀ @ right, with a scale for each client. Everything is contiguous."""
    clients, outputs, inputs = weights.shape
    tile = UPDATE_TILE
    grid = (clients * triton.cdiv(outputs, tile.height) * triton.cdiv(inputs, tile.width),)
    _add_outer_products[grid](
        *(weights, left, right, scales, left.shape[1], outputs, inputs, tile.height, tile.width),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )


@triton.jit(do_not_specialize=["rows"])
def _add_outer_products(
    weights: tl.tensor, left: tl.tensor, right: tl.tensor, scales: tl.tensor, rows: tl.tensor,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    across = tl.cdiv(INPUTS, WIDTH)
    tiles = across * tl.cdiv(OUTPUTS, HEIGHT)
    client, tile = (tl.program_id(0) // tiles).to(tl.int64), tl.program_id(0) % tiles
    output = tile // across * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    column = tile % across * WIDTH + tl.arange(0, WIDTH)[None, :]
    weights += (client * OUTPUTS + output) * INPUTS + column
    left += client * rows * OUTPUTS + output
    right += client * rows * INPUTS + column
    inside = (output < OUTPUTS) & (column < INPUTS)
    before = tl.load(weights, inside)
    sums = tl.zeros((HEIGHT, WIDTH), tl.float32)
    for start in range(0, rows, ROWS):
        row = start + tl.arange(0, ROWS)
        a = tl.load(left + row[None, :] * OUTPUTS, (row[None, :] < rows) & (output < OUTPUTS), 0.0)
        b = tl.load(right + row[:, None] * INPUTS, (row[:, None] < rows) & (column < INPUTS), 0.0)
        sums = tl.dot(a, b, sums, input_precision="ieee")
    tl.store(weights, before + tl.load(scales + client) * sums, inside)
