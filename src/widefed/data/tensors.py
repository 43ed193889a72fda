"""Converting a user's values to tensors, and checking that they fit in memory."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from widefed import memory
from widefed.errors import InputError, one_line

# Asking how much memory is free reads several files, which is too slow for each of many small clients.
UNCHECKED_BYTES = 1 << 20


def as_tensor(values: Any, owner: str) -> Tensor:
    try:
        tensor = values if isinstance(values, Tensor) else torch.from_numpy(np.array(values, order="C"))
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{owner} must hold arrays of numbers ({one_line(error)}).") from None
    if tensor.is_complex() or tensor.layout != torch.strided:
        raise InputError(f"{owner} must hold dense arrays of real numbers or integers.")
    return tensor.detach().cpu()


def require_room(
    needed: int, purpose: str = "holding the data", remedy: str = "Use fewer or smaller examples."
) -> None:
    if needed > UNCHECKED_BYTES:
        memory.require(needed, torch.device("cpu"), purpose, remedy)
