"""The device of a run, and the process-wide state that its results depend on."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from widefed.compiler.precision import cudnn_without_tf32
from widefed.compiler.torch_internals import overridden
from widefed.config.settings import Settings
from widefed.errors import InputError
from widefed.launch import find_launch
from widefed.randomness import fork_global_rngs


def find_device(settings: Settings) -> torch.device:
    if settings.device == "cpu" or (settings.device == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise InputError("device is cuda, but PyTorch finds no CUDA GPU here. Use cpu or auto.")
    return torch.device("cuda", torch.cuda.current_device())


@contextmanager
def repeatable(device: torch.device, threads: int | None = None) -> Iterator[None]:
    """The process-wide state that a run's bits depend on. All of it is put back afterwards."""
    cudnn = torch.backends.cudnn
    with fork_global_rngs(device), ExitStack() as undo:
        if device.type == "cuda":  # cuDNN would otherwise pick kernels by timing them, and round to TF32.
            undo.enter_context(overridden(cudnn, benchmark=False, deterministic=True))
            undo.enter_context(cudnn_without_tf32())
        # Sums are split among threads, so the same bits need the same number of them.
        fits = threads and threads <= (os.cpu_count() or 1) and not find_launch()
        if threads and fits and threads != torch.get_num_threads():
            undo.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(threads)
        yield
