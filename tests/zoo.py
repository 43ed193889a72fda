"""Modules as users write them. Each takes rows of 6 numbers, or images of 1×8×8, and gives 3 scores."""

import random

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint


class Functional(nn.Module):
    """A CNN in the style of PyTorch's tutorials, with a `view` that needs the default layout."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.head = (
            nn.Conv2d(1, 4, 3),
            nn.Conv2d(4, 6, 2, groups=2),
            nn.Linear(24, 3),
        )

    def forward(self, x):
        x = F.max_pool2d(F.relu(self.first(x), inplace=True), 2)
        return self.head(F.gelu(self.second(x)).view(-1, 24))


class NormalisedResidual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(1, 4, 3, 2, 1, bias=False), nn.BatchNorm2d(4), nn.ReLU(inplace=True)
        )
        self.block = nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.GroupNorm(2, 4))
        self.head = nn.Sequential(nn.AvgPool2d(2), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3))

    def forward(self, x):
        x = self.stem(x)
        out = self.block(x)
        out += x
        return self.head(out.relu_())


class Layers(nn.Module):
    """Three dense layers, and a function that says how they are used."""

    def __init__(self, wiring):
        super().__init__()
        self.a, self.b, self.head = nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, 3)
        self.register_buffer("memory", torch.ones(6))
        self.register_buffer("mask", torch.tensor([0, 0, 0, 0, 0, -torch.inf]), persistent=False)
        self.calls = 0
        self.wiring = wiring

    def forward(self, x):
        return self.head(self.wiring(self, x))


def tied():
    net = Layers(lambda net, x: net.b(net.a(x).tanh()))
    net.b.weight = net.a.weight
    return net


def frozen():
    net = Layers(lambda net, x: net.b(net.a(x).tanh()))
    net.b.requires_grad_(False)
    return net


def replaces_a_buffer(net, x):
    out = x + net.a(net.memory[None])
    if net.training:
        net.memory = 0.5 * net.memory + 0.5 * x.mean(0)
    return out


def writes_into_slices(net, x):
    out = torch.zeros(len(x), 6, dtype=x.dtype, device=x.device)
    out[:, :3] = net.a(x)[:, 3:]
    out[:, 3:] += net.b(x)[:, :3] * torch.tensor([1.0, 2.0, 3.0], device=x.device)
    return out


def counts_its_calls(net, x):
    net.calls += 1
    return net.a(x)


def limits_its_weights(net, x):
    net.a.weight.data = net.a.weight.data.clamp(-100, 100)
    return net.a(x)


def keeps_its_activations(net, x):
    net.last = net.a(x)
    return net.last


def pruned():
    net = Layers(lambda net, x: net.a(x))
    prune.l1_unstructured(net.a, "weight", 0.5)
    return net


def branches_on_a_lone_row(net, x):
    return net.a(x) if len(x) > 1 or x.sum() > 0 else net.b(x)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(7, 8, padding_idx=0)
        self.layer = nn.TransformerEncoderLayer(8, 2, 12, dropout=0.0, batch_first=True)
        self.head = nn.Linear(8, 3)

    def forward(self, x):
        return self.head(self.layer(self.embedding((2 * x.abs()).long().clamp(max=6))).mean(1))


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.cell, self.head = kind(2, 4, batch_first=True), nn.Linear(4, 3)

    def forward(self, x):
        return self.head(self.cell(x.view(-1, 3, 2))[0][:, -1])


ROWS, IMAGES = (6,), (1, 8, 8)

STACKABLE = {
    "functional cnn": (Functional, IMAGES),
    "normalised residual": (NormalisedResidual, IMAGES),
    "transposed convolution": (
        lambda: nn.Sequential(
            nn.Conv2d(1, 2, 3, 2), nn.ConvTranspose2d(2, 3, 2), nn.Flatten(), nn.Linear(48, 3)
        ),
        IMAGES,
    ),
    "1-d convolution": (
        lambda: nn.Sequential(nn.Conv1d(1, 3, 3), nn.ReLU(), nn.MaxPool1d(4), nn.Flatten()),
        (1, 6),
    ),
    "batchnorm": (
        lambda: nn.Sequential(nn.Linear(6, 5), nn.BatchNorm1d(5), nn.ReLU(), nn.Linear(5, 3)),
        ROWS,
    ),
    "lazy": (lambda: nn.Sequential(nn.LazyLinear(5), nn.LayerNorm(5), nn.SiLU(), nn.LazyLinear(3)), ROWS),
    "attention": (Attention, ROWS),
    "pruned": (pruned, ROWS),
    "activations kept": (lambda: Layers(keeps_its_activations), ROWS),
    "recomputed": (lambda: Layers(lambda net, x: checkpoint(net.a, x, use_reentrant=False)), ROWS),
    "weight norm": (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(6, 3)), ROWS),
    "tied": (tied, ROWS),
    "frozen": (frozen, ROWS),
    "reused and unused": (lambda: Layers(lambda net, x: net.a(net.a(x).tanh())), ROWS),
    "weights multiplied": (lambda: Layers(lambda net, x: x @ (net.a.weight @ net.b.weight)), ROWS),
    "infinite mask": (lambda: Layers(lambda net, x: (net.a(x) + net.mask).softmax(1)), ROWS),
    "replaced buffer": (lambda: Layers(replaces_a_buffer), ROWS),
    "slices written": (lambda: Layers(writes_into_slices), ROWS),
    "view overwritten": (lambda: Layers(lambda net, x: net.a(x[:, None]).relu_()[:, 0]), ROWS),
    "input overwritten": (lambda: Layers(lambda net, x: net.a(x.mul_(2))), ROWS),
    "branch at one size": (lambda: Layers(branches_on_a_lone_row), ROWS),
}

UNSTACKABLE = {
    "branch": (lambda net, x: net.a(x) if x.sum() > -1e9 else net.b(x), "depend on the data"),
    "mask": (lambda net, x: net.a(x) + x[x > 0].sum(), "depend on the data"),
    "numpy": (lambda net, x: net.a(x) * float(x.detach().numpy().std()), "out of PyTorch"),
    "python random": (lambda net, x: net.a(x) * (2 if random.random() < 0.001 else 1), "in Python"),
    "max norm": (limits_its_weights, "own parameters"),
    "recomputed dropout": (
        lambda net, x: checkpoint(lambda x: F.dropout(net.a(x), 0.5, net.training), x, use_reentrant=False),
        "rewinds",
    ),
    "fixed projection": (
        lambda net, x: net.a(x) * torch.randn(6, generator=torch.Generator().manual_seed(0)),
        "seeds",
    ),
    "counter": (counts_its_calls, "in Python"),
}
