"""Placing a program's temporaries in one block of memory. A place is reused once its last reader has run."""

import bisect
import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from widefed.compiler.ir.expressions import Buffer
from widefed.compiler.ir.fusion import Step

ALIGNMENT = 64
# Buffers whose sizes are multiples of a page would otherwise compete for the same sets of the cache.
PAGE, STAGGER = 4096, 5 * ALIGNMENT
LARGE_BLOCK = 32 << 20


class Arenas:
    """Each thread's memory for temporaries. Programs share it, because none keeps anything there."""

    def __init__(self) -> None:
        self._blocks: dict[int, Tensor] = {}

    def of(self, thread: int, size: int) -> Tensor:
        if thread not in self._blocks or len(self._blocks[thread]) < size:
            self._blocks.pop(thread, None)
            self._blocks[thread] = torch.empty(size + ALIGNMENT, dtype=torch.uint8, device="cpu")
        return self._blocks[thread]

    def make_room(self) -> None:
        """Free large blocks, before other work takes much memory."""
        if any(len(block) >= LARGE_BLOCK for block in self._blocks.values()):
            self._blocks.clear()


def place_temporaries(stages: Sequence[Step], kept: Sequence[Buffer]) -> tuple[dict[Buffer, int], int]:
    """Each temporary's offset in bytes, and the block's size. Those in `kept` have a place throughout."""
    groups = [list(group) for _, group in itertools.groupby(stages, lambda stage: stage.loop or stage)]
    used = [
        [b for stage in group for b in sorted(stage.reads | stage.writes, key=_size) if b.is_temporary]
        for group in groups
    ]
    last_use = {buffer: at for at, buffers in enumerate(used) for buffer in buffers}
    offsets: dict[Buffer, int] = {}
    taken: list[tuple[int, int]] = []
    end = 0
    for at, buffers in enumerate([kept, *used], -1):
        for buffer in buffers:
            if buffer not in offsets:
                offsets[buffer] = _first_gap(taken, _size(buffer))
                bisect.insort(taken, (offsets[buffer], offsets[buffer] + _size(buffer)))
                end = max(end, taken[-1][1])
        for buffer in set(buffers).difference(kept):
            if last_use[buffer] == at:
                taken.remove((offsets[buffer], offsets[buffer] + _size(buffer)))
    return offsets, end


def _size(buffer: Buffer) -> int:
    size = -(-max(1, buffer.size) * buffer.dtype.itemsize // ALIGNMENT) * ALIGNMENT
    return size if size % PAGE else size + STAGGER


def _first_gap(taken: Sequence[tuple[int, int]], size: int) -> int:
    start = 0
    for first, stop in taken:
        if first - start >= size:
            break
        start = stop
    return start
