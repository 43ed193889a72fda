"""An algorithm's own loss. It is written for one client, and everything that it sees of one is a tensor."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from widefed.algorithms.local_client import LocalClient
from widefed.compiler.torch_internals import registered_tensors
from widefed.data.trees import Tree
from widefed.engine.learner import BatchLoss, Learner, copy_module

# A pytree of tensors, from `ClientTask.client_values`. An executor adds 1 to its "step" after each step.
ClientValues = dict[str, Any]


@dataclass(frozen=True)
class OwnLoss:
    spelling: str  # Runs whose algorithms are spelled alike share their traced steps.
    function: Callable[[LocalClient, nn.Module, Tree, Tensor], Tensor] = field(compare=False)
    classes: int  # 0 if the targets are not labels.

    def of_client(self, learner: Learner, values: ClientValues) -> BatchLoss:
        """The loss of the learner's module, for the client with these values, which have no client axis."""

        def loss(inputs: Tree, targets: Tensor) -> Tensor:
            copies = _EvaluatedCopies(learner, values["buffers"])
            seen = {key: each for key, each in values.items() if key not in ("buffers", "per_epoch")}
            client = LocalClient(
                **seen,
                epoch=values["step"] // values["per_epoch"],
                global_model=copies.at(values["start"]),
                model_with=copies.at,
                outputs=learner.outputs_of,
                criterion=learner.mean_loss,
            )
            result = self.function(client, learner.module, inputs, targets)
            return result.reshape(()) if isinstance(result, Tensor) and result.shape == (1,) else result

        return loss


class _EvaluatedCopies:
    """Copies of the module whose parameters are views of flat weights. Each step reuses the learner's."""

    def __init__(self, learner: Learner, buffers: dict[str, Tensor]) -> None:
        self._learner, self._buffers, self._used = learner, buffers, 0

    def at(self, weights: Tensor) -> nn.Module:
        learner = self._learner
        if weights.shape != (sum(learner.layers),):
            raise ValueError(f"model_with takes flat weights like client.start, not {list(weights.shape)}")
        if self._used == len(learner.spare_copies):
            learner.spare_copies.append(_new_copy(learner))
        module, places = learner.spare_copies[self._used]
        self._used += 1
        tensors = [*learner.unflatten(weights), *(self._buffers[name] for name in learner.buffer_names)]
        for holder, key, position in places:
            holder[key] = tensors[position]
        if module.training:
            module.eval()
        return module


def _new_copy(learner: Learner) -> tuple[nn.Module, list[tuple[Any, str, int]]]:
    """A copy, and every place in which it holds a trained parameter or a buffer, with that one's position."""
    module = copy_module(learner.template, share_frozen=True).eval()
    trained = (each for each in module.parameters() if each.requires_grad)
    tensors = (*trained, *map(module.get_buffer, learner.buffer_names))
    positions = {id(tensor): position for position, tensor in enumerate(tensors)}
    holders = (holder for layer in module.modules() for holder in registered_tensors(layer))
    return module, [
        (holder, key, positions[id(tensor)])
        for holder in holders
        for key, tensor in holder.items()
        if id(tensor) in positions
    ]
