"""The error of a stacked step that failed, after which a run falls back to a slower way of training."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from widefed.compiler.graphs import Unsupported
from widefed.errors import InputError, RunError, one_line


class StepFailed(Exception):
    """A kernel or a captured step raised, or gave wrong numbers. The stack's state is lost."""


@contextmanager
def as_step_failure() -> Iterator[None]:
    """Convert errors, except running out of memory, because a run's path must not depend on free memory."""
    try:
        yield
    except (StepFailed, MemoryError, torch.OutOfMemoryError, InputError, RunError):
        raise
    except Unsupported as error:
        raise StepFailed(str(error)) from error
    except Exception as error:
        raise StepFailed(one_line(error)) from error
