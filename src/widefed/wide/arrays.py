"""What callers pass, as tensors."""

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


def unit(vectors: Tensor) -> Tensor:
    """Along the last axis. A zero vector stays zero."""
    lengths: Tensor = torch.linalg.vector_norm(vectors, dim=-1, keepdim=True)
    return vectors / lengths.clamp(min=torch.finfo(vectors.dtype).tiny)


def require_alike_repeats(*shapes: torch.Size) -> torch.Size:
    try:
        return torch.Size(np.broadcast_shapes(*shapes))
    except ValueError:
        raise InputError(
            f"The axes for repeats do not match: {' and '.join(str(list(each)) for each in shapes)}."
        ) from None
