"""FedPFT (Beitollahi et al. 2024): one round, in which clients describe their features and send no weights.

For each class, a client fits one spherical Gaussian to the features of a frozen backbone. The server draws
as many features from each Gaussian as it had rows, and trains the head on those. Use it with freeze=backbone.
"""

from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parameters_to_vector

from widefed.algorithms import FedAvg


def head_of(model):
    return [layer for layer in model.modules() if isinstance(layer, nn.Linear)][-1]


@torch.no_grad()
def gaussians(model, inputs, labels):
    """[classes, 2 + features]: each class's count, variance and mean."""
    batches, head = [], head_of(model)
    with head.register_forward_pre_hook(lambda _layer, given: batches.append(given[0])):
        for batch in inputs.split(128):
            model(batch)
    features = torch.cat(batches)
    members = F.one_hot(labels, head.out_features).to(features).T
    counts = members.sum(1, keepdim=True)
    means = members @ features / counts.clamp(min=1)
    variances = members @ (features - means[labels]).square().mean(1, keepdim=True) / counts.clamp(min=1)
    return torch.cat([counts, variances, means], 1)


@dataclass(frozen=True)
class FedPFT(FedAvg):
    reads_messages = True
    default_server_lr = 0.001
    epochs: int = 50
    batch_size: int = 64

    def client_update(self, client, trained):
        fitted = [
            gaussians(client.model_with(start), *rows)
            for start, rows in zip(client.start, client.rows(), strict=True)
        ]
        return {"update": torch.zeros_like(trained), "gaussians": torch.stack(fitted)}

    @torch.enable_grad()
    def server_update(self, server, aggregate):
        fitted, model = server.messages["gaussians"], server.model_with(server.weights)
        origins = torch.repeat_interleave(fitted[..., 0].flatten().long())
        drawn, labels = fitted.flatten(0, 1)[origins], origins % fitted.shape[1]
        features = drawn[:, 2:] + drawn[:, 1:2].sqrt() * torch.randn_like(drawn[:, 2:])
        head = head_of(model)
        optimizer = torch.optim.AdamW(head.parameters(), server.lr)
        for _ in range(self.epochs):
            for rows in torch.randperm(len(labels)).split(self.batch_size):
                optimizer.zero_grad()
                F.cross_entropy(head(features[rows]), labels[rows]).backward()
                optimizer.step()
        return parameters_to_vector(each for each in model.parameters() if each.requires_grad).detach(), {}
