"""HeteroFL, FjORD and DepthFL, in which a weaker client trains only a part of the model.

A client's tier is its id modulo the number of tiers. Each weight is averaged over the clients that hold it.
The parts are masks on the whole model, so a weak client's time and bytes are not reduced.
"""

import itertools
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional as F

from widefed.algorithms import FedAvg

CHANNELS = (64, 128, 256, 512)


def first_share(width, vector):
    """A mask like `vector`, with ones at its first ⌈width·n⌉ places."""
    return (torch.arange(len(vector), device=vector.device) < width * len(vector) - 1e-3).to(vector.dtype)


def _convolutions(sizes):
    return nn.ModuleList(nn.Conv2d(a, b, 3, padding=1) for a, b in itertools.pairwise(sizes))


class AnyWidth(nn.Module):
    """A CNN that can run on the first share `width` of each layer's channels, and normalises over those."""

    def __init__(self, input_shape, outputs, channels=CHANNELS):
        super().__init__()
        self.layers, self.head = _convolutions((input_shape[0], *channels)), nn.Linear(channels[-1], outputs)

    def forward(self, images, width=1.0):
        for layer in self.layers:
            kept = first_share(width, layer.bias)[:, None, None]
            images, share = layer(images) * kept, kept.mean()
            images = (images - images.mean((1, 2, 3), keepdim=True) / share) * kept
            images = images * (images.square().mean((1, 2, 3), keepdim=True) / share + 1e-5).rsqrt()
            images = F.max_pool2d(images.relu(), 2, ceil_mode=True)
        return self.head(images.mean((2, 3)))

    def held(self, width):
        """A mask on the flat weights."""
        masks, reads = [], self.head.bias.new_ones(self.layers[0].in_channels)
        for layer in (*self.layers, self.head):
            writes = first_share(1 if layer is self.head else width, layer.bias)
            masks += [writes.outer(reads).repeat_interleave(layer.weight[0, 0].numel()), writes]
            reads = writes
        return torch.cat(masks)


class AnyDepth(nn.Module):
    """A CNN with a classifier after each layer. It predicts with their mean score."""

    def __init__(self, input_shape, outputs, channels=CHANNELS):
        super().__init__()
        self.layers = _convolutions((input_shape[0], *channels))
        self.heads = nn.ModuleList(nn.Linear(each, outputs) for each in channels)

    def exits(self, images):
        scores = []
        for layer, head in zip(self.layers, self.heads, strict=True):
            images = F.max_pool2d(F.group_norm(layer(images), 1).relu(), 2, ceil_mode=True)
            scores.append(head(images.mean((2, 3))))
        return torch.stack(scores)

    def forward(self, images):
        return self.exits(images).mean(0)

    def held(self, depth):
        """A mask on the flat weights, for the first share `depth` of the layers."""
        kept = first_share(depth, self.heads[0].bias.new_empty(len(self.heads)))
        levels = (*zip(kept, self.layers, strict=True), *zip(kept, self.heads, strict=True))
        return torch.cat([on.expand(each.numel()) for on, layer in levels for each in layer.parameters()])


@dataclass(frozen=True)
class _Tiered(FedAvg):
    tiers: int = 5

    def _size(self, tier):
        return (tier + 1) / self.tiers

    def client_update(self, client, trained):
        model, tiers = client.model_with(client.start[0]), client.id[:, 0] % self.tiers
        held = torch.stack([model.held(self._size(tier)) for tier in tiers.tolist()])
        return {"update": (trained - client.start) * held, "tier": F.one_hot(tiers, self.tiers).to(trained)}

    def server_update(self, server, aggregate):
        model = server.model_with(server.weights)
        holders = sum(share * model.held(self._size(tier)) for tier, share in enumerate(aggregate["tier"]))
        return server.weights + server.lr * aggregate["update"] / holders.where(holders > 0, 1), {}


@dataclass(frozen=True)
class HeteroFL(_Tiered):
    """Diao, Ding and Tarokh 2021, for AnyWidth. Tier t trains the submodel of width 2^−t."""

    def _size(self, tier):
        return 0.5**tier

    def loss(self, client, model, inputs, targets):
        return client.criterion(model(inputs, self._size(client.id % self.tiers)), targets)


@dataclass(frozen=True)
class FjORD(_Tiered):
    """Horváth et al. 2021, for AnyWidth. Each step trains a random width up to the client's own.

    With `distil`, the client's widest submodel learns from the labels, and the drawn one learns from it.
    """

    distil: bool = True

    def loss(self, client, model, inputs, targets):
        tier = client.id % self.tiers
        drawn = (torch.rand((), device=tier.device) * (tier + 1)).floor()
        student = model(inputs, self._size(drawn))
        if not self.distil:
            return client.criterion(student, targets)
        teacher = model(inputs, self._size(tier))
        taught = F.kl_div(student.log_softmax(1), teacher.detach().softmax(1), reduction="batchmean")
        return client.criterion(teacher, targets) + taught


@dataclass(frozen=True)
class DepthFL(_Tiered):
    """Kim et al. 2023, for AnyDepth. With n exits, the loss is Σ_i CE(p_i) + Σ_i≠j KL(p_j ‖ p_i)/(n − 1)."""

    tiers: int = len(CHANNELS)

    def loss(self, client, model, inputs, targets):
        scores = model.exits(inputs)
        kept = first_share(self._size(client.id % self.tiers), scores[:, 0, 0])
        students = scores.log_softmax(2)
        teachers = students.detach()[:, None]
        divergences = (teachers.exp() * (teachers - students)).sum(3).mean(2)  # It is 0 where i = j.
        losses = torch.stack([client.criterion(each, targets) for each in scores])
        return (kept * losses).sum() + (kept.outer(kept) * divergences).sum() / (kept.sum() - 1).clamp(min=1)
