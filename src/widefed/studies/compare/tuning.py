"""Training many candidates as one stack, and keeping those that do best on validation rows."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from widefed.data.federation import Examples
from widefed.engine.auroc import Reals
from widefed.engine.choice import Engine
from widefed.engine.learner import ModelState
from widefed.federated.client_states import ClientStates
from widefed.federated.experiment import Experiment
from widefed.federated.local_parameters import one_of
from widefed.federated.loop import states_by_round
from widefed.federated.personal import PersonalModels
from widefed.federated.state import TrainState
from widefed.setup.factory import Factory
from widefed.setup.stacking import engine_for, stack_key
from widefed.studies.compare import baselines
from widefed.studies.compare.models import Models, Network, of_each_client, validation_losses
from widefed.studies.compare.progress import StagedProgress

# Runs train as one stack while their models take no more than this.
STACK_BYTES = 1 << 30
# A candidate is validated after these shares of its rounds, if the user left their number open.
CHECKPOINTS = (0.04, 0.12, 0.24, 0.4, 0.65, 1)

# For a round, from an experiment's position and a holder, to that holder's model unless it has diverged.
ModelsOfRound = Callable[[int, int], Models | None]
Trainer = Callable[[Sequence[Experiment], Engine], Iterator[ModelsOfRound]]


@dataclass(frozen=True)
class Choice:
    candidate: int  # Its position.
    rounds: int
    losses: Reals | None = None  # On the validation rows. These two are None if nothing was tried.
    model: Models | None = None  # It was trained without those rows.


@dataclass(frozen=True)
class Search:
    """One seed's candidates for one way. Each holder chooses for itself, and there may be just one."""

    experiments: Sequence[Experiment]  # Without the validation rows.
    validation: Mapping[int, Examples]  # By holder.
    stops_early: bool
    tabular: bool
    best: dict[int, Choice] = field(default_factory=dict)

    def choice(self, holder: int = 0) -> Choice:
        """The first candidate, if none was validated or all diverged."""
        return self.best.get(holder) or Choice(0, self.experiments[0].settings.rounds)


def mean_loss(losses: Reals | None) -> float:
    return math.inf if losses is None else float(losses.mean())


def in_stacks(
    experiments: Sequence[Experiment], progress: StagedProgress
) -> Iterator[tuple[list[int], Engine]]:
    """The positions of experiments that can train together, with their engine."""
    alike: dict[object, list[int]] = {}
    for position, each in enumerate(experiments):
        alike.setdefault(stack_key(each), []).append(position)
    for positions in alike.values():
        first = experiments[positions[0]]
        size = max(1, STACK_BYTES // (2 * first.cohort_size * first.start.weights.nbytes))
        for start in range(0, len(positions), size):
            stack = positions[start : start + size]
            yield stack, engine_for([experiments[position] for position in stack], progress)


def tune(searches: Sequence[Search], train: Trainer, progress: StagedProgress) -> None:
    """Fill in each search's `best`."""
    trials = [
        (search, position, experiment)
        for search in searches
        for position, experiment in enumerate(search.experiments)
        if search.validation
    ]
    progress.begin_stage(sum(experiment.settings.rounds for *_, experiment in trials))
    for stack, engine in in_stacks([experiment for *_, experiment in trials], progress):
        for number, model_of in enumerate(train([trials[each][2] for each in stack], engine), 1):
            for row, (search, candidate, experiment) in enumerate(trials[each] for each in stack):
                progress.progress({})
                shares = CHECKPOINTS if search.stops_early else (1,)
                if number not in {max(1, round(share * experiment.settings.rounds)) for share in shares}:
                    continue
                for holder, rows in search.validation.items():
                    if (model := model_of(row, holder)) is not None:
                        losses = validation_losses(model, rows, search.tabular)
                        if losses.mean() < mean_loss(search.choice(holder).losses):
                            search.best[holder] = Choice(candidate, number, losses, model)


def federated_rounds(experiments: Sequence[Experiment], engine: Engine) -> Iterator[ModelsOfRound]:
    """A `Trainer`. Where an algorithm gives the clients models of their own, it is judged by those."""

    def model_of(position: int, _holder: int) -> Models | None:
        experiment, state = experiments[position], states[position]
        if not isinstance(state, TrainState):
            return None
        if experiment.config.clients_keep_models:
            return of_each_client(PersonalModels(experiment, state.model, state.clients), engine)
        return Network(experiment, engine, state.model)

    for states in states_by_round(experiments, engine):  # noqa: B007
        yield model_of


def rounds_apart(experiments: Sequence[Experiment], engine: Engine) -> Iterator[ModelsOfRound]:
    """A `Trainer` whose holders are the clients."""

    def model_of(position: int, holder: int) -> Models | None:
        sizes = experiments[position].federation.train.sizes
        row = one_of(stacks[position], int(np.count_nonzero(sizes[:holder])))
        if not (sizes[holder] and row.weights.isfinite().all()):
            return None
        copy = ModelState(row.weights.clone(), {name: each.clone() for name, each in row.buffers.items()})
        return Network(experiments[position], engine, copy)

    for stacks in baselines.train_apart(experiments, engine):  # noqa: B007
        yield model_of


def fine_tuned(
    jobs: Sequence[tuple[Experiment, ModelState, int]], factory: Factory, progress: StagedProgress
) -> Iterator[tuple[int, Mapping[int, Network]]]:
    """For each job's position, the model after each of the experiment's clients has taken so many epochs."""
    experiments = [baselines.changed(experiment, factory, finetune=epochs) for experiment, _, epochs in jobs]
    for stack, engine in in_stacks(experiments, progress):
        for position in stack:
            experiment = experiments[position]
            untuned = PersonalModels(
                experiment, jobs[position][1], ClientStates(len(experiment.federation.names))
            )
            yield position, of_each_client(untuned.fine_tuned(engine), engine)


def with_training_rows(experiment: Experiment, rows: Examples) -> Experiment:
    return replace(experiment, federation=replace(experiment.federation, train=rows, validation=None))
