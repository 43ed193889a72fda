"""Kernels that pad and pool images whose rows lie along the vectors.

Stacks are contiguous, with axes [client, batch, channel, height, width]. PyTorch's own kernels take this
layout a number at a time.
"""

import functools
import itertools
import math

import torch
from torch import Tensor

from widefed.compiler.cpu.program import INDEX, Kernel, Program, Value
from widefed.compiler.cpu.tape import launch
from widefed.compiler.windows import Pair

# The pooling kernels pair up even and odd lanes.
WINDOW = 2, 2


def padded(images: Tensor, margins: Pair) -> Tensor:
    """With these many zeros above and below, and on each side."""
    if not any(margins):
        return images
    *leading, height, width = images.shape
    result = images.new_empty((*leading, height + 2 * margins[0], width + 2 * margins[1]))
    launch(_padding(images.dtype, images.shape[1:], margins), images, result)
    return result


def pool(images: Tensor) -> tuple[Tensor, Tensor]:
    """Each 2×2 window's largest value, and its place in the image, counted row by row."""
    *leading, height, width = images.shape
    result = images.new_empty((*leading, height // 2, width // 2))
    places = images.new_empty(result.shape, dtype=torch.int64)
    launch(_pooling(images.dtype, images.shape[1:]), images, result, places)
    return result, places


def unpool(gradient: Tensor, places: Tensor, shape: torch.Size) -> Tensor:
    """The gradient of images of this `shape`, from that of their pooled values."""
    result = gradient.new_zeros(shape) if shape[3] % 2 or shape[4] % 2 else gradient.new_empty(shape)
    launch(_unpooling(gradient.dtype, shape[1:]), result, gradient, places)
    return result


@functools.cache
def _padding(dtype: torch.dtype, shape: torch.Size, margins: Pair) -> Kernel:
    program = Program(dtype, 2)
    planes, (height, width), (top, side) = math.prod(shape[:2]), shape[2:], margins
    wider = width + 2 * side
    area = (height + 2 * top) * wider

    def write_plane(indices: list[Value]) -> None:
        source = program.moved(program.tensors[0], indices, [planes * height * width, height * width])
        target = program.moved(program.tensors[1], indices, [planes * area, area])
        for first, done in itertools.product((0, area - top * wider), range(0, top * wider, program.lanes)):
            program.store(program.zero, program.at(target, first + done), top * wider - done)

        def write_row(row: Value, _nothing: list[Value]) -> list[Value]:
            read, written = program.moved(source, [row], [width]), program.moved(target, [row], [wider])
            for done in range(0, wider, program.lanes):
                values = program.load(program.at(read, done - side), side + width - done, skip=side - done)
                program.store(values, program.at(written, top * wider + done), wider - done)
            return []

        program.repeat(height, write_row)

    return program.compile([planes], write_plane)


class _Windows:
    """One row of windows. The kernel's tensors are the images, the pooled values and their places."""

    def __init__(self, program: Program, shape: torch.Size, indices: list[Value]) -> None:
        planes, (height, width) = math.prod(shape[:2]), shape[2:]
        area, count = height * width, height // 2 * (width // 2)
        pooled_strides = [planes * count, count, width // 2]
        self.images = program.moved(program.tensors[0], indices, [planes * area, area, 2 * width])
        self.values = program.moved(program.tensors[1], indices, pooled_strides)
        self.places = program.moved(program.tensors[2], indices, pooled_strides, INDEX)
        self._program = program
        self._corner = program.spread(program.code.mul(indices[2], INDEX(2 * width)))

    def every_second_place(self, first: int) -> Value:
        steps = self._corner.type([first + 2 * lane for lane in range(self._program.lanes)])
        return self._program.code.add(self._corner, steps)


@functools.cache
def _pooling(dtype: torch.dtype, shape: torch.Size) -> Kernel:
    program, width = Program(dtype, 3), shape[3]
    code, lanes = program.code, program.lanes

    def write_row(indices: list[Value]) -> None:
        row = _Windows(program, shape, indices)
        for done in range(0, width // 2, lanes):
            count, candidates = width // 2 - done, []
            for first in (2 * done, width + 2 * done):
                halves = [
                    program.load(program.at(row.images, first + half), 2 * count - half)
                    for half in (0, lanes)
                ]
                candidates += [
                    (
                        program.pick(halves[0], halves[1], range(odd, 2 * lanes, 2)),
                        row.every_second_place(first + odd),
                    )
                    for odd in (0, 1)
                ]
            best, place = candidates[0]
            for value, here in candidates[1:]:
                # As in PyTorch, the first of equal values wins, and a NaN beats everything.
                better = code.or_(
                    code.fcmp_ordered(">", value, best), code.fcmp_unordered("uno", value, value)
                )
                best, place = code.select(better, value, best), code.select(better, here, place)
            program.store(best, program.at(row.values, done), count)
            program.store(place, program.at(row.places, done, INDEX), count)

    return program.compile([math.prod(shape[:2]), shape[2] // 2], write_row)


@functools.cache
def _unpooling(dtype: torch.dtype, shape: torch.Size) -> Kernel:
    program, width = Program(dtype, 3), shape[3]
    code, lanes = program.code, program.lanes
    interleaved = [lane // 2 + lane % 2 * lanes for lane in range(2 * lanes)]

    def write_row(indices: list[Value]) -> None:
        row = _Windows(program, shape, indices)
        for done in range(0, width // 2, lanes):
            count = width // 2 - done
            gradient = program.load(program.at(row.values, done), count)
            places = program.load(program.at(row.places, done, INDEX), count, INDEX)
            for first in (2 * done, width + 2 * done):
                won = [code.icmp_signed("==", places, row.every_second_place(first + odd)) for odd in (0, 1)]
                even, odd = (code.select(mask, gradient, program.zero) for mask in won)
                for half in (0, lanes):
                    values = program.pick(even, odd, interleaved[half : half + lanes])
                    program.store(values, program.at(row.images, first + half), 2 * count - half)

    return program.compile([math.prod(shape[:2]), shape[2] // 2], write_row)
