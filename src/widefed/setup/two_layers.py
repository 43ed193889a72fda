"""Telling from its outputs whether a model is a sum over interchangeable neurons."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from widefed.algorithms.neurons import ByNeurons, TwoLayers
from widefed.data.federation import Examples
from widefed.engine.learner import Learner, ModelState
from widefed.errors import InputError


@torch.no_grad()
def require_two_layers(learner: Learner, start: ModelState, data: Examples, rule: ByNeurons) -> None:
    refusal = f"{rule.name} is for two-layer networks, such as wide and mlp1"
    layers = TwoLayers.of([parameter.shape for parameter in learner.parameters])
    inputs = data.first_rows(8)[0]
    if layers is None or not isinstance(learner.outputs_of(learner.module.eval(), inputs), Tensor):
        raise InputError(f"{refusal}. This model's trained parameters are not those of two dense layers.")
    drawn = torch.randn(sum(learner.layers), generator=torch.Generator().manual_seed(0))
    neurons, rest = layers.split(drawn.to(start.weights))

    def outputs(network: Tensor) -> Tensor:
        learner.load(replace(start, weights=layers.join(network, rest)))
        return torch.nan_to_num(learner.forward(inputs), 0)

    usual = outputs(neurons)
    if (outputs(neurons.roll(1, 0)) - usual).norm() > 1e-3 * usual.norm():
        raise InputError(f"{refusal}. This model's output depends on the order of its neurons.")
    # Every other neuron at twice its weight, and then the rest likewise.
    odd = (torch.arange(layers.width) % 2).to(neurons)[:, None]
    halves = (outputs(math.sqrt(2) * odd * neurons) + outputs(math.sqrt(2) * (1 - odd) * neurons)) / 2
    if rule.needs_homogeneity and (halves - usual).norm() > 1e-3 * usual.norm():
        raise InputError(
            f"{refusal}, whose output is a sum over ReLU or linear neurons. This model's is not. Use "
            "barycentre."
        )
