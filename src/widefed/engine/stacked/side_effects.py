"""What a forward pass can do in Python, which a graph of its operations would silently leave out."""

import random
from typing import Any

import numpy as np
from torch import Tensor, fx, nn

from widefed.compiler.graphs import Unsupported, constant
from widefed.compiler.torch_internals import storages_in
from widefed.engine.learner import Learner, named_tensors
from widefed.engine.own_loss import OwnLoss
from widefed.engine.python_state.snapshot import Snapshot, digest_of, leaves_of
from widefed.engine.python_state.variables import Scope, Variable


def outside_state(learner: Learner) -> Snapshot:
    """The globals, closures and class attributes whose current values a graph would fix."""

    def matters(variable: Variable) -> bool:
        return variable.scope is not Scope.OWN and variable.path not in learner.harmless

    return Snapshot(learner.module, learner.loss, matters, restorable=False)


def state_of_loss(own_loss: OwnLoss) -> Snapshot:
    """The same for an algorithm's loss, with the algorithm's attributes."""
    return Snapshot(nn.Module(), own_loss.function, restorable=False)


class PythonState:
    """A snapshot of everything that the model and the loss keep outside parameters and buffers."""

    def __init__(self, learner: Learner) -> None:
        self._learner = learner
        leaves = list(leaves_of([learner.module, learner.loss], set()))
        generators = random.Random | np.random.Generator | np.random.RandomState
        if any(isinstance(leaf, generators) for leaf in leaves):
            raise Unsupported("the model has a random number generator of its own")
        self._outside = outside_state(learner)
        numpy_state: Any = np.random.get_state()
        plain = [leaf for leaf in leaves if not isinstance(leaf, Tensor)]
        self._values: list[Any] = [x.tobytes() if isinstance(x, np.ndarray) else repr(x) for x in plain]
        self._values.append((random.getstate(), numpy_state[1].tobytes(), numpy_state[2:]))
        self._attributes = storages_in([leaf for leaf in leaves if isinstance(leaf, Tensor)])
        self._state = {name: storages_in(tensor) for name, tensor in named_tensors(learner.module).items()}

    def require_unchanged(self, graph: fx.Graph) -> None:
        """Raise if recording `graph` changed the state. Only writing a tensor attribute is harmless."""
        if changed := self._outside.changed() + self._outside.generators_used():
            raise Unsupported(f"the model changes {changed[0].path} in Python, outside PyTorch")
        now = PythonState(self._learner)
        read = storages_in([node.args for node in graph.nodes if node.target is constant])
        if now._values != self._values or read & (self._attributes - now._attributes):
            raise Unsupported("the model keeps state or draws random numbers in Python, outside PyTorch")
        if now._state != self._state:
            raise Unsupported("the model replaces its own parameters' data in the forward pass")


def constants_digest(learner: Learner) -> bytes:
    """A digest of everything in the model that is neither a trained parameter nor a buffer."""
    frozen = [parameter for parameter in learner.template.parameters() if not parameter.requires_grad]
    return digest_of([frozen, learner.template])
