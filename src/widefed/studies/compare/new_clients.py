"""What a client that took no part would get, found by leaving clients out of tuning and training."""

from collections.abc import Iterator

import numpy as np

from widefed.data.federation import Indices
from widefed.engine.learner import ModelState
from widefed.federated.loop import final_models
from widefed.studies.compare import federated, selection, tuning
from widefed.studies.compare.candidates import Candidates
from widefed.studies.compare.models import Network
from widefed.studies.compare.progress import StagedProgress

MAX_FOLDS = 5


def can_leave_out(seed: Candidates) -> bool:
    """A graph of neighbours would change, and a global model that lacks the clients' layers serves nobody."""
    default = seed.default
    is_unsuited = default.config.strategy.is_decentralised or default.messages.local.names
    return seed.tabular and seed.is_free() and not is_unsuited


def models_without_each(seed: Candidates, progress: StagedProgress) -> Iterator[tuple[Indices, Network]]:
    """For each fold of the clients, the global model of the others, unless that diverged."""
    clients = np.random.default_rng(0).permutation(np.flatnonzero(seed.default.federation.train.sizes))
    folds = np.array_split(clients, min(MAX_FOLDS, len(clients)))
    others = [seed.without(fold) for fold in folds]
    runs = [
        federated.run_of(each, candidates, selection.for_everyone(search, each.federated_linear))
        for each, candidates, search in zip(others, *federated.searched(others, progress), strict=True)
    ]
    progress.begin_stage(0)
    for stack, engine in tuning.in_stacks(runs, progress):
        for position, model in zip(
            stack, final_models([runs[k] for k in stack], engine, lambda: None), strict=True
        ):
            if isinstance(model, ModelState):
                yield folds[position], Network(runs[position], engine, model)
