"""The two baselines of a federated run, each with that run's split, first weights and budget."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from widefed.data.federation import Examples
from widefed.engine.choice import Engine
from widefed.engine.learner import ModelState
from widefed.errors import Diverged
from widefed.runs.experiment import Experiment
from widefed.runs.recipe import read_recipe
from widefed.runs.rounds import OpenRound


def pooled(experiment: Experiment) -> Experiment:
    """All rows in one place. A round has as many steps as a client's, on as many examples as the cohort's."""
    work, train = experiment.recipe.work, experiment.federation.train
    steps, batch_size = work.steps or work.epochs or 1, "full"
    if work.batch_size is not None:
        sizes = train.sizes[train.sizes > 0]
        seen = work.examples_seen(sizes)
        each = np.full(len(sizes), steps) if work.steps else steps * np.ceil(sizes / work.batch_size)
        # Clients' steps move the global model as far as their weights in the average let them.
        steps = round(
            np.average(each, weights=sizes if experiment.settings.weighting == "examples" else None)
        )
        batch_size = str(math.ceil(experiment.cohort_size * seen.mean() / steps))
    return _one_holder(
        experiment, train.pooled(), "all", local_epochs=None, local_steps=steps, batch_size=batch_size
    )


def alone(experiment: Experiment, client: int) -> Experiment:
    """One client, doing in every round the local work that it would do as a member of the cohort."""
    train = experiment.federation.train
    return _one_holder(
        experiment, train.regroup([train.held_by(client)]), experiment.federation.names[client]
    )


def _one_holder(experiment: Experiment, rows: Examples, name: str, **changes: object) -> Experiment:
    settings = experiment.settings
    # With one gradient a round, the server's rate is only a factor of the clients'.
    server_lr = settings.server_lr if experiment.recipe.algorithm.single_gradient else 1.0
    settings = settings.changed(algorithm="fedavg", server_lr=server_lr, **changes)
    federation = replace(experiment.federation, names=[name], train=rows, validation=None, own_test=None)
    return replace(
        experiment, settings=settings, recipe=read_recipe(settings), federation=federation, cohort_size=1
    )


def train_baselines(
    experiments: Sequence[Experiment], engine: Engine, round_done: Callable[[], None]
) -> list[ModelState | Diverged]:
    """Each one's last model. Nothing is scored or written on the way."""
    models: list[ModelState | Diverged] = [experiment.start for experiment in experiments]
    for number in range(1, experiments[0].settings.rounds + 1):
        going = {
            position: OpenRound(experiments[position], model, number)
            for position, model in enumerate(models)
            if isinstance(model, ModelState)
        }
        rounds = list(going.values())
        for trained in engine.executor.train([each.assignment for each in rounds]) if rounds else ():
            rounds[trained.assignment].add(trained)
        for position, open_round in going.items():
            try:
                models[position] = open_round.close().model
            except Diverged as error:
                models[position] = error
        round_done()
    return models
