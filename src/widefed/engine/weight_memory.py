"""The memory of a large model's weights, which is shared until it is written to, and reused once it is free.

The allocator maps a large block anew each time, and its page faults cost many times a pass over the block.
"""

import gc
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import wraps
from typing import Any, TypeVar, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from widefed.compiler.torch_internals import lazy_clone, unobserved

LARGE_MODEL_BYTES = 16 << 20

# Through a ParamSpec, pyright would keep the keywords' types but lose their descriptions.
F = TypeVar("F", bound=Callable[..., Any])


def is_large(parameters: Sequence[nn.Parameter]) -> bool:
    """Only plain parameters on the CPU count. A GPU's allocator reuses its blocks by itself."""
    plain = all(type(p) is nn.Parameter and p.is_cpu and p.layout == torch.strided for p in parameters)
    return plain and sum(each.nbytes for each in parameters) >= LARGE_MODEL_BYTES


def shared_copy(tensor: Tensor) -> Tensor:
    """A copy that shares the tensor's memory until either is written to, where that is safe."""
    tensor = tensor.detach()
    with unobserved():
        # A storage that NumPy has seen is not resizable. Its array would be left with the other's memory.
        storage = tensor.untyped_storage()
        if storage.resizable() and storage.nbytes() == tensor.nbytes and not tensor.is_inference():
            with suppress(RuntimeError):  # Such as for pinned memory.
                return lazy_clone(tensor)
        return tensor.clone()


def borrowing_model(function: F) -> F:
    """For a public function, whose copies of the caller's `model` share its memory only during the call.

    PyTorch marks both sides of a shared copy, even after one is gone, and cannot resize a marked tensor.
    """

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        finally:
            if isinstance(model := kwargs.get("model"), nn.Module):
                _end_sharing(model)

    return cast(F, call)


def _end_sharing(module: nn.Module) -> None:
    if is_large(trained := [each for each in module.parameters() if each.requires_grad]):
        gc.collect()  # The last holder keeps the memory, without a copy. Unused copies are in cycles.
        for parameter in trained:
            parameter.data_ptr()  # This counts as a write.


class VectorPool:
    """Vectors as long as the weights. One's memory comes back when no tensor refers to it any more."""

    def __init__(self, length: int, dtype: torch.dtype) -> None:
        self._length, self._dtype = length, dtype
        self._free: list[NDArray[np.uint8]] = []

    def take(self) -> Tensor:
        """Its values are undefined."""
        size = self._length * self._dtype.itemsize
        block = self._free.pop() if self._free else np.empty(size + 64, np.uint8)
        # The rounding of a product can depend on alignment, so this is aligned as PyTorch's memory is.
        lent = block[-block.ctypes.data % 64 :][:size]
        weakref.finalize(lent, self._free.append, block).atexit = False
        return torch.from_numpy(lent).view(self._dtype)

    def clear(self) -> None:
        """Return the free vectors to the system."""
        self._free.clear()


def laid_out_in(vector: Tensor, parameters: Sequence[nn.Parameter]) -> list[Tensor]:
    """Tensors like `parameters` in the memory of `vector`.

    They are not views of it, because tracing tells tensors apart by their storage.
    """
    pieces = vector.split([each.numel() for each in parameters])
    return [
        torch.from_numpy(piece.numpy()).as_strided(like.shape, torch.empty_like(like, device="meta").stride())
        for piece, like in zip(pieces, parameters, strict=True)
    ]
