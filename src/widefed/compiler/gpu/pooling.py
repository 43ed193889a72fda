"""Triton kernels for max-pooling with windows edge to edge, on images [..., height, width, channel]."""

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = tl.constexpr(512)


@triton.jit(do_not_specialize=["count"])
def _pool(
    images: tl.tensor,
    result: tl.tensor,
    indices: tl.tensor,
    count: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    WINDOW: tl.constexpr,
) -> None:
    DOWN: tl.constexpr = HEIGHT // WINDOW[0]
    ACROSS: tl.constexpr = WIDTH // WINDOW[1]
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    pixel = index // CHANNELS
    corner = pixel // ACROSS % DOWN * WINDOW[0] * WIDTH + pixel % ACROSS * WINDOW[1]
    images += pixel // (DOWN * ACROSS) * (HEIGHT * WIDTH * CHANNELS) + index % CHANNELS
    best, best_index = tl.full((BLOCK,), float("-inf"), result.dtype.element_ty), corner
    for tap in tl.static_range(WINDOW[0] * WINDOW[1]):
        here = corner + tap // WINDOW[1] * WIDTH + tap % WINDOW[1]
        value = tl.load(images + here * CHANNELS, pixel < count)
        # As in PyTorch, the first of equal values wins, and a NaN beats everything.
        better = (value > best) | (value != value)
        best, best_index = tl.where(better, value, best), tl.where(better, here, best_index)
    tl.store(result + index, best, pixel < count)
    tl.store(indices + index, best_index, pixel < count)


@triton.jit(do_not_specialize=["count"])
def _unpool(
    gradient: tl.tensor,
    indices: tl.tensor,
    result: tl.tensor,
    count: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    WINDOW: tl.constexpr,
) -> None:
    DOWN: tl.constexpr = HEIGHT // WINDOW[0]
    ACROSS: tl.constexpr = WIDTH // WINDOW[1]
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    pixel = index // CHANNELS
    image, here = pixel // (HEIGHT * WIDTH), pixel % (HEIGHT * WIDTH)
    y, x = here // WIDTH // WINDOW[0], here % WIDTH // WINDOW[1]
    window = ((image * DOWN + y) * ACROSS + x) * CHANNELS + index % CHANNELS
    pooled = (pixel < count) & (y < DOWN) & (x < ACROSS)
    won = tl.load(indices + window, pooled, -1) == here
    tl.store(result + index, tl.where(won, tl.load(gradient + window, pooled), 0.0), pixel < count)


def pool(images: Tensor, window: list[int]) -> tuple[Tensor, Tensor]:
    """Each window's largest value, and its index in the flattened image."""
    *leading, height, width, channels = images.shape
    result = images.new_empty((*leading, height // window[0], width // window[1], channels))
    indices = torch.empty_like(result, dtype=torch.int64)
    grid = (triton.cdiv(result.numel(), BLOCK.value),)
    _pool[grid](images, result, indices, result.numel() // channels, height, width, channels, tuple(window))
    return result, indices


def unpool(gradient: Tensor, indices: Tensor, size: list[int], window: list[int]) -> Tensor:
    """The gradient of images of this `size`, from that of their pooled values."""
    *leading, _, _, channels = gradient.shape
    result = gradient.new_empty((*leading, *size, channels))
    grid = (triton.cdiv(result.numel(), BLOCK.value),)
    _unpool[grid](gradient, indices, result, result.numel() // channels, *size, channels, tuple(window))
    return result
