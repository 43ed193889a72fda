"""Kernels that pad and max-pool images, vectorised along their rows.

Stacks are contiguous, with axes [client, batch, channel, height, width]. PyTorch's own kernels process this
layout one number at a time.
"""

import functools
import itertools
import math

import torch
from torch import Tensor

from widefed.compiler.cpu.codegen import INDEX, Kernel, KernelBuilder, Value
from widefed.compiler.cpu.recording import launch
from widefed.compiler.geometry import Pair

# The pooling kernels pair up even and odd lanes.
POOL_WINDOW = 2, 2


def pad(images: Tensor, padding: Pair) -> Tensor:
    """Add this many zeros above and below, and on each side."""
    if not any(padding):
        return images
    *leading, height, width = images.shape
    result = images.new_empty((*leading, height + 2 * padding[0], width + 2 * padding[1]))
    launch(_pad_kernel(images.dtype, images.shape[1:], padding), images, result)
    return result


def max_pool(images: Tensor) -> tuple[Tensor, Tensor]:
    """Each 2×2 window's largest value, and its index in the flattened image."""
    *leading, height, width = images.shape
    result = images.new_empty((*leading, height // 2, width // 2))
    indices = images.new_empty(result.shape, dtype=torch.int64)
    launch(_pool_kernel(images.dtype, images.shape[1:]), images, result, indices)
    return result, indices


def max_pool_backward(gradient: Tensor, indices: Tensor, shape: torch.Size) -> Tensor:
    """The gradient of images of this `shape`, from that of their pooled values."""
    result = gradient.new_zeros(shape) if shape[3] % 2 or shape[4] % 2 else gradient.new_empty(shape)
    launch(_pool_backward_kernel(gradient.dtype, shape[1:]), result, gradient, indices)
    return result


@functools.cache
def _pad_kernel(dtype: torch.dtype, shape: torch.Size, padding: Pair) -> Kernel:
    builder = KernelBuilder(dtype, 2)
    batch, channels, height, width = shape
    top, side = padding
    wider = width + 2 * side
    area = (height + 2 * top) * wider
    item = builder.work_item(batch * channels)
    source = builder.address(builder.tensors[0], item, [math.prod(shape), height * width])
    target = builder.address(builder.tensors[1], item, [batch * channels * area, area])
    for first, done in itertools.product((0, area - top * wider), range(0, top * wider, builder.lanes)):
        builder.store(builder.zero, builder.offset(target, first + done), top * wider - done)
    for row in builder.loop(height):
        read, written = builder.address(source, [row], [width]), builder.address(target, [row], [wider])
        for done in range(0, wider, builder.lanes):
            values = builder.load(builder.offset(read, done - side), side + width - done, skip=side - done)
            builder.store(values, builder.offset(written, top * wider + done), wider - done)
    return builder.compile()


class _WindowRow:
    """A pooling kernel's work item. It points into the images, the pooled values and their indices."""

    def __init__(self, builder: KernelBuilder, shape: torch.Size) -> None:
        batch, channels, height, width = shape
        windows = height // 2 * (width // 2)
        pooled_strides = [batch * channels * windows, windows, width // 2]
        item = builder.work_item(batch * channels, height // 2)
        self.images = builder.address(builder.tensors[0], item, [math.prod(shape), height * width, 2 * width])
        self.values = builder.address(builder.tensors[1], item, pooled_strides)
        self.indices = builder.address(builder.tensors[2], item, pooled_strides, INDEX)
        self._builder = builder
        self._corner = builder.splat(builder.code.mul(item[2], INDEX(2 * width)))

    def every_second_index(self, first: int) -> Value:
        steps = self._corner.type([first + 2 * lane for lane in range(self._builder.lanes)])
        return self._builder.code.add(self._corner, steps)


@functools.cache
def _pool_kernel(dtype: torch.dtype, shape: torch.Size) -> Kernel:
    builder = KernelBuilder(dtype, 3)
    code, lanes = builder.code, builder.lanes
    row, width = _WindowRow(builder, shape), shape[3]
    for done in range(0, width // 2, lanes):
        count, candidates = width // 2 - done, []
        for first in (2 * done, width + 2 * done):
            low, high = (
                builder.load(builder.offset(row.images, first + k), 2 * count - k) for k in (0, lanes)
            )
            for odd in (0, 1):
                values = builder.shuffle(low, high, range(odd, 2 * lanes, 2))
                candidates.append((values, row.every_second_index(first + odd)))
        best, best_index = candidates[0]
        for value, index in candidates[1:]:
            # As in PyTorch, the first of equal values wins, and a NaN beats everything.
            better = code.or_(code.fcmp_ordered(">", value, best), code.fcmp_unordered("uno", value, value))
            best, best_index = code.select(better, value, best), code.select(better, index, best_index)
        builder.store(best, builder.offset(row.values, done), count)
        builder.store(best_index, builder.offset(row.indices, done, INDEX), count)
    return builder.compile()


@functools.cache
def _pool_backward_kernel(dtype: torch.dtype, shape: torch.Size) -> Kernel:
    builder = KernelBuilder(dtype, 3)
    code, lanes = builder.code, builder.lanes
    row, width = _WindowRow(builder, shape), shape[3]
    interleaved = [lane // 2 + lane % 2 * lanes for lane in range(2 * lanes)]
    for done in range(0, width // 2, lanes):
        count = width // 2 - done
        gradient = builder.load(builder.offset(row.values, done), count)
        indices = builder.load(builder.offset(row.indices, done, INDEX), count, INDEX)
        for first in (2 * done, width + 2 * done):
            won = [code.icmp_signed("==", indices, row.every_second_index(first + odd)) for odd in (0, 1)]
            even, odd = (code.select(mask, gradient, builder.zero) for mask in won)
            for half in (0, lanes):
                values = builder.shuffle(even, odd, interleaved[half : half + lanes])
                builder.store(values, builder.offset(row.images, first + half), 2 * count - half)
    return builder.compile()
