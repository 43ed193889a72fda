"""Convolutions with square filters of 3 to 7 taps, by Winograd's minimal filtering (Lavin and Gray 2016).

An m×m tile of outputs is Aᵀ[(G w Gᵀ) ∘ (Bᵀ x B)]A. Summed over the input channels, the product in the middle
is (m + r − 1)² matrix products for r taps. It has up to 6 times fewer multiplications than the direct sum.
A loop takes a few images or a few output channels at a time, so that the transforms stay in the cache.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from numpy.polynomial.polynomial import polyfromroots

from widefed.compiler.ir.program import Program
from widefed.compiler.ir.values import Value, full
from widefed.compiler.lowering import bfloat16
from widefed.compiler.lowering.products import PANEL_VECTORS, contract, largest_divisor
from widefed.compiler.lowering.views import Pads, padded

Matrix = list[list[float]]

# Where the polynomials are evaluated, beside ∞. Points near ±1 and their reciprocals keep the rounding small.
# They are listed by the width of a tile of the image, m + r − 1.
POINTS: dict[int, tuple[Any, ...]] = {
    4: (0, 1, -1),
    6: (0, *map(Fraction, ("2/3", "-2/3", "3/2", "-3/2"))),
    8: (0, 1, -1, *map(Fraction, ("1/2", "-1/2", "2", "-2"))),
}
# A width of 8 has four times the rounding error of 6. That is too much for bfloat16, and an m above 4 would
# save too little to be worth it.
LARGEST_TILE, WIDEST_IN_BFLOAT16 = 4, 6
CHANNELS_LAST = (0, 2, 3, 1)
# The elements of the transformed images and products that one iteration of the loop aims at.
BLOCK_ELEMENTS = 1 << 17
# In multiplications' time, to transform one element of an image or of a filter.
IMAGE_COST, FILTER_COST = 14, 24


class _Matrices(NamedTuple):
    outputs: Matrix  # Aᵀ
    filters: Matrix  # G
    images: Matrix  # Bᵀ


@functools.cache
def _matrices(tile: int, taps: int) -> _Matrices:
    """Toom and Cook's construction, in exact fractions so that equal weights stay equal."""
    finite = POINTS[tile + taps - 1]

    def evaluation(terms: int) -> Any:
        return np.vstack([np.vander(finite, terms, increasing=True), np.eye(terms)[-1]])

    # Row i of Bᵀ has the coefficients of the polynomial whose roots are the other points.
    points = [*finite, None]
    others = [[root for root in finite if root != point] for point in points]
    images = [
        [float(each) for each in polyfromroots(np.array(roots, object))]
        + [0.0] * (len(points) - 1 - len(roots))
        for roots in others
    ]
    scales = [
        [1 if point is None else math.prod(point - root for root in roots)]
        for point, roots in zip(points, others, strict=True)
    ]
    return _Matrices(
        evaluation(tile).T.astype(float).tolist(), (evaluation(taps) / scales).astype(float).tolist(), images
    )


