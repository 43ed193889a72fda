"""Algorithms that change the loss that a client minimises."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from widefed.algorithms.fedavg import FedAvg
from widefed.algorithms.layers import last_layer, outputs_and_features
from widefed.algorithms.local_client import LocalClient
from widefed.algorithms.views import Client, Named
from widefed.errors import InputError
from widefed.parts import NonNegative, Positive


@dataclass(frozen=True)
class MOON(FedAvg):
    """Clients add −μ·log(e^(p/τ) / (e^(p/τ) + e^(n/τ))) to each example's loss. Li, He and Song 2021.

    p and n are the cosines of its features with those of the global model and of the client's previous one.
    The features are what the submodule `head` gets, which by default is the last layer.
    """

    name = "moon"
    mu: NonNegative = 1.0
    temperature: Positive = 0.5
    head: str | None = None

    def client_state(self, weights: Tensor) -> Named:
        return {"previous": weights}  # So p = n in a client's first round, and the term has no gradient.

    def remember(self, client: Client, trained: Tensor, sent: Named) -> Named:
        return {"previous": trained}

    def loss(self, client: LocalClient, model: nn.Module, inputs: Any, targets: Tensor) -> Tensor:
        head, previous = self.head or last_layer(model), client.model_with(client.state["previous"])
        outputs, features = outputs_and_features(client, model, inputs, head)
        if torch.is_grad_enabled() and not features.requires_grad:
            raise InputError(
                f"moon trains the layers before the head, {head!r}, and this model trains none. Use a deeper "
                "model, or name its last layer as in moon:head=NAME."
            )
        positive, negative = (
            F.cosine_similarity(features, outputs_and_features(client, other, inputs, head)[1])
            for other in (client.global_model, previous)
        )
        contrast = -F.logsigmoid((positive - negative) / self.temperature).mean()
        return client.criterion(outputs, targets) + self.mu * contrast


@dataclass(frozen=True)
class FedLC(FedAvg):
    """A client with n_y rows of the label y lowers that label's score by τ·n_y^(−1/4). Zhang et al. 2022."""

    name = "fedlc"
    tau: NonNegative = 1.0

    def loss(self, client: LocalClient, model: nn.Module, inputs: Any, targets: Tensor) -> Tensor:
        scores, counts = client.outputs(model, inputs), client.label_counts
        has_scores = isinstance(scores, Tensor) and scores.ndim == 2 and scores.shape[1] > 1
        if not (has_scores and len(counts) and targets.ndim == 1):
            raise InputError(
                "fedlc needs one class label for each row, and a model that gives a score for each class. "
                "Use fedavg or fedprox."
            )
        # A label that the client lacks is lowered by 100τ, which all but removes it from the softmax.
        counts = F.pad(counts.to(scores), (0, scores.shape[1] - len(counts))).clamp(min=1e-8)
        return client.criterion(scores - self.tau * counts**-0.25, targets)
