"""Steps that recur are captured once and replayed: as a CUDA graph on a GPU, and as a tape on the CPU."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import Tensor

from widefed.compiler.cpu.tape import Tape
from widefed.compiler.gpu.capture import CudaGraphs, Step
from widefed.compiler.replay_check import State, require_same_effect

# Capturing costs a few steps' time. A GPU also needs real steps first, to set up its libraries.
STEPS_BEFORE_CAPTURE = 3
# Bounds the memory that cohorts of ever new shapes can take.
MOST_SHAPES = 512
MOST_BYTES_KEPT_BY_TAPES = 32 << 20


@dataclass
class _Shape:
    steps_taken: int = 0
    replay: Step | None = None
    marathon: Callable[[Tensor, Tensor], None] | None = None
    steps_checked: int = 0


class Replayer:
    """Every step is a real one, so warming up and capturing leave no trace."""

    def __init__(self, device: torch.device, steps_before_capture: float = STEPS_BEFORE_CAPTURE) -> None:
        self._patience = steps_before_capture
        self._known: OrderedDict[Hashable, _Shape] = OrderedDict()
        self._room = MOST_BYTES_KEPT_BY_TAPES
        self._device = device

    @cached_property
    def _gpu(self) -> CudaGraphs | None:
        return CudaGraphs(self._device) if self._device.type == "cuda" else None

    def run(
        self,
        key: Hashable,
        step: Step,
        current: Tensor,
        schedule: Tensor,
        state: Callable[[], State] | None = None,
    ) -> None:
        """Take `step` for each entry of `schedule`, which it finds in `current`: [steps, clients, batch].

        It must read and write the same tensors whenever it has this `key`. Given the `state` that it
        changes, a capture is checked before its first replay, which has other rows than it was made with.
        """
        shape = self._known.setdefault(key, _Shape())
        self._known.move_to_end(key)
        for position in range(len(schedule)):
            if shape.replay:
                # Only a second step shows that a fused loop moves on through its schedule.
                checked = min(2 if shape.marathon else 1, len(schedule) - position)
                if state and shape.steps_checked < checked:
                    both = current, schedule[position : position + checked]
                    require_same_effect(partial(_each, step, *both), partial(_replay, shape, *both), state())
                    shape.steps_checked = checked
                _replay(shape, current, schedule[position:])
                break
            current.copy_(schedule[position])
            if shape.steps_taken < self._patience:
                shape.steps_taken += 1
                step()
            elif self._gpu:
                shape.replay = self._gpu.capture(step)
            else:
                shape.replay = tape = Tape(step, self._room)
                self._room, shape.marathon = tape.room, tape.marathon(current.shape[1])
        if len(self._known) > MOST_SHAPES:
            self._known.popitem(last=False)


def _each(step: Step, current: Tensor, schedule: Tensor) -> None:
    for rows in schedule:
        current.copy_(rows)
        step()


def _replay(shape: _Shape, current: Tensor, schedule: Tensor) -> None:
    assert shape.replay
    if shape.marathon:
        shape.marathon(current[0], schedule[:, 0])
    else:
        _each(shape.replay, current, schedule)
