"""Modules that an algorithm's functions may run, beside the one that trains."""

import torch
from torch import Tensor, nn

from widefed.algorithms.views import Named
from widefed.engine.learner import Learner, copy_module


@torch.no_grad()
def model_with(learner: Learner, buffers: Named, weights: Tensor) -> nn.Module:
    """A copy in evaluation mode. It leaves the learner's module alone, which may be within a local step."""
    if weights.shape != ((length := sum(learner.layers)),):
        raise ValueError(
            f"model_with takes one model's weights, of shape [{length}], not {list(weights.shape)}"
        )
    module = copy_module(learner.template, share_frozen=True)
    trained = (parameter for parameter in module.parameters() if parameter.requires_grad)
    for parameter, values in zip(trained, learner.unflatten(weights), strict=True):
        parameter.copy_(values)
    for name, values in buffers.items():
        module.get_buffer(name).copy_(values)
    return module.eval()
