"""Modules in evaluation mode that an algorithm's functions may run, beside the one that trains."""

from typing import Any

from torch import Tensor, nn

from widefed.algorithms.views import Named
from widefed.compiler.torch_internals import registered_tensors
from widefed.engine.learner import Learner, ModelState, copy_module, trained_parameters


def model_with(learner: Learner, buffers: Named, weights: Tensor) -> nn.Module:
    """A copy of its own, which the caller may change."""
    _require_flat(learner, weights)
    return learner.export(ModelState(weights, dict(buffers)), share_frozen=True).eval()


def _require_flat(learner: Learner, weights: Tensor) -> None:
    if weights.shape != ((length := sum(learner.layers)),):
        raise ValueError(
            f"model_with takes flat weights like client.start for one model, of shape [{length}], not "
            f"{list(weights.shape)}"
        )


class ModelViews:
    """`model_with` within a loss, which is traced: the parameters are views, and steps reuse the modules."""

    def __init__(self, learner: Learner, buffers: dict[str, Tensor]) -> None:
        self._learner, self._buffers, self._used = learner, buffers, 0

    def at(self, weights: Tensor) -> nn.Module:
        learner = self._learner
        _require_flat(learner, weights)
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
    tensors = (*trained_parameters(module), *map(module.get_buffer, learner.buffer_names))
    positions = {id(tensor): position for position, tensor in enumerate(tensors)}
    holders = (holder for layer in module.modules() for holder in registered_tensors(layer))
    return module, [
        (holder, key, positions[id(tensor)])
        for holder in holders
        for key, tensor in holder.items()
        if id(tensor) in positions
    ]
