"""One round: draw the cohort, train it, and update the global model."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from widefed.algorithms.aggregation import BufferMerge, WeightedMean, finite_rows
from widefed.data.federation import Indices
from widefed.engine.learner import ModelState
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


def play_round(experiment: Experiment, model: ModelState, round_number: int) -> Round:
    """`model` is left as it is, so a round that is cut short changes nothing."""
    settings, algorithm = experiment.settings, experiment.recipe.algorithm
    offsets = experiment.federation.train.offsets
    drawn = draw_cohort(settings.seed, round_number, len(offsets) - 1, experiment.cohort_size)
    cohort = drawn[offsets[drawn + 1] > offsets[drawn]]
    message_bytes = model.weights.nbytes + sum(
        model.buffers[name].nbytes for name in experiment.learner.sent_buffers
    )
    traffic = len(cohort) * message_bytes, len(drawn) * message_bytes
    if not len(cohort):
        return Round(model, math.nan, 0, [], *traffic)

    def importance(clients: Indices) -> Indices:
        by_examples = settings.weighting == "examples"
        return offsets[clients + 1] - offsets[clients] if by_examples else np.ones_like(clients)

    total = importance(cohort).sum()
    mean = WeightedMean(model.weights)
    merges = {name: BufferMerge(buffer) for name, buffer in model.buffers.items()}
    loss_sum, seen, rejected = 0.0, 0, []
    lr = experiment.recipe.lr_at(round_number)
    for trained in experiment.engine.executor.train(model, cohort, round_number, lr):
        updates = algorithm.client_update(model.weights, trained.weights)
        sound = finite_rows(updates)
        for name, merge in merges.items():
            sound &= merge.sound_rows(trained.buffers[name])
        kept = sound.cpu().numpy()
        rejected += trained.clients[~kept].tolist()
        if not kept.any():
            continue
        # A zero share would not remove a NaN, so rejected rows are left out.
        rows: slice | Tensor = slice(None) if kept.all() else sound
        shares = torch.from_numpy(importance(trained.clients[kept]) / total).to(updates)
        mean.add(updates[rows], shares)
        for name, merge in merges.items():
            merge.add(trained.buffers[name][rows], shares)
        loss_sum += float(trained.loss_sums[rows].double().sum())
        seen += int(trained.examples_seen[kept].sum())

    if len(rejected) == len(cohort):
        raise _diverged(experiment, round_number, cohort, "no client's update was finite")
    weights = algorithm.server_update(model.weights, mean.result(), settings.server_lr)
    if not finite_rows(weights):
        raise _diverged(experiment, round_number, cohort, "the updated model was not finite")
    buffers = {name: merge.result() for name, merge in merges.items()}
    return Round(
        ModelState(weights, buffers), loss_sum / seen, len(cohort) - len(rejected), sorted(rejected), *traffic
    )


def likely_cause(experiment: Experiment, round_number: int, clients: Indices | list[int]) -> str:
    """Why these clients' updates were not finite."""
    train = experiment.federation.train
    for client in clients:
        rows = slice(train.offsets[client], train.offsets[client + 1])
        if not (train.inputs[rows].isfinite().all() and train.targets[rows].isfinite().all()):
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
