"""What the peers share: the job, the models, the data, and one client's training in plain PyTorch.

Nothing here imports widefed, because each peer runs in an environment of its own.
"""

import functools
import json
import os
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

JOB = SimpleNamespace(**json.loads(os.environ["BENCHMARK_JOB"]))
DEVICE = torch.device(JOB.device)
# widefed computes in full float32, so the peers must too.
torch.backends.cudnn.allow_tf32 = False
torch.backends.cudnn.benchmark = True


def build_model(seed=0):
    torch.manual_seed(seed)
    pixels = client_data(0)[0][0].numel()
    if JOB.model.startswith("mlp"):
        layers = [nn.Flatten(), nn.Linear(pixels, 200), nn.ReLU()]
        layers += [nn.Linear(200, 200), nn.ReLU()] if JOB.model == "mlp2" else []
        return nn.Sequential(*layers, nn.Linear(200, 10)).to(DEVICE)
    first, second, units = {"cnn1": (5, 10, 50), "cnn2": (32, 64, 512)}[JOB.model]
    net = nn.Sequential(
        *(nn.Conv2d(1, first, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(first, second, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(second * pixels // 16, units), nn.ReLU(), nn.Linear(units, 10)),
    )
    layout = torch.channels_last if JOB.channels_last else torch.contiguous_format
    return net.to(DEVICE, memory_format=layout)


@functools.cache
def _arrays(split):
    """Standardised already, and mapped so that workers share one copy."""
    paths = (Path(JOB.arrays) / f"{split}-{part}.npy" for part in ("inputs", "targets"))
    return [torch.from_numpy(np.load(path, mmap_mode="c")).to(DEVICE) for path in paths]


@functools.cache
def shards():
    """The inputs and the targets, each cut into one piece for each client. The rows come shuffled."""
    return [tensor.tensor_split(JOB.clients) for tensor in _arrays("train")]


def client_data(client):
    return [pieces[client] for pieces in shards()]


def train_client(net, client, lr):
    inputs, targets = client_data(client)
    optimizer = torch.optim.SGD(net.parameters(), lr)
    for _ in range(JOB.local_epochs):
        order = torch.randperm(len(inputs), device=DEVICE)
        for x, y in zip(
            inputs[order].split(JOB.batch_size), targets[order].split(JOB.batch_size), strict=True
        ):
            optimizer.zero_grad()
            F.cross_entropy(net(x), y).backward()
            optimizer.step()
    return len(inputs)


@torch.no_grad()
def accuracy(net, part=0, parts=1):
    """The share of the whole test set that lies in this part of it and is classified correctly."""
    inputs, targets = (tensor.tensor_split(parts)[part] for tensor in _arrays("test"))
    size = 10_000 if DEVICE.type == "cuda" else 200
    right = sum(
        (net(x).argmax(1) == y).sum() for x, y in zip(inputs.split(size), targets.split(size), strict=True)
    )
    return right.item() / len(_arrays("test")[1])


class Stopwatch:
    """Times each round without its evaluation."""

    def __init__(self):
        self.seconds, self.accuracies, self.first_round_end = [], [], None
        self.start_round()

    def start_round(self):
        self._began = time.perf_counter()

    def end_round(self):
        if DEVICE.type == "cuda":
            torch.cuda.synchronize()
        self.seconds.append(time.perf_counter() - self._began)
        self.first_round_end = self.first_round_end or time.time()

    def save(self):
        figures = {
            "seconds": self.seconds,
            "accuracies": self.accuracies,
            "first_round_end": self.first_round_end,
        }
        Path(JOB.figures).write_text(json.dumps(figures))
