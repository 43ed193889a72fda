"""What some jobs measure, or decide, beside their ordinary training."""

from collections.abc import Sequence

import pandas as pd

from widefed.config.settings import read_settings
from widefed.convergence.measurement import ConstantEstimator
from widefed.federated.callback import Callback
from widefed.federated.run import Run
from widefed.io.result import RunRecord
from widefed.reporter import Reporter
from widefed.research.reproduce.jobs import Job
from widefed.setup.data_provider import DataProvider
from widefed.setup.device import find_device, repeatable
from widefed.setup.prepare import prepare

CLIENTS_SCORED = 10


class TargetReached(Exception):
    def __init__(self, rounds: int) -> None:
        self.rounds = rounds


class StopAtTarget(Callback):
    """Ends a whole sweep once any or all of its runs, as the job says, have reached the target accuracy."""

    def __init__(self, job: Job) -> None:
        self._job, self._target = job, job.settings["target_accuracy"]
        self._reached: dict[Run, bool] = {}  # For the runs of the stack that is training.

    def on_train_begin(self, run: Run) -> None:
        self._reached[run] = any(row["test_accuracy"] >= self._target for row in run.history)

    def on_round_end(self, run: Run) -> None:
        self._reached[run] |= run.metrics["test_accuracy"] >= self._target
        # If memory is short, some runs are in other stacks. They count as not having reached the target.
        if self._job.has_enough(sum(self._reached.values())):
            raise TargetReached(max(each.round for each in self._reached))

    def on_train_end(self, run: Run) -> None:
        del self._reached[run]


class ClientScores(Callback):
    """Scores the global model on the first clients' own rows after every round."""

    def __init__(self) -> None:
        self.rounds: list[pd.DataFrame] = []

    def on_round_end(self, run: Run) -> None:
        self.rounds.append(run.score_clients().head(CLIENTS_SCORED).assign(round=run.round))


def initial_kappa(results: Sequence[RunRecord], reporter: Reporter) -> pd.DataFrame:
    """For each run, κ at its initial weights and β = 1: κ² = Σp_k‖∇F_k − ∇F‖²."""
    data = DataProvider({}, reporter)
    rows = []
    for result in results:
        settings = read_settings(result.settings)
        with repeatable(find_device(settings)):
            experiment = prepare(settings, {}, data)
            estimator = ConstantEstimator(experiment, beta=1)
            kappa = estimator.measure(0, experiment.start.weights, curvature=False).kappa
        rows.append({"seed": settings.seed, "kappa": kappa})
    return pd.DataFrame(rows)
