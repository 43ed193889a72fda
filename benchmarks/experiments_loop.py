"""Federated training in plain PyTorch at its best, for `experiments.py`. It uses nothing of widefed.

There is one process of one thread for each core, and each takes whole clients, the longest first. Optimisers
are fused, images take the faster memory layout, and a batch of texts is padded only to its longest.
"""

import copy
import itertools
import math
import multiprocessing
import time
from dataclasses import dataclass

import numpy as np
import torch
from sklearn.metrics import f1_score
from torch.nn import functional as F

SCORED_AT_ONCE = 128
MOON_TEMPERATURE = 0.5


@dataclass(frozen=True)
class Recipe:
    seed: int
    rounds: int
    per_round: int
    eval_every: int
    batch_size: int
    epochs: int | None
    steps: int | None
    optimizer: str
    lr: float
    momentum: float
    weight_decay: float
    cosine: bool
    augment: bool  # A random crop with a border of 4, and a flip.
    algorithm: str  # fedavg, fedprox or moon.
    mu: float
    straggler_share: float
    drops_stragglers: bool


@dataclass(frozen=True)
class Data:
    """Each set is (inputs, labels). Texts are a dict of tensors, padded on the right."""

    train: tuple
    offsets: np.ndarray  # Client k has the training rows from offsets[k] to offsets[k + 1].
    scored: dict[str, tuple]
    classes: int
    black: torch.Tensor | None  # [channels, 1, 1], for images.
    white: torch.Tensor | None


def batch_of(inputs, rows):
    if isinstance(inputs, torch.Tensor):
        return inputs.index_select(0, rows)
    longest = int(inputs["attention_mask"][rows].sum(1).max())
    return {name: values[rows, :longest] for name, values in inputs.items()}


def cropped_and_flipped(images, black, pad=4):
    count, channels, height, width = images.shape
    padded = black.expand(count, channels, height + 2 * pad, width + 2 * pad).clone()
    padded[..., pad:-pad, pad:-pad] = images
    top, left = torch.randint(2 * pad + 1, (2, count))
    crops = padded.unfold(2, height, 1).unfold(3, width, 1)[torch.arange(count), :, top, left]
    return torch.where(torch.rand(count, 1, 1, 1) < 0.5, crops.flip(-1), crops)


def changing(model):
    """The tensors that training changes: trained parameters, and the statistics of BatchNorm that trains."""
    norms = [each for each in model.modules() if isinstance(each, torch.nn.BatchNorm2d) and each.training]
    statistics = [tensor for each in norms for tensor in (each.running_mean, each.running_var)]
    return [each.data for each in model.parameters() if each.requires_grad] + statistics


def shared_copy(tensors):
    return [each.clone().share_memory_() for each in tensors]


class Worker:
    """What each forked process has. Only `server`, `sums` and `previous` are in shared memory."""

    def __init__(self, model, data, recipe, cores):
        self.model, self.data, self.recipe = model.train(), data, recipe
        self.layout = self._faster_layout()
        self.parameters = [each for each in model.parameters() if each.requires_grad]
        self.tensors = changing(model)
        self.server = shared_copy(self.tensors)
        self.sums = [shared_copy(self.tensors) for _ in range(cores)]
        self.number = 0  # Which of `sums` is this process's.
        if recipe.algorithm == "moon":
            self.previous = [shared_copy(self.tensors) for _ in data.offsets[1:]]
            self.others = copy.deepcopy(model), copy.deepcopy(model)

    def _faster_layout(self):
        if not any(isinstance(each, torch.nn.Conv2d) for each in self.model.modules()):
            return None
        seconds = {}
        for layout in (torch.contiguous_format, torch.channels_last):
            model = copy.deepcopy(self.model).to(memory_format=layout)
            images = self.data.train[0][: self.recipe.batch_size].contiguous(memory_format=layout)
            for _ in range(4):
                began = time.perf_counter()
                model(images).sum().backward()
                seconds[layout] = min(seconds.get(layout, math.inf), time.perf_counter() - began)
        layout = min(seconds, key=seconds.get)
        self.model.to(memory_format=layout)
        return layout

    def _laid_out(self, inputs):
        return inputs.contiguous(memory_format=self.layout) if self.layout else inputs

    def _batches(self, client, steps):
        first, end = self.data.offsets[client : client + 2].tolist()
        size = min(self.recipe.batch_size, end - first)
        shuffles = (first + torch.randperm(end - first) for _ in itertools.count())
        if self.recipe.epochs:
            return itertools.islice((rows for each in shuffles for rows in each.split(size)), steps)
        needed = math.ceil(steps * size / (end - first))
        return torch.cat(list(itertools.islice(shuffles, needed)))[: steps * size].split(size)

    def _optimizer(self, lr):
        options = {"lr": lr, "weight_decay": self.recipe.weight_decay, "fused": True}
        if self.recipe.optimizer == "sgd":
            return torch.optim.SGD(self.parameters, momentum=self.recipe.momentum, **options)
        return {"adam": torch.optim.Adam, "adamw": torch.optim.AdamW}[self.recipe.optimizer](
            self.parameters, **options
        )

    def _loss(self, inputs, labels):
        if self.recipe.algorithm != "moon":
            return F.cross_entropy(self.model(inputs), labels)
        features = self.model.body(inputs)
        with torch.no_grad():
            others = torch.stack([each.body(inputs) for each in self.others], 1)
        similarities = F.cosine_similarity(features[:, None], others, dim=2) / MOON_TEMPERATURE
        contrast = F.cross_entropy(similarities, torch.zeros_like(labels))
        return F.cross_entropy(self.model.head(features), labels) + self.recipe.mu * contrast

    def train(self, client, steps, lr, share, seed):
        recipe, (inputs, labels) = self.recipe, self.data.train
        torch.manual_seed(seed)
        torch._foreach_copy_(self.tensors, self.server)
        if recipe.algorithm == "moon":
            for model, weights in zip(self.others, (self.server, self.previous[client]), strict=True):
                torch._foreach_copy_(changing(model), weights)
        self.model.train()
        optimizer, count = self._optimizer(lr), len(self.parameters)
        for rows in self._batches(client, steps):
            batch = batch_of(inputs, rows)
            if recipe.augment:
                batch = cropped_and_flipped(batch, self.data.black)
            optimizer.zero_grad()
            self._loss(self._laid_out(batch), labels[rows]).backward()
            if recipe.algorithm == "fedprox":
                drift = torch._foreach_sub(self.tensors[:count], self.server[:count])
                torch._foreach_add_([each.grad for each in self.parameters], drift, alpha=recipe.mu)
            optimizer.step()
        if recipe.algorithm == "moon":
            torch._foreach_copy_(self.previous[client], self.tensors)
        torch._foreach_add_(self.sums[self.number], self.tensors, alpha=share)

    @torch.no_grad()
    def predict(self, name, rows):
        torch._foreach_copy_(self.tensors, self.server)
        self.model.eval()
        inputs = self.data.scored[name][0]
        batches = (
            self._laid_out(batch_of(inputs, each)) for each in torch.tensor(rows).split(SCORED_AT_ONCE)
        )
        return torch.cat([self.model(batch).argmax(1) for batch in batches]).numpy()


