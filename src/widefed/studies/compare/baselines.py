"""The two baselines of a federated run, each with that run's split, first weights and budget."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from widefed.config.settings import Settings
from widefed.data.federation import Examples
from widefed.engine.choice import Engine
from widefed.engine.learner import ModelState
from widefed.errors import Diverged
from widefed.federated.experiment import Experiment
from widefed.federated.loop import states_by_round
from widefed.federated.state import TrainState
from widefed.setup.factory import Factory
from widefed.setup.resolve import resolve_config

# A baseline sends nothing, so it has none of what happens to updates, nor to clients, in a federation.
NOT_FEDERATED = {
    name: Settings.model_fields[name].default
    for name in (
        *("algorithm", "aggregate", "compress", "privacy", "faults", "finetune", "client_dropout"),
        *("speed", "bandwidth", "work_factor", "deadline", "stragglers", "watch", "start"),
    )
}


def pooled(experiment: Experiment) -> Experiment:
    """All rows in one place. A round has as many steps as a client's, on as many examples as the cohort's."""
    work, train = experiment.config.work, experiment.federation.train
    steps, batch_size = work.steps or work.epochs or 1, "full"
    if work.batch_size is not None:
        sizes = train.sizes[train.sizes > 0]
        each = work.usual_steps(sizes)
        seen = work.examples_seen(sizes, each)
        # Clients' steps move the global model as far as their weights in the average let them.
        steps = round(
            np.average(each, weights=sizes if experiment.settings.weighting == "examples" else None)
        )
        batch_size = str(math.ceil(experiment.updates_per_round * seen.mean() / steps))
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
    # With one gradient a round and FedAvg's step, the server's rate is only a factor of the clients'.
    algorithm = experiment.config.algorithm
    server_lr = (
        settings.server_lr if algorithm.single_gradient and not algorithm.has_own("server_update") else 1.0
    )
    settings = settings.changed(**NOT_FEDERATED, server_lr=server_lr, **changes)
    federation = replace(experiment.federation, names=[name], train=rows, validation=None, own_test=None)
    return replace(
        experiment,
        settings=settings,
        config=resolve_config(settings, Factory({})),
        federation=federation,
        cohort_size=1,
    )


def train_baselines(
    experiments: Sequence[Experiment], engine: Engine, round_done: Callable[[], None]
) -> list[ModelState | Diverged]:
    """Each one's last model. Nothing is scored or written on the way."""
    for reached in states_by_round(experiments, engine):  # noqa: B007
        round_done()
    return [each.model if isinstance(each, TrainState) else each for each in reached]
