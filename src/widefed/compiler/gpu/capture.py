"""Capturing steps as CUDA graphs."""

import functools
from collections.abc import Callable

import torch

from widefed import memory
from widefed.compiler.failures import StepFailed
from widefed.compiler.gpu.streams import StreamScheduler
from widefed.compiler.torch_internals import Intercept
from widefed.errors import one_line

Step = Callable[[], None]

STREAMS = 6


@functools.cache
def _streams_of(device: torch.device) -> list[torch.cuda.Stream]:
    streams = [torch.cuda.Stream(device) for _ in range(1 + STREAMS)]
    # cuBLAS keeps a workspace for each stream from its first use, which must not lie in a graph's memory.
    for stream in streams[1:]:
        with torch.cuda.stream(stream):
            square = torch.ones(2, 2, device=device)
            torch.addmm(square[0], square, square @ square)
    return streams


class CudaGraphs:
    def __init__(self, device: torch.device) -> None:
        # Destroying a graph frees its capturing stream's cuBLAS workspace, so that stream runs nothing.
        self._origin, *self._streams = _streams_of(device)
        self._device = device
        self._most_held_bytes = memory.total(device) // 64
        # All graphs share the first one's memory, which is safe because no temporary outlives a step.
        self._first: torch.cuda.CUDAGraph | None = None

    def capture(self, step: Step) -> Step:
        """Take `step`, and return a function that replays it."""
        graph, origin = torch.cuda.CUDAGraph(), self._origin
        pool = None if self._first is None else self._first.pool()
        try:
            # The outer context restores the stream even when a failed capture's own exit does not.
            with torch.cuda.stream(origin), torch.cuda.graph(graph, pool, origin):
                self._record(step)
        except Exception as error:
            # PyTorch 2.11 leaves the generator marked as capturing, and then refuses every draw.
            generator = torch.cuda.default_generators[self._device.index]
            generator.graphsafe_set_state(generator.clone_state())
            # Ending a failed capture raises too, and hides the operation that failed.
            cause = one_line(error.__context__ or error)
            raise StepFailed(f"its CUDA graph could not be captured: {cause}") from error
        self._first = self._first or graph
        graph.replay()  # Capturing records kernels without running them.
        return graph.replay

    def _record(self, step: Step) -> None:
        first = self._streams[0]
        first.wait_stream(self._origin)
        scheduler = StreamScheduler(self._streams, self._most_held_bytes)
        try:
            with torch.cuda.stream(first), Intercept(scheduler):
                step()
        finally:
            scheduler.join()
            self._origin.wait_stream(first)
