"""Steps that recur are captured once and replayed: as a CUDA graph on a GPU, and as a tape on the CPU."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass

import torch
from torch import Tensor

from widefed.engine.stacked.cpu.tape import Tape
from widefed.engine.stacked.gpu.capture import CudaGraphs, Step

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


class Replayer:
    """Every step is a real one, so warming up and capturing leave no trace."""

    def __init__(self, device: torch.device, steps_before_capture: int = STEPS_BEFORE_CAPTURE) -> None:
        self._patience = steps_before_capture
        self._known: OrderedDict[Hashable, _Shape] = OrderedDict()
        self._room = MOST_BYTES_KEPT_BY_TAPES
        self._gpu = CudaGraphs(device) if device.type == "cuda" else None

    def run(self, key: Hashable, step: Step, current: Tensor, schedule: Tensor) -> None:
        """Take `step` for each entry of `schedule`, which it finds in `current`: [steps, clients, batch].

        It must read and write the same tensors whenever it has this `key`.
        """
        shape = self._known.setdefault(key, _Shape())
        self._known.move_to_end(key)
        for position in range(len(schedule)):
            if shape.marathon:
                shape.marathon(current[0], schedule[position:, 0])
                break
            current.copy_(schedule[position])
            if shape.replay:
                shape.replay()
            elif shape.steps_taken < self._patience:
                shape.steps_taken += 1
                step()
            elif self._gpu:
                shape.replay = self._gpu.capture(step)
            else:
                shape.replay = tape = Tape(step, self._room)
                self._room, shape.marathon = tape.room, tape.marathon(current.shape[1])
        if len(self._known) > MOST_SHAPES:
            self._known.popitem(last=False)
