"""A step that recurs is captured once and replayed: as a CUDA graph, or on the CPU as a list of calls."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import Tensor

from widefed.compiler.cpu.recording import RecordedStep
from widefed.compiler.gpu.capture import CudaGraphs, Step
from widefed.compiler.replay_check import State, require_same_effect

# Capturing costs a few steps' time. A GPU also needs real steps first, to set up its libraries.
STEPS_BEFORE_CAPTURE = 3
# This bounds the memory that is kept when every cohort brings new shapes.
MAX_SHAPES = 512


@dataclass
class _CacheEntry:
    steps_taken: int = 0
    replay: Callable[[Tensor, Tensor], None] | None = None  # It takes `current` and `schedule`.
    is_checked: bool = False


class Replayer:
    """Warming up and capturing use real training steps, so nothing has to be undone."""

    def __init__(self, device: torch.device, steps_before_capture: float = STEPS_BEFORE_CAPTURE) -> None:
        self._steps_before_capture = steps_before_capture
        self._cache: OrderedDict[Hashable, _CacheEntry] = OrderedDict()
        self._device = device

    @cached_property
    def _gpu(self) -> CudaGraphs | None:
        return CudaGraphs(self._device) if self._device.type == "cuda" else None

    def run(
        self, key: Hashable, step: Step, current: Tensor, schedule: Tensor, state: Callable[[], State] | None
    ) -> None:
        """Copy each entry of `schedule` into `current`, of shape [steps, clients, batch], and call `step`.

        `step` must read and write the same tensors whenever it has this `key`. Given the `state` that it
        changes, a capture is checked before its first replay, on other rows than it was captured with.
        """
        entry = self._cache.setdefault(key, _CacheEntry())
        self._cache.move_to_end(key)
        for position in range(len(schedule)):
            if entry.replay:
                if state and not entry.is_checked:
                    args = current, schedule[position : position + 1]
                    require_same_effect(partial(_loop, step, *args), partial(entry.replay, *args), state())
                    entry.is_checked = True
                entry.replay(current, schedule[position:])
                break
            current.copy_(schedule[position])
            if entry.steps_taken < self._steps_before_capture:
                entry.steps_taken += 1
                step()
            elif self._gpu:
                entry.replay = partial(_loop, self._gpu.capture(step))
            else:
                entry.replay = partial(_loop, RecordedStep(step))
        if len(self._cache) > MAX_SHAPES:
            self._cache.popitem(last=False)


def _loop(step: Step, current: Tensor, schedule: Tensor) -> None:
    for rows in schedule:
        current.copy_(rows)
        step()
