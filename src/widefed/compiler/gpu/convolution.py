"""Triton kernels for every client's own 2-D convolution, as matrix products over patches never stored.

Images are contiguous with axes [client, batch, height, width, channel], and filters with
[client, output, height, width, input]. `sliding` is the stride, the padding and the dilation, two of each.
"""

import triton
import triton.language as tl
from torch import Tensor

from widefed.compiler.gpu.dense import Tile

# A filter's gradient is small and its sum long, so the sum is cut up until there are this many blocks.
BLOCKS_WANTED = 1024


def convolve(
    images: Tensor, filters: Tensor, bias: Tensor | None, size: list[int], sliding: list[int], back: bool
) -> Tensor:
    """Images of this `size`. With `back`, `images` is the output's gradient and the result the input's."""
    clients, batch = images.shape[:2]
    # `tl.dot` is fast only if its right operand runs along the result's channels.
    filters = filters.permute(0, 2, 3, 1, 4) if back else filters.permute(0, 2, 3, 4, 1).contiguous()
    result = images.new_empty((clients, batch, *size, filters.shape[4]))
    tile = Tile(64, _covering(result.shape[4]), 16, 4, 3)
    grid = (
        triton.cdiv(batch * size[0] * size[1], tile.height),
        clients,
        triton.cdiv(result.shape[4], tile.width),
    )
    _convolve[grid](
        *(images, filters, bias, result, batch, tuple(images.shape[2:]), tuple(result.shape[2:])),
        *(tuple(filters.shape[1:3]), tuple(sliding), back, filters.stride()[1:4], *tile[:3]),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return result


def filter_gradient(images: Tensor, gradient: Tensor, taps: list[int], sliding: list[int]) -> Tensor:
    clients, batch = images.shape[:2]
    channels, entries = gradient.shape[4], taps[0] * taps[1] * images.shape[4]
    tile = Tile(_covering(channels), _covering(entries), 16, 4, 3)
    tiles = triton.cdiv(channels, tile.height) * triton.cdiv(entries, tile.width)
    turns = triton.cdiv(gradient.shape[1:4].numel(), tile.depth)
    span = triton.cdiv(turns, triton.cdiv(BLOCKS_WANTED, tiles * clients))
    parts = images.new_empty((clients, triton.cdiv(turns, span), channels, *taps, images.shape[4]))
    _filter_gradient[tiles, clients, parts.shape[1]](
        *(images, gradient, parts, batch, span, tuple(images.shape[2:]), tuple(gradient.shape[2:])),
        *(tuple(taps), tuple(sliding), *tile[:3]),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    # Atomic additions would come in another order each time, and a run must repeat.
    return parts.sum(1)


def _covering(count: int) -> int:
    return min(64, max(8, int(triton.next_power_of_2(count))))


@triton.jit
def _source(
    place: tl.tensor, tap: tl.tensor, SIZE: tl.constexpr,
    STRIDE: tl.constexpr, PADDING: tl.constexpr, DILATION: tl.constexpr, BACK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Along one axis: the position that `place` reads through `tap`, and whether there is one."""
    if BACK:
        reach = place + PADDING - tap * DILATION
        position, exists = reach // STRIDE, (reach >= 0) & (reach < SIZE * STRIDE) & (reach % STRIDE == 0)
    else:
        position = place * STRIDE - PADDING + tap * DILATION
        exists = (position >= 0) & (position < SIZE)
    return position, exists


@triton.jit
def _patches(
    images: tl.tensor, pixel: tl.tensor, entry: tl.tensor, pixels: tl.tensor,
    READ: tl.constexpr, WRITTEN: tl.constexpr, TAPS: tl.constexpr, SLIDING: tl.constexpr, BACK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """What each `entry` of a filter meets at each `pixel` of the result. READ and WRITTEN are shapes."""
    tap, row, column = entry // READ[2], pixel // WRITTEN[1] % WRITTEN[0], pixel % WRITTEN[1]
    y, has_y = _source(row, tap // TAPS[1], READ[0], SLIDING[0], SLIDING[2], SLIDING[4], BACK)
    x, has_x = _source(column, tap % TAPS[1], READ[1], SLIDING[1], SLIDING[3], SLIDING[5], BACK)
    image = pixel // (WRITTEN[0] * WRITTEN[1])
    inside = has_y & has_x & (pixel < pixels) & (tap < TAPS[0] * TAPS[1])
    return tl.load(images + ((image * READ[0] + y) * READ[1] + x) * READ[2] + entry % READ[2], inside, 0.0)


@triton.jit(do_not_specialize=["batch"])
def _convolve(
    images: tl.tensor, filters: tl.tensor, bias: tl.tensor, result: tl.tensor, batch: tl.tensor,
    READ: tl.constexpr, WRITTEN: tl.constexpr, TAPS: tl.constexpr, SLIDING: tl.constexpr, BACK: tl.constexpr,
    STRIDES: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    ENTRIES: tl.constexpr = TAPS[0] * TAPS[1] * READ[2]
    CHANNELS: tl.constexpr = WRITTEN[2]
    client, pixels = tl.program_id(1).to(tl.int64), batch * WRITTEN[0] * WRITTEN[1]
    pixel = tl.program_id(0) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    channel = tl.program_id(2) * WIDTH + tl.arange(0, WIDTH)[None, :]
    images += client * batch * (READ[0] * READ[1] * READ[2])
    filters += client * (ENTRIES * CHANNELS) + channel
    sums = tl.zeros((HEIGHT, WIDTH), tl.float32)
    for start in range(0, ENTRIES, DEPTH):
        entry = start + tl.arange(0, DEPTH)
        tap = entry // READ[2]
        place = tap // TAPS[1] * STRIDES[0] + tap % TAPS[1] * STRIDES[1] + entry % READ[2] * STRIDES[2]
        a = _patches(images, pixel, entry[None, :], pixels, READ, WRITTEN, TAPS, SLIDING, BACK)
        b = tl.load(filters + place[:, None], (entry[:, None] < ENTRIES) & (channel < CHANNELS), 0.0)
        sums = tl.dot(a, b, sums, input_precision="ieee")
    if bias is not None:
        sums += tl.load(bias + client * CHANNELS + channel, channel < CHANNELS)
    tl.store(
        result + (client * pixels + pixel) * CHANNELS + channel, sums, (pixel < pixels) & (channel < CHANNELS)
    )


@triton.jit(do_not_specialize=["batch", "span"])
def _filter_gradient(
    images: tl.tensor, gradient: tl.tensor, parts: tl.tensor, batch: tl.tensor, span: tl.tensor,
    READ: tl.constexpr, WRITTEN: tl.constexpr, TAPS: tl.constexpr, SLIDING: tl.constexpr,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    ENTRIES: tl.constexpr = TAPS[0] * TAPS[1] * READ[2]
    CHANNELS: tl.constexpr = WRITTEN[2]
    client, part, pixels = tl.program_id(1).to(tl.int64), tl.program_id(2), batch * WRITTEN[0] * WRITTEN[1]
    across = tl.cdiv(ENTRIES, WIDTH)
    channel = tl.program_id(0) // across * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    entry = tl.program_id(0) % across * WIDTH + tl.arange(0, WIDTH)[None, :]
    images += client * batch * (READ[0] * READ[1] * READ[2])
    gradient += client * pixels * CHANNELS + channel
    sums = tl.zeros((HEIGHT, WIDTH), tl.float32)
    for turn in range(0, span):
        pixel = (part * span + turn) * DEPTH + tl.arange(0, DEPTH)
        a = tl.load(
            gradient + pixel[None, :] * CHANNELS, (pixel[None, :] < pixels) & (channel < CHANNELS), 0.0
        )
        b = _patches(images, pixel[:, None], entry, pixels, READ, WRITTEN, TAPS, SLIDING, False)
        sums = tl.dot(a, b, sums, input_precision="ieee")
    parts += ((client * tl.num_programs(2) + part) * CHANNELS + channel) * ENTRIES + entry
    tl.store(parts, sums, (channel < CHANNELS) & (entry < ENTRIES))
