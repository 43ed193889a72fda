"""Steps that recur are captured once and replayed: as a CUDA graph on a GPU, and as a tape on the CPU."""

from collections import OrderedDict
from collections.abc import Callable, Hashable

import torch

from widefed.engine.stacked.tape import Tape

Step = Callable[[], None]

# Capturing costs a few steps' time. A GPU also needs real steps first, to set up its libraries.
STEPS_BEFORE_CAPTURE = 3
# Bounds the memory that cohorts of ever new shapes can take.
MOST_SHAPES = 512


class Replayer:
    """Each call of `run` takes exactly one real step, so warming up and capturing leave no trace."""

    def __init__(self, device: torch.device, steps_before_capture: int = STEPS_BEFORE_CAPTURE) -> None:
        self._patience = steps_before_capture
        self._known: OrderedDict[Hashable, int | Step] = OrderedDict()
        self._gpu = _CudaGraphs() if device.type == "cuda" else None

    def run(self, key: Hashable, step: Step) -> None:
        """Take `step`, which must read and write the same tensors whenever it has this `key`."""
        known = self._known.setdefault(key, 0)
        self._known.move_to_end(key)
        if not isinstance(known, int):
            known()
        elif known >= self._patience:
            self._known[key] = self._gpu.capture(step) if self._gpu else Tape(step)
        else:
            self._known[key] = known + 1
            if self._gpu:
                self._gpu.warm_up(step)
            else:
                step()
        if len(self._known) > MOST_SHAPES:
            self._known.popitem(last=False)


class _CudaGraphs:
    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()
        # All graphs share the first one's memory, which is safe because no temporary outlives a step.
        self._first: torch.cuda.CUDAGraph | None = None

    def warm_up(self, step: Step) -> None:
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            step()
        torch.cuda.current_stream().wait_stream(self._stream)

    def capture(self, step: Step) -> Step:
        graph = torch.cuda.CUDAGraph()
        pool = None if self._first is None else self._first.pool()
        try:
            # The outer context restores the stream even when a failed capture's own exit does not.
            with torch.cuda.stream(self._stream), torch.cuda.graph(graph, pool, self._stream):
                step()
        except RuntimeError:
            # An operation cannot be captured. Nothing has run, and the plain step still can.
            step()
            return step
        self._first = self._first or graph
        graph.replay()  # Capturing records kernels without running them.
        return graph.replay
