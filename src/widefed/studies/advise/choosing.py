"""The order of the pilot's searches, and what they come to."""

from collections.abc import Collection, Iterable
from typing import Any

from widefed.config.toml import LOCAL_WORK
from widefed.convergence.measurement import Point, crossing
from widefed.convergence.verdict import USUAL_BETA, Constants, Verdict
from widefed.errors import Diverged
from widefed.federated.divergence import likely_cause
from widefed.federated.experiment import Experiment
from widefed.studies.advise import explanation
from widefed.studies.advise.bounds import free_steps
from widefed.studies.advise.brackets import rate_notches, step_candidates
from widefed.studies.advise.pilot import Trial
from widefed.studies.advise.search import Search

# Corrections are tried once the clients' differences cause this many times the drift that noise does.
DRIFT_WORTH_CORRECTING = 2


class Choice:
    """Building one runs the pilot.

    A first rate serves to choose the steps and the algorithm, and is then tuned for them. The choice is the
    trial with the lowest loss, whichever search it came from.
    """

    def __init__(self, search: Search, first: Experiment, start: Point, given: Collection[str]) -> None:
        self._search, self._first, self._start, self._given = search, first, start, given
        self.changes: dict[str, Any] = {}
        self.reasons: list[str] = []  # For all but a free rate.
        self.cautions: list[str] = []
        self.trial = self._with_given_rate() if "lr" in given else self._with_free_rate()
        if self.trial.diverged:
            self.cautions.append(f"At the rate {self.trial.lr:g} the pilot diverged.")
        elif self.trial.lurches and not self.cautions:
            self.cautions.append(
                f"At the rate {self.trial.lr:g} the pilot's loss lurched, so a longer run may diverge."
            )

    def _with_free_rate(self) -> Trial:
        if self._steps_are_free or self._differences_matter(self._first.population.mean_steps):
            self._contest(self._best_rate("first lr", finals=False))
        leader = self._best_rate("lr", finals=True)
        return self._adopt(self._search.settle(leader, self._search.tried))

    def _with_given_rate(self) -> Trial:
        search = self._search
        trial = search.only({})
        better = self._best_rate("lr", finals=False) if trial.got_worse else None
        if better and better.lr < trial.lr:
            better = search.settle(better, [each for each in search.tried if each.lr < trial.lr])
            self.reasons.append(explanation.on_too_high_a_rate(trial, better, self._start))
            self.cautions.append(
                f"The recommended settings keep the rate {trial.lr:g}, so they will not train well until you "
                f"set lr to {better.lr:g}. The constants were measured along a pilot at that rate."
            )
            return better
        if not trial.diverged:
            self._contest(trial)
            leader = search.only(self.changes) if self.changes else trial
            trial = self._adopt(search.settle(leader, [each for each in search.tried if each.lr == trial.lr]))
        self.reasons.insert(0, explanation.on_given_rate(trial, self._start))
        return trial

    def _adopt(self, trial: Trial) -> Trial:
        """Take its settings, and say why."""
        search = self._search
        self._take(trial)
        self.changes["lr"] = trial.lr
        if contest := search.trials.get("local_steps"):
            # Steps are compared under the algorithm that they were tried with, unless only another one won.
            alike = [each for each in search.tried if each.algorithm == contest[0].algorithm]
            usual, own = (
                _lowest(each for each in alike if each.steps == steps)
                for steps in (contest[0].steps, trial.steps)
            )
            shown = own if own.loss <= usual.loss else trial
            self.reasons.append(
                explanation.on_steps(shown, usual, contest, search.round_cost, search.rounds_are_fixed)
            )
        if contest := search.trials.get("algorithm"):
            fedavg = _lowest(each for each in search.tried if each.algorithm == contest[0].algorithm)
            if rivals := contest[1:]:
                self.reasons.append(explanation.on_algorithm(trial, fedavg, rivals))
        elif "algorithm" not in self._given and not self._differences_matter(trial.steps):
            self.reasons.append(explanation.NO_CORRECTION)
        return trial

    def _take(self, trial: Trial) -> None:
        """Its local steps and its algorithm, with the rounds that keep the total cost."""
        search = self._search
        self.changes = {
            key: value for key, value in search.changes_of(trial).items() if key not in ("lr", "rounds")
        }
        if self.changes and not search.rounds_are_fixed:
            rounds = search.rounds_within(search.budget(self._first), search.prepare(self.changes))
            self.changes["rounds"] = max(1, round(rounds))

    @property
    def _steps_are_free(self) -> bool:
        return (
            not any(key in self._given for key in LOCAL_WORK)
            and not self._first.config.algorithm.single_gradient
        )

    def _differences_matter(self, steps: float) -> bool:
        return "algorithm" not in self._given and steps > max(
            1, DRIFT_WORTH_CORRECTING * crossing([self._start])
        )

    def _contest(self, usual: Trial) -> None:
        search, first, leader, rate_is_free = self._search, self._first, usual, "lr" not in self._given
        if self._steps_are_free:
            moved = float((usual.state.model.weights - first.start.weights).norm())
            constants = Constants.known(first, USUAL_BETA) or Constants.measured(
                [self._start], USUAL_BETA, moved
            )
            free = free_steps(Verdict.on(first, constants), first.settings.rounds)
            leader = search.local_steps(
                usual, step_candidates(usual.steps, free, search.round_cost), rate_is_free
            )
        if self._differences_matter(leader.steps):
            leader = search.algorithm(leader, search.changes_of(leader), search.budget(first), rate_is_free)
        self._take(leader)

    def _best_rate(self, name: str, finals: bool) -> Trial:
        best = self._search.rates(name, self.changes, rate_notches(self._first, self._start.L or 0), finals)
        if best is None:
            lowest = min(self._search.trials[name], key=lambda trial: trial.lr)
            cause = likely_cause(lowest.experiment, 1, list(range(len(lowest.experiment.federation.names))))
            raise Diverged(f"The pilot diverged at every rate down to {lowest.lr:g}. Most likely {cause}.")
        return best


def _lowest(trials: Iterable[Trial]) -> Trial:
    return min(trials, key=lambda trial: trial.loss)
