"""Training runs with the standard callbacks, and collecting their results."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from widefed.callbacks.round_logger import RoundLogger
from widefed.callbacks.run_writer import RunWriter, write_result
from widefed.callbacks.tracking import Tracking
from widefed.config.settings import FROM_PYTHON, short_name
from widefed.convergence.monitor import ConvergenceMonitor
from widefed.data.problems import is_problem_name
from widefed.engine.choice import Engine
from widefed.federated.callback import Callback
from widefed.federated.experiment import Experiment
from widefed.federated.loop import train
from widefed.federated.run import Run
from widefed.io.result import RunRecord
from widefed.io.summary import result_of, unfinished_result
from widefed.reporter import Reporter
from widefed.text import count


class Results(Callback):
    """Each result is written as soon as its run ends, so that an interrupt loses no finished run."""

    def __init__(self) -> None:
        self.ended: dict[Run, RunRecord] = {}

    def on_train_end(self, run: Run) -> None:
        self.ended[run] = result_of(run)
        if run.folder and run.ranks.is_main:
            write_result(self.ended[run], run.folder)

    def so_far(self, run: Run) -> RunRecord | None:
        """None for a run that has not finished a round."""
        return self.ended.get(run) or (unfinished_result(run) if run.round else None)


def fit(
    runs: Sequence[Run],
    reporter: Reporter,
    callbacks: Sequence[Callback] = (),
    study: Path | None = None,
    results: Results | None = None,
) -> list[RunRecord]:
    """Train runs that share an engine. `callbacks` are called for every run, on that run's rank 0.

    `study` is the folder of the sweep or the comparison that they belong to. `results` lets the caller
    collect what there is after an interrupt.
    """
    results = results or Results()
    by_run = {
        run: [*_standard_callbacks(run, reporter), *(callbacks if run.ranks.is_main else ()), results]
        for run in runs
    }
    with ExitStack() as logs:
        for run in runs:
            if run.experiment.settings.log and run.ranks.is_main:
                # Last, so that the results are on disk before a tracker is waited for.
                by_run[run].append(logs.enter_context(Tracking(run, reporter, study)))
        train(by_run)
    return list(results.ended.values())


def _standard_callbacks(run: Run, reporter: Reporter) -> list[Callback]:
    callbacks: list[Callback] = []
    if run.experiment.settings.watch:
        callbacks.append(ConvergenceMonitor(run.experiment))
    if run.folder:
        callbacks.append(RunWriter(run.folder))
    return [*callbacks, RoundLogger(reporter)]


def describe(experiment: Experiment, engine: Engine | None = None) -> str:
    """The line that opens a run's output."""
    settings, learner = experiment.settings, experiment.learner
    model = type(learner.template).__name__ if settings.model == FROM_PYTHON else short_name(settings.model)
    data = "your data" if settings.data == FROM_PYTHON else short_name(settings.data)
    data = "a generated problem" if is_problem_name(settings.data) else data
    place = f"{engine.name} executor on {settings.device}" if engine else f"on {settings.device}"
    if experiment.ranks.size > 1:
        place += f", over {experiment.ranks.size:,} ranks"
    return (
        f"{model} ({learner.parameter_count:,} parameters) on {data}: "
        f"{count(len(experiment.federation.names), 'client')}, {experiment.cohort_size:,} a round, {place}"
    )
