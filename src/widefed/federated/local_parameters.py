"""The parameters and buffers that stay on the clients, and the clients' whole models of their own."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from widefed.data.federation import Indices
from widefed.engine.learner import Learner, ModelState
from widefed.errors import InputError, unknown
from widefed.federated.client_states import ClientStates

# The tables of the part that stays on a client, and of a whole model of its own. A buffer's name follows.
LOCAL, PERSONAL = "local/", "personal/"


@dataclass(frozen=True)
class LocalParameters:
    length: int  # Of the weights.
    names: list[str]
    # Positions among the weights. They are None where everything is sent.
    shared_indices: Tensor | None = None
    local_indices: Tensor | None = None
    local_parameters: tuple[int, ...] = ()  # Positions among the trained parameters.
    local_buffers: tuple[str, ...] = ()

    @classmethod
    def of(cls, learner: Learner, kept_local: Collection[str]) -> Self:
        module, length = learner.module, sum(learner.layers)
        tensors: dict[str, Tensor] = dict(module.named_parameters(remove_duplicate=False))
        tensors |= module.named_buffers(remove_duplicate=False)
        for name in kept_local:
            if name not in tensors:
                raise unknown("parameter or buffer to keep local", str(name), tensors)
        kept = {id(tensors[name]) for name in kept_local}
        flags = [id(parameter) in kept for parameter in learner.parameters]
        if all(flags):
            raise InputError(
                "Every trained layer would stay on the clients, which leaves nothing to federate."
            )
        buffers = tuple(name for name, buffer in learner.buffers().items() if id(buffer) in kept)
        names = [name for name, tensor in tensors.items() if id(tensor) in kept]
        if not any(flags):
            return cls(length, names, local_buffers=buffers)
        stays = torch.tensor(flags).repeat_interleave(torch.tensor(learner.layers)).to(learner.device)
        parameters = tuple(position for position, flag in enumerate(flags) if flag)
        return cls(length, names, (~stays).nonzero()[:, 0], stays.nonzero()[:, 0], parameters, buffers)

    @property
    def shared_length(self) -> int:
        return self.length if self.shared_indices is None else len(self.shared_indices)

    def shared_part(self, vectors: Tensor) -> Tensor:
        """The entries that are sent."""
        return vectors if self.shared_indices is None else vectors.index_select(-1, self.shared_indices)

    def zero_padded(self, vectors: Tensor) -> Tensor:
        """With zeros for the entries that were not sent."""
        if self.shared_indices is None:
            return vectors
        return vectors.new_zeros((*vectors.shape[:-1], self.length)).index_copy_(
            -1, self.shared_indices, vectors
        )

    def local_rows(self, weights: Tensor, buffers: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """What a stack of trained clients keeps."""
        rows = {LOCAL + name: buffers[name].clone() for name in self.local_buffers}
        return (
            rows
            if self.local_indices is None
            else rows | {LOCAL: weights.index_select(-1, self.local_indices)}
        )

    def with_local_parts(self, model: ModelState, states: ClientStates, clients: Indices) -> ModelState:
        """A stack with the global model for each client, and in it what that client kept."""
        weights = model.weights.expand(len(clients), -1)
        if self.local_indices is not None:
            weights = weights.index_copy(
                1, self.local_indices, states.read(LOCAL, clients, weights[:1, self.local_indices])
            )
        buffers = {name: buffer.expand(len(clients), *buffer.shape) for name, buffer in model.buffers.items()}
        buffers |= {name: states.read(LOCAL + name, clients, buffers[name]) for name in self.local_buffers}
        return ModelState(weights, buffers)


def personal_rows(weights: Tensor, buffers: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {PERSONAL + name: stack.clone() for name, stack in {"": weights, **buffers}.items()}


def personal_models(default: ModelState, states: ClientStates, clients: Indices) -> ModelState:
    """A stack of the clients' whole models of their own. One that has none gets its row of `default`."""
    buffers = {name: states.read(PERSONAL + name, clients, stack) for name, stack in default.buffers.items()}
    return ModelState(states.read(PERSONAL, clients, default.weights), buffers)


def one_of(stack: ModelState, row: int) -> ModelState:
    return ModelState(stack.weights[row], {name: buffers[row] for name, buffers in stack.buffers.items()})
