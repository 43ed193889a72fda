"""Telling a failed stacked step, which a slower way of training may get past, from other errors."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from widefed.errors import InputError, RunError, one_line


class StepFailed(Exception):
    """A kernel or a captured step raised, or gave wrong numbers. The stack's state is lost."""


@contextmanager
def as_step_failure() -> Iterator[None]:
    """A lack of memory is passed on, because the path that a run takes must not depend on free memory."""
    try:
        yield
    except (StepFailed, MemoryError, torch.OutOfMemoryError, InputError, RunError):
        raise
    except Exception as error:
        raise StepFailed(one_line(error)) from error
