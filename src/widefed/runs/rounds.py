"""One round: draw the cohort, train it, and update the global model."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from widefed.algorithms.aggregation import BufferMerge, WeightedMean, finite_rows
from widefed.data.federation import Indices
from widefed.engine.learner import ModelState
from widefed.engine.work import Assignment, Trained
from widefed.errors import Diverged
from widefed.randomness import Purpose, stream
from widefed.runs.experiment import Experiment


@dataclass(frozen=True)
class Round:
    model: ModelState
    train_loss: float
    accepted: int
    rejected: list[int]
    bytes_up: int
    bytes_down: int


def draw_cohort(seed: int, round_number: int, clients: int, size: int) -> Indices:
    """Without replacement, in client order."""
    return np.sort(stream(seed, Purpose.COHORT, round_number).choice(clients, size, replace=False))


class OpenRound:
    """Collects a cohort's updates. `model` is left as it is, so a round cut short changes nothing."""

    def __init__(self, experiment: Experiment, model: ModelState, round_number: int) -> None:
        self._experiment, self._model, self._number = experiment, model, round_number
        settings, train = experiment.settings, experiment.federation.train
        self._drawn = draw_cohort(settings.seed, round_number, len(train.offsets) - 1, experiment.cohort_size)
        self._cohort = self._drawn[train.sizes_of(self._drawn) > 0]
        lr = experiment.recipe.lr_at(round_number)
        self.assignment = Assignment(
            model, train, self._cohort, settings.seed, round_number, lr, settings.weight_decay
        )
        self._total = self._importance(self._cohort).sum()
        self._mean = WeightedMean(model.weights)
        self._merges = {name: BufferMerge(buffer) for name, buffer in model.buffers.items()}
        self._loss_sum, self._seen = 0.0, 0
        self._rejected: list[int] = []

    def _importance(self, clients: Indices) -> Indices:
        by_examples = self._experiment.settings.weighting == "examples"
        return self.assignment.data.sizes_of(clients) if by_examples else np.ones_like(clients)

    def add(self, trained: Trained) -> None:
        recipe = self._experiment.recipe
        updates = recipe.algorithm.client_update(self._model.weights, trained.weights)
        sound = finite_rows(updates)
        for name, merge in self._merges.items():
            sound &= merge.sound_rows(trained.buffers[name])
        kept = sound.cpu().numpy()
        self._rejected += trained.clients[~kept].tolist()
        if not kept.any():
            return
        # A zero share would not remove a NaN, so rejected rows are left out.
        rows: slice | Tensor = slice(None) if kept.all() else sound
        shares = torch.from_numpy(self._importance(trained.clients[kept]) / self._total).to(updates)
        self._mean.add(updates[rows], shares)
        for name, merge in self._merges.items():
            merge.add(trained.buffers[name][rows], shares)
        self._loss_sum += float(trained.loss_sums[rows].sum(dtype=torch.float64))
        self._seen += int(
            recipe.work.examples_seen(self.assignment.data.sizes_of(trained.clients[kept])).sum()
        )

    def close(self) -> Round:
        """Update the global model, or raise `Diverged`."""
        experiment, model = self._experiment, self._model
        message = model.weights.nbytes + sum(
            model.buffers[name].nbytes for name in experiment.learner.sent_buffers
        )
        traffic = len(self._cohort) * message, len(self._drawn) * message
        if not len(self._cohort):
            return Round(model, math.nan, 0, [], *traffic)
        accepted = len(self._cohort) - len(self._rejected)
        if not accepted:
            raise _diverged(experiment, self._number, self._cohort, "no client's update was finite")
        weights = experiment.recipe.algorithm.server_update(
            model.weights, self._mean.result(), experiment.settings.server_lr
        )
        if not finite_rows(weights):
            raise _diverged(experiment, self._number, self._cohort, "the updated model was not finite")
        buffers = {name: merge.result() for name, merge in self._merges.items()}
        return Round(
            ModelState(weights, buffers),
            float(np.square(experiment.target_units).mean()) * self._loss_sum / self._seen,
            accepted,
            sorted(self._rejected),
            *traffic,
        )


def likely_cause(experiment: Experiment, round_number: int, clients: Indices | list[int]) -> str:
    """Why these clients' updates were not finite."""
    train = experiment.federation.train
    for client in clients:
        if not all(tensor.isfinite().all() for tensor in train.take(train.held_by(client))):
            return f"the data of client {experiment.federation.names[client]!r} hold NaN or infinite values"
    rate = f"lr ({experiment.recipe.lr_at(round_number):g})"
    if experiment.settings.server_lr > 1:
        rate += f" or server_lr ({experiment.settings.server_lr:g})"
    return f"{rate} is too high for this model and the scale of its data"


def _diverged(experiment: Experiment, round_number: int, cohort: Indices, symptom: str) -> Diverged:
    kept = f"the model from round {round_number - 1}" if round_number > 1 else "the starting model"
    return Diverged(
        f"The run diverged in round {round_number}: {symptom}. "
        f"Most likely {likely_cause(experiment, round_number, cohort)}. It keeps {kept}."
    )
