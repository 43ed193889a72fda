"""The order of the pilot's searches, and the settings that they select."""

from collections.abc import Collection, Iterable
from typing import Any

from widefed.config.toml import LOCAL_WORK
from widefed.convergence.measurement import Measurement, drift_crossover
from widefed.convergence.verdict import DEFAULT_BETA, Constants, Verdict
from widefed.errors import Diverged
from widefed.federated.divergence import likely_cause
from widefed.federated.experiment import Experiment
from widefed.studies.advise import explanation
from widefed.studies.advise.bounds import free_steps
from widefed.studies.advise.candidates import lr_indices, step_candidates
from widefed.studies.advise.search import Search
from widefed.studies.advise.trial import Trial

# Drift corrections are tried once heterogeneity causes this many times the drift that noise does.
DRIFT_WORTH_CORRECTING = 2


class Selection:
    """The constructor runs the pilot.

    A first learning rate serves to choose the local steps and the algorithm, and is then tuned for them.
    The selected `trial` has the lowest loss, whichever search it came from.
    """

    def __init__(self, search: Search, base: Experiment, start: Measurement, given: Collection[str]) -> None:
        self._search, self._base, self._start, self._given = search, base, start, given
        self._tunes_steps = (
            not any(key in given for key in LOCAL_WORK) and not base.config.algorithm.single_gradient
        )
        self.changes: dict[str, Any] = {}
        self.reasons: list[str] = []  # The caller explains a tuned learning rate, which needs the bounds.
        self.cautions: list[str] = []
        self.trial = trial = self._with_given_lr() if "lr" in given else self._with_tuned_lr()
        if trial.diverged:
            self.cautions.append(f"The pilot diverged at the learning rate {trial.lr:g}.")
        elif trial.has_spiked and not self.cautions:
            self.cautions.append(f"The pilot's loss spiked at lr={trial.lr:g}, so a longer run may diverge.")

    def _with_tuned_lr(self) -> Trial:
        if self._tunes_steps or self._needs_correction(self._base.population.mean_steps):
            self._tune_steps_and_algorithm(self._best_lr("first lr"))
        leader = self._best_lr("lr", with_finals=True)
        return self._select(self._search.final_choice(leader, self._search.trials))

    def _with_given_lr(self) -> Trial:
        search = self._search
        trial = search.try_given({})
        better = self._best_lr("lr") if trial.got_worse else None
        if better and better.lr < trial.lr:
            better = search.final_choice(better, [each for each in search.trials if each.lr < trial.lr])
            self.reasons.append(explanation.on_lr_too_high(trial, better, self._start))
            self.cautions.append(
                f"The recommended settings keep the learning rate {trial.lr:g}, so they will not train well "
                f"until you set lr to {better.lr:g}. The constants were measured along a pilot at that value."
            )
            return better
        if not trial.diverged:
            self._tune_steps_and_algorithm(trial)
            leader = search.try_given(self.changes) if self.changes else trial
            same_lr = [each for each in search.trials if each.lr == trial.lr]
            trial = self._select(search.final_choice(leader, same_lr))
        self.reasons.insert(0, explanation.on_given_lr(trial, self._start))
        return trial

    def _select(self, trial: Trial) -> Trial:
        """Take the trial's settings, and record the reasons."""
        search = self._search
        self.changes = self._work_of(trial) | {"lr": trial.lr}
        if tried := search.by_name.get("local_steps"):
            # Steps are compared under the algorithm that they were tried with, unless only another one won.
            alike = [each for each in search.trials if each.algorithm == tried[0].algorithm]
            default = _best(each for each in alike if each.steps == tried[0].steps)
            own = _best(each for each in alike if each.steps == trial.steps)
            shown = own if own.loss <= default.loss else trial
            self.reasons.append(
                explanation.on_steps(shown, default, tried, search.round_cost, search.fixed_rounds)
            )
        if tried := search.by_name.get("algorithm"):
            fedavg = _best(each for each in search.trials if each.algorithm == tried[0].algorithm)
            if others := tried[1:]:
                self.reasons.append(explanation.on_algorithm(trial, fedavg, others))
        elif "algorithm" not in self._given and not self._needs_correction(trial.steps):
            self.reasons.append(explanation.NO_CORRECTION)
        return trial

    def _work_of(self, trial: Trial) -> dict[str, Any]:
        """The trial's local steps and algorithm, with the rounds that keep the total cost."""
        changes = {key: value for key, value in trial.changes.items() if key not in ("lr", "rounds")}
        if changes and not self._search.fixed_rounds:
            changes["rounds"] = max(
                1, round(self._search.affordable_rounds(self._search.prepare(changes), self._base))
            )
        return changes

    def _needs_correction(self, steps: float) -> bool:
        threshold = max(1, DRIFT_WORTH_CORRECTING * drift_crossover([self._start]))
        return "algorithm" not in self._given and steps > threshold

    def _tune_steps_and_algorithm(self, leader: Trial) -> None:
        search, base, tunes_lr = self._search, self._base, "lr" not in self._given
        if self._tunes_steps:
            moved = float((leader.state.model.weights - base.start.weights).norm())
            constants = Constants.measured([self._start], DEFAULT_BETA, moved)
            free = free_steps(Verdict.on(base, constants), base.settings.rounds)
            leader = search.best_steps(
                leader, step_candidates(leader.steps, free, search.round_cost), tunes_lr
            )
        if self._needs_correction(leader.steps):
            leader = search.best_algorithm(leader, base, tunes_lr)
        self.changes = self._work_of(leader)

    def _best_lr(self, name: str, with_finals: bool = False) -> Trial:
        indices = lr_indices(self._base.config.work.optimizer, self._start.L or 0)
        best = self._search.best_lr(name, self.changes, indices, with_finals)
        if best is None:
            lowest = min(self._search.by_name[name], key=lambda trial: trial.lr)
            cause = likely_cause(lowest.experiment, 1, list(range(len(lowest.experiment.federation.names))))
            raise Diverged(
                f"The pilot diverged at every learning rate down to {lowest.lr:g}. Most likely {cause}."
            )
        return best


def _best(trials: Iterable[Trial]) -> Trial:
    return min(trials, key=lambda trial: trial.loss)
