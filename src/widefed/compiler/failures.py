"""The error of a stacked step that failed, after which a run falls back to a slower way of training."""

import torch

from widefed.compiler.graphs import Unsupported
from widefed.errors import InputError, RunError, one_line


class StepFailed(Exception):
    """A kernel or a captured step raised, or gave wrong numbers. The stack's state is lost."""


class as_step_failure:
    """Convert errors, except running out of memory, because a run's path must not depend on free memory.

    With `contextmanager`, Python 3.13 ties the error to its traceback in a reference cycle, which would
    keep the failed stack in memory while the next one is built.
    """

    def __enter__(self) -> None:
        pass

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if isinstance(error, StepFailed | MemoryError | torch.OutOfMemoryError | InputError | RunError):
            return
        if isinstance(error, Exception):
            raise StepFailed(str(error) if isinstance(error, Unsupported) else one_line(error)) from error
