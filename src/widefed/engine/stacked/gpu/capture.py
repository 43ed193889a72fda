"""Capturing steps as CUDA graphs."""

import functools
from collections.abc import Callable

import torch

from widefed.engine.internals import Intercept
from widefed.engine.stacked.gpu.streams import Spread

Step = Callable[[], None]

STREAMS = 6


@functools.cache
def _streams_of(device: torch.device) -> list[torch.cuda.Stream]:
    streams = [torch.cuda.Stream(device) for _ in range(STREAMS)]
    # cuBLAS keeps a workspace for each stream from its first use, which must not lie in a graph's memory.
    for stream in streams:
        with torch.cuda.stream(stream):
            square = torch.ones(2, 2, device=device)
            torch.addmm(square[0], square, square @ square)
    return streams


class CudaGraphs:
    def __init__(self, device: torch.device) -> None:
        self._streams = _streams_of(device)
        # All graphs share the first one's memory, which is safe because no temporary outlives a step.
        self._first: torch.cuda.CUDAGraph | None = None

    def capture(self, step: Step) -> Step:
        """Take `step`, and return what takes it again."""
        graph, main = torch.cuda.CUDAGraph(), self._streams[0]
        pool = None if self._first is None else self._first.pool()
        try:
            # The outer context restores the stream even when a failed capture's own exit does not.
            with torch.cuda.stream(main), torch.cuda.graph(graph, pool, main):
                spread = Spread(self._streams)
                try:
                    with Intercept(spread):
                        step()
                finally:
                    spread.join()
        except RuntimeError:
            # An operation cannot be captured. Nothing has run, and the plain step still can.
            step()
            return step
        self._first = self._first or graph
        graph.replay()  # Capturing records kernels without running them.
        return graph.replay