def tile_size(program: Program, batch: int, size: Sequence[int], filter_shape: Sequence[int]) -> int:
    """The m that takes least time, or 0 if that is the direct convolution."""
    outputs, inputs, taps, *others = filter_shape
    if others != [taps] or taps < 3 or min(outputs, inputs) < max(16, program.lanes):
        return 0

    def cost(tile: int) -> float:
        if not tile:
            return 0.9 * taps**2 * batch * math.prod(size) * outputs * inputs
        tiles = batch * math.prod(-(-length // tile) for length in size)
        each = (tiles + FILTER_COST) * outputs * inputs + IMAGE_COST * tiles * (outputs + inputs)
        return (tile + taps - 1) ** 2 * each

    widths = [wide for wide in POINTS if wide <= WIDEST_IN_BFLOAT16 or not program.uses_bfloat16]
    return min((0, *(wide - taps + 1 for wide in widths if 1 < wide - taps + 1 <= LARGEST_TILE)), key=cost)


def _transform(
    program: Program, matrix: Matrix, source: Value, target: Value, paired: int | None = None
) -> None:
    """target ← matrix · source · matrixᵀ, on the two axes after the loop's. `paired` asks for bfloat16."""
    if paired is None:
        results = _products(matrix, source)
    else:
        results = list(
            map(bfloat16.pair, *(_products(matrix, half) for half in bfloat16.halves(source, paired)))
        )
    program.write(*zip(itertools.chain(*_elements(target)), results, strict=True))


def _elements(square: Value) -> list[list[Value]]:
    return [
        [square.select(2, x).select(1, y) for x in range(square.shape[2])] for y in range(square.shape[1])
    ]


def _products(matrix: Matrix, source: Value) -> list[Value]:
    columns = list(zip(*_elements(source), strict=True))
    rows = [[_combined(down, column) for column in columns] for down in matrix]
    return [_combined(across, row) for row in rows for across in matrix]


def _combined(weights: Sequence[float], values: Sequence[Value]) -> Any:
    """Σ weight · value. The rows for the points ±p share the sums over the even and the odd positions."""
    sums = []
    for first in (0, 1):
        if terms := [at for at in range(first, len(weights), 2) if weights[at]]:
            scale = weights[terms[-1]]
            sums.append((scale, sum(values[at] * (weights[at] / scale) for at in reversed(terms))))
    return sum(total * scale for scale, total in sorted(sums, key=lambda each: each[0] != 1))


def _transformed(program: Program, matrix: Matrix, source: Value, paired: int | None) -> Value:
    """The transform, with any axes between the square's and the last one joined into one.

    Each square lies together in memory, so that its elements do not compete for one set of the cache.
    """
    shape = [source.shape[0], len(matrix), len(matrix), *source.shape[3:]]
    if paired is not None:
        shape[paired] //= 2
    order = 0, *range(3, len(shape) - 1), 1, 2, len(shape) - 1
    result = program.empty(shape, source.dtype if paired is None else bfloat16.PAIRS, order)
    _transform(program, matrix, source, result, paired)
    return result.reshape((*shape[:3], math.prod(shape[3:-1]), shape[-1]))


def _transposed(matrix: Matrix) -> Matrix:
    return [list(column) for column in zip(*matrix, strict=True)]


class _Blocks(NamedTuple):
    """How the loop divides the work. One of the two counts is 1."""

    image_blocks: int
    channel_blocks: int
    images: int  # In a block.
    channels: int
    grid: list[int]  # An image's tiles, down and across.
    tile: int

    @property
    def count(self) -> int:  # type: ignore[override]
        return self.image_blocks * self.channel_blocks

    def tiles_of(self, images: Value, size: int, by_channels: bool) -> Value:
        """A view with the axes [loop, y, x, image, tile row, tile column, channel]."""
        loop = (0, self.images) if self.image_blocks > 1 else (1 if by_channels else None, self.channels)
        within = [(size, 2, 1), (size, 3, 1), (self.images, 0, 1)]
        grid = [(self.grid[0], 2, self.tile), (self.grid[1], 3, self.tile)]
        channels = self.channels if by_channels else images.shape[1]
        return images.view([(self.count, *loop), *within, *grid, (channels, 1, 1)])


def _blocks(
    program: Program, batch: int, size: Sequence[int], filter_shape: Sequence[int], tile: int
) -> _Blocks:
    outputs, inputs, taps, _ = filter_shape
    grid = [-(-length // tile) for length in size]
    if batch * math.prod(grid) < outputs:  # The filters' transform is then larger than the images'.
        channels = program.lanes * largest_divisor(outputs // program.lanes, PANEL_VECTORS)
        channels = outputs if outputs % program.lanes else channels
        return _Blocks(1, outputs // channels, batch, channels, grid, tile)
    for_each_image = math.prod(grid) * (tile + taps - 1) ** 2 * (outputs + inputs)
    elements = max(BLOCK_ELEMENTS, (tile + taps - 1) ** 2 * outputs * inputs)
    images = largest_divisor(batch, elements / for_each_image)
    return _Blocks(batch // images, 1, images, outputs, grid, tile)


def _padded_to_tiles(program: Program, images: Value, pads: Pads, size: Sequence[int], tile: int) -> Value:
    whole = [(low, high + -length % tile) for (low, high), length in zip(pads, size, strict=True)]
    return padded(program, images, whole, CHANNELS_LAST)


def correlate(
    program: Program, images: Value, filters: Value, pads: Pads, size: Sequence[int], tile: int
) -> Value:
    batch, (outputs, inputs, width, _) = images.shape[0], filters.shape
    matrices, shape = _matrices(tile, width), filters.shape
    blocks, wide = _blocks(program, batch, size, shape, tile), tile + width - 1
    images = _padded_to_tiles(program, images, pads, size, tile)
    result = program.empty(
        (batch, outputs, *(count * tile for count in blocks.grid)), images.dtype, CHANNELS_LAST
    )
    loop = blocks.count, 0 if blocks.channel_blocks > 1 else None, blocks.channels
    taps = filters.view([loop, (width, 2, 1), (width, 3, 1), (inputs, 1, 1), (blocks.channels, 0, 1)])
    in_pairs = inputs >= 2 * program.lanes and bfloat16.suits(program, images, inputs, outputs)
    with program.loop(blocks.count):
        weights = _transformed(
            program, matrices.filters, program.stored(taps, range(5)), 3 if in_pairs else None
        )
        tiles = blocks.tiles_of(images, wide, by_channels=False)
        tiles = _transformed(program, matrices.images, tiles, 6 if in_pairs else None)
        left, right = tiles.permute(0, 1, 2, 3, None, 4), weights.permute(0, 1, 2, None, 4, 3)
        products = contract(program, left, right, 1, (0, 3, 1, 2, 4))
        target = blocks.tiles_of(result, tile, by_channels=True)
        _transform(
            program, matrices.outputs, products.reshape((blocks.count, wide, wide, *target.shape[3:])), target
        )
    return result.narrow(2, 0, size[0]).narrow(3, 0, size[1])


def filter_gradient(
    program: Program, gradient: Value, images: Value, shape: Sequence[int], pads: Pads, tile: int
) -> Value:
    """Gᵀ[Σ over tiles of (A ∂y Aᵀ) ∘ (Bᵀ x B)]G."""
    (batch, _, *size), (outputs, inputs, width, _) = gradient.shape, shape
    matrices = _matrices(tile, width)
    blocks, wide = _blocks(program, batch, size, shape, tile), tile + width - 1
    images = _padded_to_tiles(program, images, pads, size, tile)
    gradient = _padded_to_tiles(program, gradient, [(0, 0), (0, 0)], size, tile)
    result = program.empty(shape, images.dtype, CHANNELS_LAST)
    taps = result.split_axis(0, blocks.channels).permute(0, 3, 4, 1, 2)
    order = 0, 3, 1, 2, 4
    accumulates = blocks.image_blocks > 1
    if accumulates:
        sums = program.copied(full((1, wide, wide, outputs, inputs), 0, images.dtype), order)
    with program.loop(blocks.count):
        tiles, errors = (
            blocks.tiles_of(images, wide, by_channels=False),
            blocks.tiles_of(gradient, tile, by_channels=True),
        )
        paired = next(
            (at for at in (3, 4) if bfloat16.suits(program, images, tiles.shape[at], outputs, inputs)), None
        )
        tiles = _transformed(program, matrices.images, tiles, paired)
        errors = _transformed(program, _transposed(matrices.outputs), errors, paired)
        left, right = errors.permute(0, 1, 2, 4, None, 3), tiles.permute(0, 1, 2, None, 4, 3)
        if accumulates:
            so_far = sums.permute(*range(5), None)
            program.write((so_far, so_far + bfloat16.product(left, right).reduced("sum")), reduced=[5])
        else:
            _transform(program, _transposed(matrices.filters), contract(program, left, right, 1, order), taps)
    if accumulates:
        _transform(program, _transposed(matrices.filters), sums, taps)
    return result
