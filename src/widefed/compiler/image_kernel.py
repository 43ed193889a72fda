"""A CPU kernel that looks up images, scales, shifts, mirrors and erases them, in one pass over the pixels.

A line of pixels is one vector, which LLVM divides among the registers of whatever processor this is.
"""

import ctypes
import functools
from typing import Any

import numpy as np
import torch
from llvmlite import binding
from torch import Tensor

from widefed.data.augmentation import Changes
from widefed.data.federation import Indices

TYPES = {torch.uint8: "i8", torch.float32: "float", torch.float64: "double"}
MAX_WIDTH = 512  # The code grows with the width.
VALUES_PER_THREAD = 1 << 16
CACHE_LINE_BYTES = 64
# An image's entry in the table: where it is, its shift, and its hole.
COLUMNS = ("address", "down", "right", "mirrored", "top", "left", "bottom", "end")

# Part of PyTorch's stable C interface, so the kernel runs on PyTorch's own threads.
_parallel_for = ctypes.CDLL(torch._C.__file__).torch_parallel_for
_parallel_for.argtypes = [*[ctypes.c_int64] * 3, ctypes.c_void_p, ctypes.c_void_p]


class ImageLookup:
    """Gives (pool[rows] − mean)/deviation with `Changes` applied, in the same bits as PyTorch does."""

    def __init__(self, pool: Tensor, by_channel: Tensor) -> None:
        """`pool` is contiguous. `by_channel` is [channels, 3], with each one's mean, deviation and black."""
        self._pool, self._by_channel = pool, by_channel.contiguous()
        self._code = _compiled(pool.shape[1:], pool.dtype, by_channel.dtype)
        self._entry = self._code.get_function_address("look_up")
        # A shifted line reaches into its neighbours, so the first and last images are read from copies.
        self._ends = pool[[0, 0, -1, -1]]

    def __call__(self, rows: Indices, changes: Changes, out: Tensor) -> None:
        pool, size = self._pool, self._pool[0].nbytes
        assert out.is_contiguous()
        assert (out.shape, out.dtype) == ((len(rows), *pool.shape[1:]), self._by_channel.dtype)
        if rows.min() < 0 or rows.max() >= len(pool):
            raise IndexError(f"A row number is out of bounds for {len(pool)} rows.")
        table = np.zeros((len(rows) + 1, len(COLUMNS)), np.int64)  # Each image prefetches the next.
        addresses = table[:-1, 0]
        addresses[:] = pool.data_ptr() + rows * size
        addresses[rows == 0] = self._ends[1].data_ptr()
        addresses[rows == len(pool) - 1] = self._ends[2].data_ptr()
        columns = *changes.shift, changes.mirrored, *changes.hole_start, *changes.hole_stop
        for position, column in enumerate(columns, 1):
            table[:-1, position] = column
        arguments = (ctypes.c_void_p * 3)(table.ctypes.data, self._by_channel.data_ptr(), out.data_ptr())
        _parallel_for(0, len(rows), max(1, VALUES_PER_THREAD // pool[0].numel()), self._entry, arguments)


@functools.cache
def _compiled(shape: torch.Size, stored: torch.dtype, real: torch.dtype) -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    host = binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()
    machine = binding.Target.from_default_triple().create_target_machine(*host, jit=True)
    code = binding.create_mcjit_compiler(binding.parse_assembly(source(shape, stored, real)), machine)
    code.finalize_object()
    return code


def source(shape: torch.Size, stored: torch.dtype, real: torch.dtype) -> str:
    """LLVM's text for look_up(first image, stop, [table, values by channel, output])."""
    (channels, height, width), pixel, number = shape, TYPES[stored], TYPES[real]
    pixels, line, indices, flags = (f"<{width} x {each}>" for each in (pixel, number, "i32", "i1"))
    forwards, backwards = (
        f"<{', '.join(f'i32 {x}' for x in range(width)[::direction])}>" for direction in (1, -1)
    )

    def loaded(array: str, kind: str, *names: str) -> str:
        return "\n".join(
            f"%{name}.at = getelementptr {kind}, ptr %{array}, i64 {position}\n"
            f"%{name} = load {kind}, ptr %{name}.at"
            for position, name in enumerate(names)
        )

    def in_every_lane(kind: str, *names: str) -> str:
        vector = f"<{width} x {kind}>"
        return "\n".join(
            f"%{name}.one = insertelement {vector} poison, {kind} %{name}, i32 0\n"
            f"%{name}.all = shufflevector {vector} %{name}.one, {vector} poison, {indices} zeroinitializer"
            for name in names
        )

    prefetching = "\n".join(
        f"%soon.{offset} = getelementptr i8, ptr %soon, i64 {offset}\n"
        f"call void @llvm.prefetch.p0(ptr %soon.{offset}, i32 0, i32 3, i32 1)"
        for offset in range(0, width * stored.itemsize, CACHE_LINE_BYTES)
    )
    scaling = f"""
        %raw = load {pixels}, ptr %from, align 1
        %whole = zext {pixels} %raw to {indices}
        %real = sitofp {indices} %whole to {line}
        %centred = fsub {line} %real, %mean.all
        %scaled = fdiv {line} %centred, %deviation.all"""
    reading = scaling if stored == torch.uint8 else f"%scaled = load {line}, ptr %from, align 1"
    return f"""
    declare void @llvm.prefetch.p0(ptr, i32, i32, i32)

    define void @look_up(i64 %first, i64 %stop, ptr %arguments) {{
    start:
        {loaded("arguments", "ptr", "table", "constants", "out")}
        br label %image
    image:
        %i = phi i64 [%first, %start], [%next_i, %image_done]
        %entry = getelementptr [{len(COLUMNS)} x i64], ptr %table, i64 %i
        {loaded("entry", "i64", *COLUMNS, "ahead")}
        %image_at = inttoptr i64 %address to ptr
        %shifted_at = getelementptr {pixel}, ptr %image_at, i64 %right
        %ahead_at = inttoptr i64 %ahead to ptr
        %is_mirrored = icmp ne i64 %mirrored, 0
        %dx = trunc i64 %right to i32
        %x0 = trunc i64 %left to i32
        %x1 = trunc i64 %end to i32
        {in_every_lane("i32", "dx", "x0", "x1")}
        %source_x = add {indices} {forwards}, %dx.all
        %x_inside = icmp ult {indices} %source_x, <{", ".join([f"i32 {width}"] * width)}>
        %from_x0 = icmp sge {indices} {forwards}, %x0.all
        %before_x1 = icmp slt {indices} {forwards}, %x1.all
        %x_in_hole = and {flags} %from_x0, %before_x1
        br label %channel
    channel:
        %c = phi i64 [0, %image], [%next_c, %channel_done]
        %own = getelementptr [3 x {number}], ptr %constants, i64 %c
        {loaded("own", number, "mean", "deviation", "black")}
        {in_every_lane(number, "mean", "deviation", "black")}
        br label %line
    line:
        %y = phi i64 [0, %channel], [%next_y, %write]
        %soon = getelementptr [{height} x [{width} x {pixel}]], ptr %ahead_at, i64 %c, i64 %y
        {prefetching}
        %source_y = add i64 %y, %down
        %y_inside = icmp ult i64 %source_y, {height}
        br i1 %y_inside, label %read, label %placed
    read:
        %from = getelementptr [{height} x [{width} x {pixel}]], ptr %shifted_at, i64 %c, i64 %source_y
        {reading}
        %framed = select {flags} %x_inside, {line} %scaled, {line} %black.all
        br i1 %is_mirrored, label %mirror, label %placed
    mirror:
        %reversed = shufflevector {line} %framed, {line} poison, {indices} {backwards}
        br label %placed
    placed:
        %moved = phi {line} [%black.all, %line], [%framed, %read], [%reversed, %mirror]
        %from_top = icmp sge i64 %y, %top
        %above_bottom = icmp slt i64 %y, %bottom
        %y_in_hole = and i1 %from_top, %above_bottom
        br i1 %y_in_hole, label %erase, label %write
    erase:
        %erased = select {flags} %x_in_hole, {line} zeroinitializer, {line} %moved
        br label %write
    write:
        %result = phi {line} [%moved, %placed], [%erased, %erase]
        %to = getelementptr [{channels} x [{height} x [{width} x {number}]]], ptr %out, i64 %i, i64 %c, i64 %y
        store {line} %result, ptr %to, align 1
        %next_y = add i64 %y, 1
        %has_lines = icmp slt i64 %next_y, {height}
        br i1 %has_lines, label %line, label %channel_done
    channel_done:
        %next_c = add i64 %c, 1
        %has_channels = icmp slt i64 %next_c, {channels}
        br i1 %has_channels, label %channel, label %image_done
    image_done:
        %next_i = add i64 %i, 1
        %has_images = icmp slt i64 %next_i, %stop
        br i1 %has_images, label %image, label %done
    done:
        ret void
    }}"""
