"""Scheduling operations on several CUDA streams while they are captured.

The graph then orders only operations that depend on each other, so small kernels run side by side: a layer's
update beside the rest of the backward pass, and the next batch's look-up beside both.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from widefed.compiler.torch_internals import storage_of, storages_in, tensors_in, written_by


@dataclass(frozen=True, eq=False)
class _Launch:
    stream: int
    event: Any
    clock: tuple[int, ...]  # A vector clock: for each stream, its last launch that is known to be done.

    @property
    def number(self) -> int:
        return self.clock[self.stream]


class StreamScheduler:
    """A handler for `Intercept`. The first stream is the current one. Call `join` at the end.

    Another stream may still be reading a temporary, so none is freed until the streams have joined. Once
    `most_held_bytes` bytes are held, they join for good, because kernels that large fill the GPU alone.
    """

    def __init__(self, streams: Sequence[Any], most_held_bytes: int) -> None:
        self._streams, self._most_held_bytes = streams, most_held_bytes
        self._start = _Launch(0, streams[0].record_event(), (0,) * len(streams))
        self._latest: dict[int, _Launch] = {0: self._start}
        self._writer: dict[object, _Launch] = {}
        self._readers: dict[object, list[_Launch]] = defaultdict(list)
        self._held: list[Tensor] = []
        self._held_bytes = self._count = 0

    def __call__(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if op.is_view or not self._latest:
            return op(*args, **kwargs)
        given = storages_in((args, kwargs))
        written = storages_in(written_by(op, args, kwargs))
        dependencies = [self._writer.get(storage, self._start) for storage in given] or [self._start]
        dependencies += [reader for storage in written for reader in self._readers.pop(storage, ())]
        index, clock = self._wait_for(dependencies)
        with torch.cuda.stream(self._streams[index]):
            result = op(*args, **kwargs)
        self._count += 1
        clock[index] = self._count
        launch = self._latest[index] = _Launch(index, self._streams[index].record_event(), tuple(clock))
        created = {
            storage_of(tensor): tensor for tensor in tensors_in(result) if storage_of(tensor) not in given
        }
        for storage in given - written:
            self._readers[storage].append(launch)
        self._writer |= dict.fromkeys(written | created.keys(), launch)
        self._held += created.values()
        self._held_bytes += sum(tensor.untyped_storage().nbytes() for tensor in created.values())
        if self._held_bytes > self._most_held_bytes:
            self.join()
        return result

    def _wait_for(self, dependencies: list[_Launch]) -> tuple[int, list[int]]:
        """Choose a stream and make it wait. Returns it with its next launch's clock."""
        needed = [max(numbers) for numbers in zip(*(each.clock for each in dependencies), strict=True)]
        last = [self._latest.get(index, self._start).clock[index] for index in range(len(self._streams))]
        # A stream whose work must all be awaited anyway costs nothing. Otherwise take the least recent.
        free = [index for index, number in enumerate(last) if number <= needed[index]]
        index = max(free, key=last.__getitem__) if free else last.index(min(last))
        if index not in self._latest:
            self._streams[index].wait_event(self._start.event)
        clock = list(self._latest.get(index, self._start).clock)
        for each in sorted(dependencies, key=lambda each: -each.number):
            if each.number > clock[each.stream]:
                self._streams[index].wait_event(each.event)
                clock = list(map(max, clock, each.clock))
        return index, clock

    def join(self) -> None:
        """Make the first stream wait for the others, and leave later operations to it."""
        for index, launch in self._latest.items():
            if index:
                self._streams[0].wait_event(launch.event)
        self._latest.clear()
        self._held.clear()
