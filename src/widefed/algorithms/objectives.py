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
    """Model-contrastive learning, which draws a client's features towards the global model's.

    Let p and n be the cosines of an example's features with those that the global model and the client's
    previous model give it. The client adds to that example's loss

        −μ·log(e^(p/τ) / (e^(p/τ) + e^(n/τ))).

    From Li, He and Song 2021.

    Args:
        mu: The weight μ of the contrastive term.
        temperature: The temperature τ.
        head: The name of the submodule whose inputs are the features. The default is the last layer.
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
    """Logit calibration, for clients that hold the labels in different shares.

    In training, a client with n_y rows of the label y lowers that label's score by

        τ·n_y^(−1/4).

    From Zhang et al. 2022.

    Args:
        tau: The strength τ of the calibration.
    """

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
