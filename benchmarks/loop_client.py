"""One client's training in plain PyTorch, for the loop and for Flower's clients. It uses nothing of widefed.

Optimisers are fused, images take the faster memory layout, and texts are padded only to a batch's longest.
"""

import copy
import itertools
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

Inputs = Tensor | dict[str, Tensor]  # Texts are a dict of tensors, padded on the right.
Examples = tuple[Inputs, Tensor]

LOSSES = {"cross-entropy": F.cross_entropy, "mse": F.mse_loss}
OPTIMIZERS = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam, "adamw": torch.optim.AdamW}
MOON_TEMPERATURE = 0.5


@dataclass(frozen=True)
class Config:
    batch_size: int
    optimizer: str = "sgd"
    lr: float = 0.01
    momentum: float = 0.0
    weight_decay: float = 0.0
    loss: str = "cross-entropy"
    per_round: int | None = None  # None is every client.
    epochs: int | None = 1
    steps: int | None = None  # In place of epochs.
    cosine_rounds: int | None = None  # The length of a cosine schedule.
    augment: bool = False  # A random crop with a border of 4, and a flip.
    algorithm: str = "fedavg"  # Or fedprox, or moon.
    mu: float = 0.0
    straggler_share: float = 0.0
    drops_stragglers: bool = True
    seed: int = 0


@dataclass(frozen=True)
class Data:
    train: Examples
    offsets: np.ndarray  # Client k has the training rows from offsets[k] to offsets[k + 1].
    scored: dict[str, Examples] = field(default_factory=dict)
    classes: int = 10
    black: Tensor | None = None  # [channels, 1, 1], for images.
    white: Tensor | None = None


def cropped_and_flipped(images: Tensor, black: Tensor, pad: int = 4) -> Tensor:
    count, channels, height, width = images.shape
    padded = black.expand(count, channels, height + 2 * pad, width + 2 * pad).clone()
    padded[..., pad:-pad, pad:-pad] = images
    top, left = torch.randint(2 * pad + 1, (2, count))
    crops = padded.unfold(2, height, 1).unfold(3, width, 1)[torch.arange(count), :, top, left]
    return torch.where(torch.rand(count, 1, 1, 1) < 0.5, crops.flip(-1), crops)


def prefers_channels_last(model: nn.Module, inputs: Inputs, batch_size: int) -> bool:
    """Whether a step is faster in that layout, by the best of a few steps in each."""
    if not any(isinstance(each, nn.Conv2d) for each in model.modules()):
        return False
    layouts = {
        layout: copy.deepcopy(model).to(memory_format=layout)
        for layout in (torch.contiguous_format, torch.channels_last)
    }
    seconds = dict.fromkeys(layouts, math.inf)
    for _, (layout, candidate) in itertools.product(range(4), layouts.items()):
        images = inputs[:batch_size].contiguous(memory_format=layout)
        began = time.perf_counter()
        candidate(images).sum().backward()
        if images.is_cuda:
            torch.cuda.synchronize()
        seconds[layout] = min(seconds[layout], time.perf_counter() - began)
    return seconds[torch.channels_last] < seconds[torch.contiguous_format]


def flatten_weights(model: nn.Module) -> Tensor:
    """Move what training changes into one vector, so that loading or averaging it is one operation.

    That is the trained parameters, followed by the statistics of any BatchNorm that trains.
    """
    norms = [each for each in model.modules() if each.training and hasattr(each, "running_mean")]
    tensors = [each for each in model.parameters() if each.requires_grad]
    tensors += [tensor for each in norms for tensor in (each.running_mean, each.running_var)]
    # Each tensor starts on a cache line, as it would if it were allocated by itself.
    starts = [0, *itertools.accumulate(math.ceil(each.numel() / 16) * 16 for each in tensors)]
    weights = tensors[0].new_zeros(starts.pop())
    for tensor, start in zip(tensors, starts, strict=True):
        tensor.data = weights.as_strided(tensor.shape, tensor.stride(), start).copy_(tensor.data)
    return weights


def reuse_freed_memory() -> None:
    """Once a block this large is freed, glibc keeps smaller ones for reuse. widefed does the same."""
    torch.empty(31 << 20, dtype=torch.uint8)


