"""Triton kernels for every client's own 2-D convolution, as implicit matrix products over its patches.

Images are contiguous with axes [client, batch, height, width, channel], and filters with
[client, output, height, width, input]. `geometry` holds the stride, padding and dilation, two of each.
"""

import triton
import triton.language as tl
from torch import Tensor

from widefed.compiler.gpu.dense import Tile

# A filter's gradient is small and its sum long, so the sum is split until there are this many blocks.
BLOCKS_WANTED = 1024


def convolve(
    images: Tensor, filters: Tensor, bias: Tensor | None, size: list[int], geometry: list[int], backward: bool
) -> Tensor:
    """Compute images of this `size`. If `backward`, map the output's gradient to the input's."""
    clients, batch = images.shape[:2]
    # `tl.dot` is fast only if its right operand runs along the result's channels.
    filters = filters.permute(0, 2, 3, 1, 4) if backward else filters.permute(0, 2, 3, 4, 1).contiguous()
    result = images.new_empty((clients, batch, *size, filters.shape[4]))
    tile = Tile(64, _tile_side(result.shape[4]), 16, 4, 3)
    pixels = batch * size[0] * size[1]
    grid = triton.cdiv(pixels, tile.height), clients, triton.cdiv(result.shape[4], tile.width)
    _convolve[grid](
        *(images, filters, bias, result, batch, tuple(images.shape[2:]), tuple(result.shape[2:])),
        *(tuple(filters.shape[1:3]), tuple(geometry), backward, filters.stride()[1:4], *tile[:3]),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return result


def filter_gradient(images: Tensor, gradient: Tensor, taps: list[int], geometry: list[int]) -> Tensor:
    clients, batch = images.shape[:2]
    channels, entries = gradient.shape[4], taps[0] * taps[1] * images.shape[4]
    tile = Tile(_tile_side(channels), _tile_side(entries), 16, 4, 3)
    tiles = triton.cdiv(channels, tile.height) * triton.cdiv(entries, tile.width)
    iterations = triton.cdiv(gradient.shape[1:4].numel(), tile.depth)
    span = triton.cdiv(iterations, triton.cdiv(BLOCKS_WANTED, tiles * clients))
    parts = images.new_empty((clients, triton.cdiv(iterations, span), channels, *taps, images.shape[4]))
    _filter_gradient[tiles, clients, parts.shape[1]](
        *(images, gradient, parts, batch, span, tuple(images.shape[2:]), tuple(gradient.shape[2:])),
        *(tuple(taps), tuple(geometry), *tile[:3]),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    # Atomic additions would come in another order each time, and a run must repeat.
    return parts.sum(1)


def _tile_side(count: int) -> int:
    return min(64, max(8, int(triton.next_power_of_2(count))))


@triton.jit
def _source(
    output: tl.tensor, tap: tl.tensor, SIZE: tl.constexpr,
    STRIDE: tl.constexpr, PADDING: tl.constexpr, DILATION: tl.constexpr, BACKWARD: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Along one axis: the position that `output` reads through `tap`, and whether there is one."""
    if BACKWARD:
        reach = output + PADDING - tap * DILATION
        position, exists = reach // STRIDE, (reach >= 0) & (reach < SIZE * STRIDE) & (reach % STRIDE == 0)
    else:
        position = output * STRIDE - PADDING + tap * DILATION
        exists = (position >= 0) & (position < SIZE)
    return position, exists


@triton.jit
def _patches(
    images: tl.tensor, pixel: tl.tensor, entry: tl.tensor, pixels: tl.tensor,
    IN: tl.constexpr, OUT: tl.constexpr, TAPS: tl.constexpr, GEOMETRY: tl.constexpr, BACKWARD: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The input under each `entry` of a filter at each `pixel` of the result. IN and OUT are shapes."""
    tap, row, column = entry // IN[2], pixel // OUT[1] % OUT[0], pixel % OUT[1]
    y, has_y = _source(row, tap // TAPS[1], IN[0], GEOMETRY[0], GEOMETRY[2], GEOMETRY[4], BACKWARD)
    x, has_x = _source(column, tap % TAPS[1], IN[1], GEOMETRY[1], GEOMETRY[3], GEOMETRY[5], BACKWARD)
    image = pixel // (OUT[0] * OUT[1])
    inside = has_y & has_x & (pixel < pixels) & (tap < TAPS[0] * TAPS[1])
    return tl.load(images + ((image * IN[0] + y) * IN[1] + x) * IN[2] + entry % IN[2], inside, 0.0)


@triton.jit(do_not_specialize=["batch"])
def _convolve(
    images: tl.tensor, filters: tl.tensor, bias: tl.tensor, result: tl.tensor, batch: tl.tensor,
    IN: tl.constexpr, OUT: tl.constexpr, TAPS: tl.constexpr, GEOMETRY: tl.constexpr, BACKWARD: tl.constexpr,
    STRIDES: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    ENTRIES: tl.constexpr = TAPS[0] * TAPS[1] * IN[2]
    CHANNELS: tl.constexpr = OUT[2]
    client, pixels = tl.program_id(1).to(tl.int64), batch * OUT[0] * OUT[1]
    pixel = tl.program_id(0) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    channel = tl.program_id(2) * WIDTH + tl.arange(0, WIDTH)[None, :]
    images += client * batch * (IN[0] * IN[1] * IN[2])
    filters += client * (ENTRIES * CHANNELS) + channel
    sums = tl.zeros((HEIGHT, WIDTH), tl.float32)
    for start in range(0, ENTRIES, DEPTH):
        entry = start + tl.arange(0, DEPTH)
        tap = entry // IN[2]
        offset = tap // TAPS[1] * STRIDES[0] + tap % TAPS[1] * STRIDES[1] + entry % IN[2] * STRIDES[2]
        a = _patches(images, pixel, entry[None, :], pixels, IN, OUT, TAPS, GEOMETRY, BACKWARD)
        b = tl.load(filters + offset[:, None], (entry[:, None] < ENTRIES) & (channel < CHANNELS), 0.0)
        sums = tl.dot(a, b, sums, input_precision="ieee")
    if bias is not None:
        sums += tl.load(bias + client * CHANNELS + channel, channel < CHANNELS)
    addresses = result + (client * pixels + pixel) * CHANNELS + channel
    tl.store(addresses, sums, (pixel < pixels) & (channel < CHANNELS))


@triton.jit(do_not_specialize=["batch", "span"])
def _filter_gradient(
    images: tl.tensor, gradient: tl.tensor, parts: tl.tensor, batch: tl.tensor, span: tl.tensor,
    IN: tl.constexpr, OUT: tl.constexpr, TAPS: tl.constexpr, GEOMETRY: tl.constexpr,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    ENTRIES: tl.constexpr = TAPS[0] * TAPS[1] * IN[2]
    CHANNELS: tl.constexpr = OUT[2]
    client, part, pixels = tl.program_id(1).to(tl.int64), tl.program_id(2), batch * OUT[0] * OUT[1]
    across = tl.cdiv(ENTRIES, WIDTH)
    channel = tl.program_id(0) // across * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    entry = tl.program_id(0) % across * WIDTH + tl.arange(0, WIDTH)[None, :]
    images += client * batch * (IN[0] * IN[1] * IN[2])
    gradient += client * pixels * CHANNELS + channel
    sums = tl.zeros((HEIGHT, WIDTH), tl.float32)
    for iteration in range(0, span):
        pixel = (part * span + iteration) * DEPTH + tl.arange(0, DEPTH)
        row = pixel[None, :]
        a = tl.load(gradient + row * CHANNELS, (row < pixels) & (channel < CHANNELS), 0.0)
        b = _patches(images, pixel[:, None], entry, pixels, IN, OUT, TAPS, GEOMETRY, False)
        sums = tl.dot(a, b, sums, input_precision="ieee")
    parts += ((client * tl.num_programs(2) + part) * CHANNELS + channel) * ENTRIES + entry
    tl.store(parts, sums, (channel < CHANNELS) & (entry < ENTRIES))
