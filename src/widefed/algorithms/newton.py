"""Newton's method for the model linear, which fits in a few rounds what the pooled rows would give."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from widefed.algorithms import linear_models
from widefed.algorithms.fedavg import FedAvg
from widefed.algorithms.linear_models import Block, Terms
from widefed.algorithms.views import UPDATE, Client, Named, Server
from widefed.parts import NonNegative, Positive

MAX_OFFSET_STEPS, OFFSET_TOLERANCE = 30, 1e-4


@dataclass(frozen=True)
class Newton(FedAvg):
    """Newton's method for the model "linear", which reaches the fit of the pooled rows in a few rounds.

    Client k sends the gradient g_k and the Hessian H_k at w, on all its rows. Then

        w ← w − α(Σ q_k H_k)⁻¹ Σ q_k g_k.

    From Wu et al. 2012.

    Args:
        l2: The loss has the penalty (l2/2)‖w‖², which leaves out the bias.
    """

    name = "newton"
    single_gradient = True
    l2: NonNegative = 1e-4

    def client_update(self, client: Client, trained: Tensor) -> Named:
        weights, update = _as_matrix(client.start[0], client.layers)[None, None], torch.empty_like(trained)
        hessians = None
        for block in _blocks(client):
            rows = client.examples[block.clients, :, None, None].double()
            gradient, hessian = self._terms(block, block.scores(weights))
            terms = linear_models.penalised(
                Terms(gradient / rows, hessian / rows[..., None]), weights, self.l2
            )
            hessians = trained.new_empty(len(trained), *hessian.shape[2:]) if hessians is None else hessians
            update[block.clients] = -_as_vector(terms.gradient[:, 0]).to(trained)
            hessians[block.clients] = terms.hessian[:, 0].to(trained)
        assert hessians is not None
        return {UPDATE: update, "hessian": hessians}

    def server_update(self, server: Server, aggregate: Named) -> tuple[Tensor, Named]:
        terms = Terms(-_as_matrix(aggregate[UPDATE], server.layers), aggregate["hessian"].double())
        weights = linear_models.centred(_as_matrix(server.weights, server.layers), terms)
        weights = weights.add(linear_models.newton_step(terms), alpha=server.lr)
        return _as_vector(weights).to(server.weights), server.state

    def _terms(self, block: Block, scores: Tensor) -> Terms:
        return block.terms(scores)


@dataclass(frozen=True)
class NewtonWithOffsets(Newton):
    """Newton's method for a linear model with a random intercept for each client.

    Client k adds an offset u_k to the bias, which for its n_k rows minimises

        n_k·F_k + (shrinkage/2)‖u_k‖².

    It sends the gradient and the Hessian of that minimum, so the shared weights and the offsets are fitted
    together.

    Args:
        l2: As for `Newton`.
        shrinkage: How strongly the offsets are drawn towards 0.
    """

    name = "newton-offsets"
    shrinkage: Positive = 4.0

    def personal_weights(self, client: Client) -> Tensor:
        weights, own = _as_matrix(client.start[0], client.layers)[None, None], torch.empty_like(client.start)
        for block in _blocks(client):
            shifted = linear_models.with_offsets(weights, self._offsets(block, block.scores(weights)))
            own[block.clients] = _as_vector(shifted[:, 0]).to(own)
        return own

    def _terms(self, block: Block, scores: Tensor) -> Terms:
        offsets = self._offsets(block, scores)
        return linear_models.without_offsets(block.terms(scores + offsets), offsets, self.shrinkage)[0]

    def _offsets(self, block: Block, scores: Tensor) -> Tensor:
        """Each client stops for itself, so that its offset does not depend on the others beside it."""
        offsets = torch.zeros_like(scores[..., :1])
        moving = torch.ones_like(offsets[:, :, :1], dtype=torch.bool)
        for _ in range(MAX_OFFSET_STEPS if block.classifies else 1):
            slope, curvature = (each.sum(-1, keepdim=True) for each in block.derivatives(scores + offsets))
            step = (slope + self.shrinkage * offsets) / (curvature + self.shrinkage)
            if block.classifies:  # As in `centred`.
                step -= step.mean(2, keepdim=True)
            offsets -= step * moving
            moving &= step.abs().amax(2, keepdim=True) > OFFSET_TOLERANCE
            if not moving.any():
                break
        return offsets


def _blocks(client: Client) -> Iterator[Block]:
    inputs, targets = zip(*client.rows(), strict=True)
    sizes = np.array([len(each) for each in targets])
    return linear_models.in_blocks(torch.cat(inputs), torch.cat(targets), sizes, client.layers[1])


def _as_matrix(vector: Tensor, layers: tuple[int, ...]) -> Tensor:
    slopes, biases = vector.double().split(list(layers))
    return torch.cat([slopes.view(len(biases), -1), biases[:, None]], 1)


def _as_vector(matrices: Tensor) -> Tensor:
    return torch.cat([matrices[..., :-1].flatten(-2), matrices[..., -1]], -1)
