"""Short runs of candidate settings, trained together and scored on validation rows."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from torch import Tensor

from widefed.convergence.verdict import generated_problem
from widefed.data.federation import Examples
from widefed.engine.choice import Engine
from widefed.errors import Diverged, InputError
from widefed.federated.divergence import fault_in, has_exploded
from widefed.federated.experiment import Experiment
from widefed.federated.loop import train_round
from widefed.federated.personal import PersonalModels
from widefed.federated.server import ServerRound
from widefed.randomness import Purpose, stream

MOST_ROWS_SCORED = 2000
# A trial is scored after about this many of its rounds, however long it runs.
SCORINGS = 12
RECENT_SHARE = 0.3
# A lurch is a loss this many times the lowest before it, after this share of the rounds, and not lost in the
# noise.
LURCH, LURCH_SHARE, NOTICEABLE = 5, 0.4, 1e-3


class Trial:
    """One candidate. Without validation rows, it is scored on its training rows."""

    def __init__(self, experiment: Experiment, validation: float) -> None:
        """Rows are held out after preprocessing is fitted, so that the trial's weights fit the real run."""
        self.steps = round(experiment.population.mean_steps)  # In the real run.
        if validation and not experiment.federation.validation:
            streams = itertools.repeat(stream(experiment.settings.seed, Purpose.VALIDATION))
            experiment = replace(experiment, federation=experiment.federation.hold_out(validation, streams))
        self.experiment, self.rounds, self.examples_seen, self.diverged = experiment, 0, 0, False
        self.scores: dict[int, tuple[float, float]] = {}  # By round, the loss and the accuracy.
        self.visited: dict[int, Tensor] = {}  # The global weights after rounds 1, 2, 4, … and the latest.
        self.stops: dict[int, tuple[float, float]] = {}  # Its recent scores wherever it was judged.
        self.state = experiment.initial_state()
        federation = experiment.federation
        self._own = federation.validation or federation.train
        rows = stream(experiment.settings.seed, Purpose.MEASURING).permutation(self._own.rows)
        # A generated problem's test loss is its training loss, from one row for each client.
        exact = federation.test if generated_problem(experiment.settings) else None
        self._rows: Examples = exact or self._own.regroup([np.sort(rows[:MOST_ROWS_SCORED])])

    @property
    def lr(self) -> float:
        return self.experiment.config.lr

    @property
    def algorithm(self) -> str:
        return self.experiment.config.algorithm_name

    @property
    def recent(self) -> tuple[float, float]:
        """The loss and the accuracy, averaged over its last rounds, since skewed cohorts make them swing."""
        if self.diverged:
            return math.inf, math.nan
        loss, accuracy = np.mean(
            [each for number, each in self.scores.items() if number > (1 - RECENT_SHARE) * self.rounds], 0
        )
        return float(loss), float(accuracy)

    @property
    def loss(self) -> float:
        return self.recent[0]

    @property
    def got_worse(self) -> bool:
        first = self.scores[0][0]
        return self.loss > first + 0.05 * abs(first)

    @property
    def stalled(self) -> bool:
        """A network whose ReLUs have died stays near its first loss."""
        first = self.scores[0][0]
        return self.loss > first - 0.05 * abs(first)

    @property
    def lurches(self) -> bool:
        """Whether its loss has lately been far above what it had reached, as at the edge of stability."""
        losses = [loss for loss, _ in self.scores.values()]
        lately = [number > LURCH_SHARE * self.rounds for number in self.scores]
        lowest = np.minimum.accumulate(losses)
        return any(
            late and loss > LURCH * low and loss > NOTICEABLE * losses[0] > 0
            for late, loss, low in zip(lately, losses, lowest, strict=True)
        )

    def record(self, engine: Engine) -> None:
        experiment, state = self.experiment, self.state
        if experiment.config.clients_keep_models:
            scores = PersonalModels(experiment, state.model, state.clients).score(engine, self._own)
        else:
            scores = experiment.scorer(engine).score(state.model, self._rows)
        self.scores[self.rounds] = scores.pooled()
        loss = self.scores[self.rounds][0]
        if not (self.rounds or math.isfinite(loss)):
            fault = fault_in(experiment, self._own) or "the model or the loss is undefined on those rows"
            raise InputError(
                f"The first weights have no finite loss on the rows that score the pilot, because {fault}."
            )
        self.diverged |= not math.isfinite(loss)


def advance(
    trials: Sequence[Trial], until: Sequence[int], engine: Engine, round_done: Callable[[], None]
) -> None:
    """Train each trial up to its round in `until`. One that loses an update has diverged."""
    for trial in trials:
        if not trial.rounds:
            trial.record(engine)
    while going := [
        (each, last)
        for each, last in zip(trials, until, strict=True)
        if each.rounds < last and not each.diverged
    ]:
        rounds = [ServerRound(each.experiment, each.state, each.rounds + 1) for each, _ in going]
        for (trial, last), server, outcome in zip(going, rounds, train_round(rounds, engine), strict=True):
            seen = int(trial.experiment.population.examples_seen[server.cohort.members].sum())
            trial.examples_seen += seen * (
                1 + trial.experiment.config.algorithm.has_own("personal_correction")
            )
            trial.rounds += 1
            round_done()
            if isinstance(outcome, Diverged) or outcome.rejected:
                trial.diverged = True
                continue
            trial.state = outcome.state
            trial.visited = {
                number: each for number, each in trial.visited.items() if number.bit_count() == 1
            }
            trial.visited[trial.rounds] = outcome.state.model.weights
            if (last - trial.rounds) % max(1, last // SCORINGS) == 0:
                trial.record(engine)
    for trial in trials:
        trial.diverged |= has_exploded(trial.scores[max(trial.scores)][0], trial.scores[0][0])
        trial.stops[trial.rounds] = trial.recent
