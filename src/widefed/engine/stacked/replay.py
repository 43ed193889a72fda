"""Steps that recur are captured once and replayed: as a CUDA graph on a GPU, and as a tape on the CPU."""

from collections import OrderedDict
from collections.abc import Hashable

import torch

from widefed.engine.stacked.cpu.tape import Tape
from widefed.engine.stacked.gpu.capture import CudaGraphs, Step

# Capturing costs a few steps' time. A GPU also needs real steps first, to set up its libraries.
STEPS_BEFORE_CAPTURE = 3
# Bounds the memory that cohorts of ever new shapes can take.
MOST_SHAPES = 512
MOST_BYTES_KEPT_BY_TAPES = 16 << 20


class Replayer:
    """Each call of `run` takes exactly one real step, so warming up and capturing leave no trace."""

    def __init__(self, device: torch.device, steps_before_capture: int = STEPS_BEFORE_CAPTURE) -> None:
        self._patience = steps_before_capture
        self._known: OrderedDict[Hashable, int | Step] = OrderedDict()
        self._room = MOST_BYTES_KEPT_BY_TAPES
        self._gpu = CudaGraphs(device) if device.type == "cuda" else None

    def run(self, key: Hashable, step: Step) -> None:
        """Take `step`, which must read and write the same tensors whenever it has this `key`."""
        known = self._known.setdefault(key, 0)
        self._known.move_to_end(key)
        if not isinstance(known, int):
            known()
        elif known >= self._patience:
            self._known[key] = self._gpu.capture(step) if self._gpu else self._tape(step)
        else:
            self._known[key] = known + 1
            step()
        if len(self._known) > MOST_SHAPES:
            self._known.popitem(last=False)

    def _tape(self, step: Step) -> Step:
        tape = Tape(step, self._room)
        self._room = tape.room
        return tape