class LocalTrainer:
    """Trains `model` in place on one client's rows. `weights` is a view of all that changes in it."""

    def __init__(self, model: nn.Module, data: Data, config: Config, channels_last: bool) -> None:
        self.data, self.config, self.channels_last = data, config, channels_last
        self.model = model.train()
        if channels_last:
            model.to(memory_format=torch.channels_last)
        if config.algorithm != "fedavg":
            self._server = copy.deepcopy(model)
            self._server_weights = flatten_weights(self._server)
        if config.algorithm == "moon":
            self._previous = copy.deepcopy(model)
            self.previous_weights = flatten_weights(self._previous)
        self.weights = flatten_weights(model)
        self._parameters = [each for each in model.parameters() if each.requires_grad]

    def train(self, client: int, steps: int, lr: float) -> None:
        config, optimizer = self.config, self.optimizer(lr)
        if config.algorithm != "fedavg":
            self._server_weights.copy_(self.weights)
            anchors = [each.data for each in self._server.parameters() if each.requires_grad]
        if not self.model.training:
            self.model.train()
        for inputs, targets in itertools.islice(self._batches(client, steps), steps):
            if config.augment:
                inputs = self.laid_out(cropped_and_flipped(inputs, self.data.black))
            for parameter in self._parameters:  # As zero_grad does, without its profiling hooks.
                parameter.grad = None
            self._loss(inputs, targets).backward()
            if config.algorithm == "fedprox":
                drift = torch._foreach_sub([each.data for each in self._parameters], anchors)
                torch._foreach_add_([each.grad for each in self._parameters], drift, alpha=config.mu)
            optimizer.step()

    @torch.inference_mode()
    def predict(self, name: str, rows: Tensor, at_once: int = 128) -> Tensor:
        """The classes that the model gives these rows of a scored set."""
        self.model.eval()
        batches = self._split(self.data.scored[name][0], rows, at_once)
        return torch.cat([self.model(batch).argmax(1) for batch in batches])

    def _batches(self, client: int, steps: int) -> Iterator[Examples]:
        inputs, targets = self.data.train
        first, end = self.data.offsets[client : client + 2].tolist()
        size = min(self.config.batch_size, end - first)
        # An epoch ends with a short batch, whereas a number of steps takes whole batches across shuffles.
        shuffles = 1 if self.config.epochs else math.ceil(steps * size / (end - first))
        while True:
            rows = torch.cat([torch.randperm(end - first, device=targets.device) for _ in range(shuffles)])
            rows = first + rows[: steps * size]
            yield from zip(self._split(inputs, rows, size), targets[rows].split(size), strict=True)

    def _split(self, inputs: Inputs, rows: Tensor, size: int) -> Iterator[Inputs]:
        if isinstance(inputs, Tensor):
            for block in rows.split(max(1, 512 // size) * size):  # One look-up serves many small batches.
                yield from self.laid_out(inputs.index_select(0, block)).split(size)
            return
        for batch in rows.split(size):
            longest = int(inputs["attention_mask"][batch].sum(1).max())
            yield {name: values[batch, :longest] for name, values in inputs.items()}

    def laid_out(self, inputs: Tensor) -> Tensor:
        return inputs.to(memory_format=torch.channels_last) if self.channels_last else inputs

    def optimizer(self, lr: float) -> torch.optim.Optimizer:
        config = self.config
        momentum = {"momentum": config.momentum} if config.optimizer == "sgd" else {}
        return OPTIMIZERS[config.optimizer](
            self._parameters, lr=lr, weight_decay=config.weight_decay, fused=True, **momentum
        )

    def _loss(self, inputs: Inputs, targets: Tensor) -> Tensor:
        if self.config.algorithm != "moon":
            return LOSSES[self.config.loss](self.model(inputs), targets)
        features = self.model.body(inputs)
        with torch.no_grad():
            others = torch.stack([each.body(inputs) for each in (self._server, self._previous)], 1)
        similarities = F.cosine_similarity(features[:, None], others, dim=2) / MOON_TEMPERATURE
        contrast = F.cross_entropy(similarities, torch.zeros_like(targets))
        return F.cross_entropy(self.model.head(features), targets) + self.config.mu * contrast
