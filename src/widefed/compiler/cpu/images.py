"""A CPU kernel that looks up images, scales, shifts, mirrors and erases them, in one pass over the pixels.

A line of pixels is one vector, which LLVM divides among the registers of the processor.
"""

import ctypes
import functools

import numpy as np
import torch
from torch import Tensor

from widefed.compiler.cpu.accesses import prefetch
from widefed.compiler.cpu.assembly import ELEMENTS, Assembly, Vector, listed, repeated
from widefed.compiler.cpu.jit import addresses_of
from widefed.compiler.cpu.render import Kernel
from widefed.compiler.cpu.targets import Target
from widefed.compiler.cpu.threads import parallel_for
from widefed.data.augmentation import Changes
from widefed.data.federation import Indices

REAL_TYPES = (torch.float32, torch.float64)
MAX_WIDTH = 512  # The code grows with the width.
VALUES_PER_THREAD = 1 << 16
CACHE_LINE_BYTES = 64
# An image's entry in the table has its address, its shift, whether it is mirrored, and its hole's corners.
COLUMNS = 8


class ImageLookup:
    """Gives (pool[rows] − mean)/deviation with `Changes` applied, in the same bits as PyTorch does."""

    def __init__(self, pool: Tensor, by_channel: Tensor, target: Target) -> None:
        """`pool` is contiguous. `by_channel` is [channels, 3], with each one's mean, deviation and black."""
        self._pool, self._by_channel = pool, by_channel.contiguous()
        (self._entry,) = addresses_of([look_up_kernel(pool.shape[1:], pool.dtype, by_channel.dtype)], target)
        # A shifted line reaches into its neighbours, so the first and last images are read from copies.
        self._ends = pool[[0, 0, -1, -1]]

    def __call__(self, rows: Indices, changes: Changes, out: Tensor) -> None:
        pool, size = self._pool, self._pool[0].nbytes
        assert out.is_contiguous()
        assert (out.shape, out.dtype) == ((len(rows), *pool.shape[1:]), self._by_channel.dtype)
        if rows.min() < 0 or rows.max() >= len(pool):
            raise IndexError(f"A row number is out of bounds for {len(pool)} rows.")
        table = np.zeros((len(rows) + 1, COLUMNS), np.int64)  # Each image prefetches the next.
        addresses = table[:-1, 0]
        addresses[:] = pool.data_ptr() + rows * size
        addresses[rows == 0] = self._ends[1].data_ptr()
        addresses[rows == len(pool) - 1] = self._ends[2].data_ptr()
        columns = *changes.shift, changes.mirrored, *changes.hole_start, *changes.hole_stop
        for position, column in enumerate(columns, 1):
            table[:-1, position] = column
        arguments = (ctypes.c_void_p * 3)(table.ctypes.data, self._by_channel.data_ptr(), out.data_ptr())
        parallel_for(0, len(rows), max(1, VALUES_PER_THREAD // pool[0].numel()), self._entry, arguments)


@functools.cache
def look_up_kernel(shape: torch.Size, stored: torch.dtype, real: torch.dtype) -> Kernel:
    """Its work items are images, and its words the addresses of the table, `by_channel` and the output."""
    (channels, height, width), code = shape, Assembly()
    table, by_channel, out = (code.word("ptr") for _ in range(3))
    pixel, number, x = ELEMENTS[stored], ELEMENTS[real], listed("i32", range(width))
    image_type = f"[{channels} x [{height} x [{width} x {{}}]]]".format

    def at(kind: str, pointer: str, *indices: object) -> str:
        return code.value(f"getelementptr {kind}, ptr {pointer}, {', '.join(f'i64 {i}' for i in indices)}")

    def entry(pointer: str, kind: str, count: int, row: str, column: int) -> str:
        return code.value(f"load {kind}, ptr {at(f'[{count} x {kind}]', pointer, row, column)}")

    def vector(instruction: str, element: str = number) -> Vector:
        return Vector(code.value(instruction), element, width)

    def in_every_lane(column: str) -> Vector:
        return code.splat(code.value(f"trunc i64 {column} to i32"), "i32", width)

    for image in code.loop("%first", "%stop"):
        address, down, right, mirrored, top, left, bottom, end, ahead = (
            entry(table, "i64", COLUMNS, image, column) for column in range(COLUMNS + 1)
        )
        pixels, following = (code.value(f"inttoptr i64 {each} to ptr") for each in (address, ahead))
        source_x = vector(f"add {x}, {in_every_lane(right).name}", "i32")
        x_inside = vector(f"icmp ult {source_x}, {repeated(width, torch.int32, width).name}", "i1")
        past_left, past_end = (
            vector(f"icmp sle {in_every_lane(each)}, {x.name}", "i1") for each in (left, end)
        )
        x_in_hole = vector(f"icmp ugt {past_left}, {past_end.name}", "i1")
        for is_mirrored in code.branches(code.value(f"icmp ne i64 {mirrored}, 0")):
            for channel in code.loop(0, channels):
                mean, deviation, black = (
                    code.splat(entry(by_channel, number, 3, channel, column), number, width)
                    for column in range(3)
                )
                for y in code.loop(0, height):
                    for offset in range(0, width * stored.itemsize, CACHE_LINE_BYTES):
                        prefetch(code, code.offset(at(image_type(pixel), following, 0, channel, y), offset))
                    source_y = code.value(f"add i64 {y}, {down}")
                    y_inside = code.value(f"icmp ult i64 {source_y}, {height}")
                    read_y = code.value(f"select i1 {y_inside}, i64 {source_y}, i64 {y}")
                    source = at(image_type(pixel), pixels, 0, channel, read_y, right)
                    line = vector(f"load <{width} x {pixel}>, ptr {source}, align 1", pixel)
                    if stored == torch.uint8:
                        line = vector(f"sitofp {vector(f'zext {line} to {x.type}', 'i32')} to {black.type}")
                        line = vector(f"fdiv {vector(f'fsub {line}, {mean.name}')}, {deviation.name}")
                    line = vector(
                        f"select i1 {y_inside}, {vector(f'select {x_inside}, {line}, {black}')}, {black}"
                    )
                    line = code.shuffle(line, line, range(width)[::-1]) if is_mirrored else line
                    past_top, past_bottom = (
                        code.value(f"icmp sle i64 {each}, {y}") for each in (top, bottom)
                    )
                    erased = vector(f"select {x_in_hole}, {repeated(0, real, width)}, {line}")
                    line = vector(
                        f"select i1 {code.value(f'icmp ugt i1 {past_top}, {past_bottom}')}, {erased}, {line}"
                    )
                    code.effect(
                        f"store {line}, ptr {at(image_type(number), out, image, channel, y)}, align 1"
                    )
    return Kernel(code.text(), frozenset(code.declarations), [], [], 1)
