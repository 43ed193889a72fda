"""Passing each round's metrics, and anything that went wrong in it, to the job's reporter."""

import numpy as np

from widefed.federated.callback import Callback
from widefed.federated.divergence import likely_cause
from widefed.federated.run import Run
from widefed.federated.state import Spending
from widefed.reporter import Reporter
from widefed.text import count


class RoundLogger(Callback):
    """Each kind of problem is reported the first time only."""

    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        self._reported: set[str] = set()

    def on_train_begin(self, run: Run) -> None:
        for warning in run.experiment.config.schedule.warnings(run.experiment.settings.rounds):
            self._reporter.warning(warning)
        for row in run.history:
            self._reporter.curve(self, run.name, row)
        if run.lost_rounds:
            self._reporter.round_info(
                f"The checkpoint is {count(run.lost_rounds, 'round')} behind metrics.csv. The lost steps "
                "still count towards ε, because their results were published."
            )

    def on_round_end(self, run: Run) -> None:
        metrics, warn = run.metrics, self._reporter.round_warning
        for note in filter(self._is_new, run.divergence.notes.values()):
            warn(note)
        if run.rejected and self._is_new("rejected"):
            name = run.experiment.federation.names[run.rejected[0]]
            warn(
                f"Round {run.round}: the update of client {name!r} was not finite and was rejected. Most "
                f"likely {likely_cause(run.experiment, run.round, run.rejected)}. The metrics count all "
                "rejections."
            )
        if not (metrics["accepted"] or run.experiment.config.sampler.may_be_empty) and self._is_new("empty"):
            if metrics["rejected"]:
                reason = "no update could be used"
            elif run.summary_entries.get("secure_aggregation"):
                reason = "there was no secure sum"
            elif metrics["dropped"] or metrics["late"]:
                reason = "every client dropped out or was late"
            else:
                reason = "the cohort had no examples"
            warn(f"Round {run.round}: {reason}, so the model is unchanged.")
        if run.state.spending and "budget" not in self._reported:
            self._report_spent_budget(run, run.state.spending)
        self._reporter.curve(self, run.name, metrics)
        self._reporter.progress(metrics)

    def _report_spent_budget(self, run: Run, spending: Spending) -> None:
        exhausted = np.flatnonzero(~spending.has_budget)
        has_rounds_left = run.round < run.experiment.settings.rounds
        if len(exhausted) and has_rounds_left and not run.is_out_of_budget and self._is_new("budget"):
            self._reporter.round_info(
                f"Round {run.round}: client {run.experiment.federation.names[exhausted[0]]!r} has spent its "
                "privacy budget, and trains no more. Others stop as they spend theirs."
            )

    def _is_new(self, problem: str) -> bool:
        is_new = problem not in self._reported
        self._reported.add(problem)
        return is_new
