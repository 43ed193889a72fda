"""Training without a server, on a federated run's split and initial weights: pooled, or each client apart."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from widefed.config.settings import NONE, STAGE_SETTINGS, Settings
from widefed.data.federation import Indices
from widefed.engine.choice import Engine
from widefed.engine.learner import ModelState
from widefed.engine.work import ClientTask, TaskSetup
from widefed.federated.experiment import Experiment
from widefed.setup.data_defaults import dp_sgd_defaults, with_table_defaults
from widefed.setup.factory import Factory
from widefed.setup.resolve import resolve_config, resolved_settings

# A baseline sends no updates and has no unreliable clients, so it takes the defaults of these settings.
FEDERATED_SETTINGS = (
    *("algorithm", "aggregate", *STAGE_SETTINGS, "finetune", "watch", "start"),
    *("client_dropout", "speed", "bandwidth", "work_factor", "deadline", "stragglers", "straggler_share"),
)


def pooled(experiment: Experiment, factory: Factory | None = None) -> Experiment:
    """All rows in one place. A round has as many steps as a client's, on as many examples as the cohort's."""
    factory = factory or Factory({})
    experiment = _without_dp_sgd(experiment, factory)
    work, train = experiment.config.work, experiment.federation.train
    steps, batch_size = work.steps or work.epochs or 1, "full"
    if work.batch_size is not None:
        sizes = train.sizes[train.sizes > 0]
        client_steps = work.usual_steps(sizes)
        # A client's steps move the global model in proportion to its weight in the average.
        weights = sizes if experiment.settings.weighting == "examples" else None
        steps = round(np.average(client_steps, weights=weights))
        examples = experiment.updates_per_round * work.examples_seen(sizes, client_steps).mean()
        batch_size = str(math.ceil(examples / steps))
    changes = {"local_epochs": None, "local_steps": steps, "batch_size": batch_size}
    federation = replace(experiment.federation, names=["all"], train=train.pooled(), validation=None)
    plain = changed(apart(experiment, factory), factory, **changes)
    return replace(plain, federation=federation, cohort_size=1)


def apart(experiment: Experiment, factory: Factory) -> Experiment:
    """Each client with the local work that it would do as a member of the cohort, and with nothing else."""
    experiment = _without_dp_sgd(experiment, factory)
    changes = {key: Settings.model_fields[key].default for key in FEDERATED_SETTINGS}
    # With one gradient a round and FedAvg's server step, server_lr only scales lr.
    algorithm, lr = experiment.config.algorithm, experiment.config.lr
    if algorithm.single_gradient and not algorithm.has_own("server_update"):
        lr *= experiment.settings.server_lr or 0
    return changed(experiment, factory, **changes, lr=lr, server_lr=1.0)


def changed(experiment: Experiment, factory: Factory, **changes: object) -> Experiment:
    """For changes that leave the data and the model as they are, and need no new validation."""
    settings = experiment.settings.changed(**changes)
    return replace(experiment, settings=settings, config=resolve_config(settings, factory))


def train_apart(experiments: Sequence[Experiment], engine: Engine) -> Iterator[list[ModelState]]:
    """After each round, every experiment's stack of models, which the next round overwrites.

    A stack has a row for each client that has training rows. An experiment that is done keeps its last one.
    """
    cohorts = [np.flatnonzero(each.federation.train.sizes) for each in experiments]
    stacks = [_repeated(each.start, len(cohort)) for each, cohort in zip(experiments, cohorts, strict=True)]

    def set_up(position: int, members: Indices) -> TaskSetup:
        stack, rows = stacks[position], np.searchsorted(cohorts[position], members)
        return TaskSetup(
            ModelState(stack.weights[rows], {name: x[rows] for name, x in stack.buffers.items()})
        )

    for number in range(1, max(each.settings.rounds for each in experiments) + 1):
        tasks = {
            position: ClientTask(
                partial(set_up, position),
                each.federation.train,
                cohorts[position],
                each.config.work.usual_steps(each.federation.train.sizes_of(cohorts[position])),
                each.settings.seed,
                number,
                each.config.lr_at(number),
                each.config.weight_decay,
            )
            for position, each in enumerate(experiments)
            if number <= each.settings.rounds
        }
        positions = list(tasks)
        for trained in engine.executor.train(list(tasks.values())):
            position = positions[trained.task_index]
            stack, rows = stacks[position], np.searchsorted(cohorts[position], trained.clients)
            stack.weights[rows] = trained.weights
            for name, values in stack.buffers.items():
                values[rows] = trained.buffers[name]
        yield stacks


def _repeated(model: ModelState, count: int) -> ModelState:
    def stack(values: torch.Tensor) -> torch.Tensor:
        return values.expand(count, *values.shape).clone()

    return ModelState(stack(model.weights), {name: stack(each) for name, each in model.buffers.items()})


def _without_dp_sgd(experiment: Experiment, factory: Factory) -> Experiment:
    """DP-SGD's defaults suit clipped, noisy gradients, so a baseline gets the usual ones in their place."""
    settings, config, federation = experiment.settings, experiment.config, experiment.federation
    if not config.dp_sgd:
        return experiment
    defaults = dp_sgd_defaults(settings, config, federation).items()
    unset = {key: None for key, value in defaults if getattr(settings, key) == value}
    settings = settings.changed(privacy=NONE, **unset)
    settings = with_table_defaults(settings, replace(config, privacy=None), federation)
    config = resolve_config(settings, factory)
    return replace(experiment, settings=resolved_settings(settings, config), config=config)
