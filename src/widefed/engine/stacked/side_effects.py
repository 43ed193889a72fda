"""What a forward pass can do in Python, which a graph of its operations would silently leave out."""

import hashlib
import inspect
import logging
import random
from collections import deque
from collections.abc import Iterator, Mapping
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn

from widefed.engine.internals import storages_in
from widefed.engine.learner import Learner, named_tensors
from widefed.engine.stacked.graphs import Unsupported, constant

GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)
MODULE_PLUMBING = frozenset(vars(nn.Module())) - {"_modules"}


class PythonState:
    """A snapshot of everything that the model and the loss keep outside parameters and buffers."""

    def __init__(self, learner: Learner) -> None:
        self._learner = learner
        leaves = list(_leaves([learner.module, learner.loss], set()))
        if any(isinstance(leaf, GENERATORS) for leaf in leaves):
            raise Unsupported("the model has a random number generator of its own")
        numpy_state: Any = np.random.get_state()
        self._values = (
            [
                leaf.tobytes() if isinstance(leaf, np.ndarray) else repr(leaf)
                for leaf in leaves
                if not isinstance(leaf, Tensor)
            ],
            (random.getstate(), numpy_state[1].tobytes(), numpy_state[2:]),
        )
        self._attributes = storages_in([leaf for leaf in leaves if isinstance(leaf, Tensor)])
        self._state = {name: storages_in(tensor) for name, tensor in named_tensors(learner.module).items()}

    def require_unchanged(self, graph: fx.Graph) -> None:
        """`graph` was recorded since this snapshot. A tensor attribute that is only written does no harm."""
        now = PythonState(self._learner)
        read = storages_in([node.args for node in graph.nodes if node.target is constant])
        if now._values != self._values or read & (self._attributes - now._attributes):
            raise Unsupported("the model keeps state or draws random numbers in Python, outside PyTorch")
        if now._state != self._state:
            raise Unsupported("the model replaces its own parameters' data in the forward pass")


def constants_digest(learner: Learner) -> bytes:
    """It changes with anything in the model that is neither trained nor a buffer."""
    frozen = [parameter for parameter in learner.template.parameters() if not parameter.requires_grad]
    digest = hashlib.sha256()
    for leaf in (*frozen, *_leaves(learner.template, set())):
        values = (
            leaf.detach().to_dense().cpu().flatten().contiguous().view(torch.uint8).numpy()
            if isinstance(leaf, Tensor)
            else leaf
        )
        digest.update(values.tobytes() if isinstance(values, np.ndarray) else repr(values).encode())
    return digest.digest()


def _leaves(value: Any, seen: set[int]) -> Iterator[Any]:
    """The numbers, text, arrays and generators that can be reached from `value`."""
    if isinstance(value, (int, float, str, np.generic, np.ndarray, Tensor, *GENERATORS)):
        yield value
    elif id(value) not in seen and not isinstance(value, type | ModuleType | logging.Logger):
        seen.add(id(value))
        for part in _parts(value):
            yield from _leaves(part, seen)


def _parts(value: Any) -> list[Any]:
    if isinstance(value, Mapping):
        return list(value.values())
    if isinstance(value, list | tuple | deque):
        return list(value)
    if isinstance(value, FunctionType):
        return list(inspect.getclosurevars(value).nonlocals.values())
    skipped = MODULE_PLUMBING if isinstance(value, nn.Module) else ()
    return [part for name, part in getattr(value, "__dict__", {}).items() if name not in skipped]
