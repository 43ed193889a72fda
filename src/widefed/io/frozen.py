"""Frozen weights, which no round changes: telling them apart, their digest, and holding them once."""

import hashlib
from collections.abc import Mapping
from contextlib import suppress
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from widefed.compiler.torch_internals import lazy_clone
from widefed.engine.learner import Learner

# peft keeps the untrained head under this name. It is drawn at random, so no backbone can supply it.
_UNTRAINED_HEAD = "original_module"
_SMALLEST_SHARED_BYTES = 2**16
_HASHED_AT_ONCE = 2**20
# By name, the latest frozen weight that went to a caller who still holds it.
_handed_out: WeakValueDictionary[str, Tensor] = WeakValueDictionary()


def frozen_weights(module: nn.Module) -> dict[str, Tensor]:
    """Those that a folder may leave out. A tied one appears once."""
    return {
        name: parameter
        for name, parameter in module.named_parameters()
        if not parameter.requires_grad and _UNTRAINED_HEAD not in name.split(".")
    }


def fixed_buffers(learner: Learner) -> dict[str, Tensor]:
    """The template's buffers that no round changes, such as a frozen BatchNorm's statistics."""
    changing = set(learner.buffer_names)
    return {name: each for name, each in learner.template.named_buffers() if name not in changing}


def split_state(module: nn.Module) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The tensors of the `state_dict`: the frozen weights, and all the others."""
    frozen = set(map(id, frozen_weights(module).values()))
    state = {key: each for key, each in module.state_dict(keep_vars=True).items() if torch.is_tensor(each)}
    return (
        {key: each for key, each in state.items() if id(each) in frozen},
        {key: each for key, each in state.items() if id(each) not in frozen},
    )


def frozen_digest(module: nn.Module) -> str | None:
    """SHA-256 of the frozen weights' names, shapes and bytes, which is the same on every device."""
    frozen = frozen_weights(module)
    shapes = {name: list(frozen[name].shape) for name in sorted(frozen)}
    return sha256_of(str(shapes), frozen) if frozen else None


def sha256_of(header: str, tensors: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256(header.encode())
    for name in sorted(tensors):
        digest.update(name.encode())
        # Pieces are copied, because giving NumPy the tensor itself would end its sharing of memory.
        for piece in _as_bytes(tensors[name]).split(_HASHED_AT_ONCE):
            digest.update(piece.to("cpu", copy=True).numpy().data)
    return digest.hexdigest()


def _as_bytes(tensor: Tensor) -> Tensor:
    return tensor.detach().to_dense().contiguous().view(-1).view(torch.uint8)


def copy_on_write(module: nn.Module) -> nn.Module:
    """Make `module`'s frozen weights its own, and return it.

    Modules that come through here share the memory of equal weights until one is written to, as merging
    adapters does. A sweep's results therefore hold one backbone, and cannot change each other.
    """
    for name, weight in module.named_parameters():
        if weight.requires_grad or type(weight) is not nn.Parameter or weight.layout != torch.strided:
            continue
        if weight.nbytes < _SMALLEST_SHARED_BYTES:
            weight.data = weight.detach().clone()
        else:
            weight.data = _copy(weight, _handed_out.get(name))
            _handed_out[name] = weight
    return module


def _copy(weight: Tensor, earlier: Tensor | None) -> Tensor:
    if (
        earlier is not None
        and _form(earlier) == _form(weight)
        and _as_bytes(earlier).equal(_as_bytes(weight))
    ):
        with suppress(RuntimeError):  # Its holder may have moved it to shared memory.
            return lazy_clone(earlier.detach())
    return weight.detach().clone()


def _form(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device