_worker = None  # In a forked process, its Worker.


def _start(worker, numbers):
    global _worker
    _worker, worker.number = worker, numbers.get()


def _call(method, *arguments):
    return getattr(_worker, method)(*arguments)


def _cohort(recipe, sizes, rng):
    """The steps of each client that trains in a round."""
    clients = rng.choice(len(sizes), recipe.per_round, replace=False)
    unit = -(-sizes[clients] // recipe.batch_size) if recipe.epochs else 1
    work = np.full(len(clients), recipe.epochs or recipe.steps)
    if slow := math.floor(round(recipe.straggler_share * len(clients), 9)):
        work[:slow] = 0 if recipe.drops_stragglers else rng.integers(1, work[:slow])
    return {
        k: steps
        for k, steps in zip(clients.tolist(), (work * unit).tolist(), strict=True)
        if steps and sizes[k]
    }


def _scores(pool, cores, data):
    scores = {}
    for name, (inputs, labels) in data.scored.items():
        lengths = inputs["attention_mask"].sum(1) if isinstance(inputs, dict) else torch.zeros(len(labels))
        parts = np.array_split(lengths.argsort(stable=True).numpy(), min(len(labels), 4 * cores))[::-1]
        predicted = np.concatenate(pool.starmap(_call, [("predict", name, rows) for rows in parts], 1))
        truth = labels.numpy()[np.concatenate(parts)]
        scores[f"{name}_accuracy"] = float((predicted == truth).mean())
        scores[f"{name}_f1"] = float(f1_score(truth, predicted, average="macro", zero_division=0))
    return scores


def train(model, data, recipe, cores):
    """Yields a row of metrics for each round. Call it in a process that has only ever had one thread."""
    worker, sizes = Worker(model, data, recipe, cores), np.diff(data.offsets)
    rng, context = np.random.default_rng(recipe.seed), multiprocessing.get_context("fork")
    worker._optimizer(recipe.lr)  # The first optimiser imports much, which is no part of training.
    numbers = context.SimpleQueue()
    for number in range(cores):
        numbers.put(number)
    with context.Pool(cores, _start, (worker, numbers)) as pool:
        for number in range(1, recipe.rounds + 1):
            began = time.perf_counter()
            factor = (1 + math.cos(math.pi * (number - 1) / recipe.rounds)) / 2 if recipe.cosine else 1
            cohort = _cohort(recipe, sizes, rng)
            total = sizes[list(cohort)].sum()
            tasks = [
                ("train", k, cohort[k], recipe.lr * factor, float(sizes[k] / total), int(rng.integers(2**62)))
                for k in sorted(cohort, key=cohort.get, reverse=True)
            ]
            if tasks:
                torch._foreach_zero_([each for sums in worker.sums for each in sums])
                pool.starmap(_call, tasks, 1)
                for tensor, *sums in zip(worker.server, *worker.sums, strict=True):
                    tensor.copy_(sum(sums))
            row = {"round": number, "train_seconds": time.perf_counter() - began}
            is_scored = number % recipe.eval_every == 0 or number == recipe.rounds
            yield row | (_scores(pool, cores, data) if is_scored else {})
