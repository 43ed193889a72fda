"""Converting and validating the arguments of this package."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from widefed.errors import InputError


def as_reals(values: Any, name: str, like: Tensor | None = None) -> Tensor:
    """Lists and whole numbers become float64. With `like`, the result has its type and device."""
    try:
        tensor = values if isinstance(values, Tensor) else torch.from_numpy(np.array(values))
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} should be an array of numbers.") from error
    if like is not None:
        return tensor.to(like)
    return tensor if tensor.is_floating_point() else tensor.double()


def as_count(value: Any, name: str, least: int) -> int:
    try:
        if value >= least and value == int(value):
            return int(value)
    except (TypeError, ValueError, OverflowError):
        pass
    raise InputError(f"{name} should be a whole number that is at least {least} (got {value!r}).")


def require_non_negative(value: float, name: str) -> None:
    if not 0 <= value < math.inf:
        raise InputError(f"{name} should be a finite number that is at least 0 (got {value}).")


def unit(vectors: Tensor) -> Tensor:
    """Normalise along the last axis. A zero vector stays zero."""
    lengths: Tensor = torch.linalg.vector_norm(vectors, dim=-1, keepdim=True)
    return vectors / lengths.clamp(min=torch.finfo(vectors.dtype).tiny)


def broadcast_repeats(*shapes: torch.Size) -> torch.Size:
    try:
        return torch.Size(np.broadcast_shapes(*shapes))
    except ValueError:
        listed = " and ".join(str(list(shape)) for shape in shapes)
        raise InputError(f"The axes for repeats do not match: {listed}.") from None
