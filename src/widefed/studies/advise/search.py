"""The pilot's three searches, for the rate, the local steps and the algorithm, and its final choice."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from widefed.algorithms.optimizers import SGD
from widefed.engine.choice import Engine
from widefed.errors import InputError
from widefed.federated.experiment import Experiment
from widefed.setup.stacking import engine_for
from widefed.studies.advise.brackets import notch, notch_near
from widefed.studies.advise.pilot import Trial, advance
from widefed.studies.progress import StudyProgress

# Every candidate trains for the first share of a run, and the best few go on to the second.
FIRST_SHARE, SECOND_SHARE, FINALISTS = 0.16, 0.44, 3
FEWEST_ROUNDS = 3
MOST_WIDENINGS = 9
SAFETY_FACTOR = 2.6  # A little over the largest step between two candidates.
FEDDYN_DAMPING = 0.3
# Algorithms that are linear in the updates, and so mean the same at every width.
SCALE_FREE = ("fedavg", "fedsgd", "fedprox", "scaffold", "fednova", "feddyn", "fedavgm")
# The bracket of rates widens only if the loss at its edge is lower than the next by this share.
CLEAR_GAIN = 0.03

SEARCHES = {
    "first lr": "a first rate",
    "local_steps": "local steps",
    "algorithm": "the algorithm",
    "lr": "the rate",
    "given": "the given rate",
    "final": "the final choice",
}

Changes = Mapping[str, Any]


@dataclass
class _Entry:
    """What the search knows of a trial."""

    changes: Changes
    engine: Engine
    horizon: float  # The rounds of a whole run.
    share: float = 0.0  # Of those, how many it has run.


@dataclass
class Search:
    """`prepare` makes the experiment with some settings changed."""

    prepare: Callable[[Changes], Experiment]
    progress: StudyProgress
    round_cost: float
    validation: float
    rounds_are_fixed: bool
    is_narrow: bool  # Whether the real run is wider than the pilot.
    trials: dict[str, list[Trial]] = field(default_factory=dict)  # By what was searched for.
    _entries: dict[Trial, _Entry] = field(default_factory=dict)

    @property
    def tried(self) -> list[Trial]:
        return list(self._entries)

    def changes_of(self, trial: Trial) -> Changes:
        return self._entries[trial].changes

    def cost_of_a_round(self, experiment: Experiment) -> float:
        """In local steps. `round_cost` is for one model each way, and SCAFFOLD sends two."""
        return (
            self.round_cost
            * (1 + bool(experiment.dry_run.broadcast and experiment.config.algorithm.tracks_clients))
            + experiment.population.mean_steps
        )

    def rates(self, name: str, changes: Changes, notches: range, finals: bool) -> Trial | None:
        """The best rate, in a bracket that widens while its edge does best. None if all diverge."""
        tried: dict[int, Trial] = {}
        fresh = list(notches)
        for _ in range(1 + MOST_WIDENINGS):
            trials = self._start(name, [{**changes, "lr": notch(position)} for position in fresh])
            self._advance(name, trials, FIRST_SHARE)
            tried |= zip(fresh, trials, strict=True)
            ranked = _ranked_rates(list(tried.values()))
            lowest, highest = min(tried), max(tried)
            stands_out = len(ranked) < 2 or _clearly_below(ranked[0], ranked[1])
            if not ranked or (ranked[0] is tried[lowest] and stands_out):
                fresh = [lowest - 1] if ranked else [lowest - 3, lowest - 2, lowest - 1]
            elif ranked[0] is tried[highest] and stands_out:
                fresh = [highest + 1]
            else:
                break
        # A finalist that diverges takes every higher rate with it, and then others get their turn.
        while finals and (
            waiting := [each for each in ranked[:FINALISTS] if self._entries[each].share < SECOND_SHARE]
        ):
            finalists = ranked[:FINALISTS]
            self._advance(name, waiting, SECOND_SHARE)
            ranked = _ranked_rates(list(tried.values()))
            if survivors := [each for each in ranked if each in finalists]:
                return min(survivors, key=lambda trial: trial.lurches)
        return ranked[0] if ranked else None

    def only(self, changes: Changes) -> Trial:
        """For a rate that is given."""
        trials = self._start("given", [changes])
        self._advance("given", trials, SECOND_SHARE)
        return trials[0]

    def settle(self, leader: Trial, rivals: Sequence[Trial]) -> Trial:
        """The trial with the lowest loss of all, once it has run as long as the leader.

        One that the searches passed over as unstable must still be lowest after a whole run.
        """
        share = self._entries[leader].share
        for trial in rivals:  # From here on, a share is of the rounds that the recommended run would have.
            entry, rounds = self._entries[trial], trial.experiment.settings.rounds
            entry.horizon = rounds if self.rounds_are_fixed else max(1, round(entry.horizon))
        while True:
            best = min([leader, *rivals], key=lambda trial: trial.loss)
            if best.rounds < self._rounds_at(best, share) and not best.diverged:
                self._advance("final", [best], share)
            elif share < 1 and best is not leader and self._is_unstable(best):
                share = 1
                self._advance("final", [leader, best], share)
            else:
                return best

    def _is_unstable(self, trial: Trial) -> bool:
        return trial.lurches or trial not in _ranked_rates(self.differing_in_rate(trial))

    def differing_in_rate(self, trial: Trial) -> list[Trial]:
        """It and all others with its local steps and its algorithm."""
        return [each for each in self.tried if (each.steps, each.algorithm) == (trial.steps, trial.algorithm)]

    def local_steps(self, default: Trial, candidates: Sequence[int], rate_is_free: bool) -> Trial:
        """More steps may want a lower rate, and fewer a higher one."""
        rivals = [
            {"local_steps": steps, "local_epochs": None, "lr": lr}
            for steps in candidates
            if steps != default.steps
            for lr in self._rates_near(default.lr, (1 if steps < default.steps else -1) * rate_is_free)
        ]
        return self._contest("local_steps", {"lr": default.lr}, rivals, self.budget(default.experiment))

    def algorithm(self, default: Trial, changes: Changes, budget: float, rate_is_free: bool) -> Trial:
        """An algorithm with state on the clients is tried only if they come back."""
        experiment, base = default.experiment, {**changes, "lr": default.lr}
        returning = experiment.population.sampling_rate * self.rounds_within(budget, experiment) >= 2
        rivals = []
        # FedDyn's server has a momentum that only α·η·τ damps, so α must follow the scale of the loss.
        alpha = notch(notch_near(FEDDYN_DAMPING / (default.lr * default.steps)))
        feddyn = [f"feddyn:alpha={alpha}"] * isinstance(experiment.config.work.optimizer, SGD)
        for name in ("scaffold", *feddyn, *["fedadam"] * (not self.is_narrow)):
            with suppress(InputError):  # It does not go with the other settings.
                if not self.prepare({**base, "algorithm": name}).dry_run.state_bytes or returning:
                    rivals += [
                        {**base, "algorithm": name, "lr": lr}
                        for lr in self._rates_near(default.lr, -rate_is_free)
                    ]
        return self._contest("algorithm", base, rivals, budget)

    def budget(self, experiment: Experiment) -> float:
        return experiment.settings.rounds * self.cost_of_a_round(experiment)

    def rounds_within(self, budget: float, experiment: Experiment) -> float:
        """Cheaper rounds cannot be made up for by more of them if their number is fixed."""
        rounds = budget / self.cost_of_a_round(experiment)
        return min(rounds, experiment.settings.rounds) if self.rounds_are_fixed else rounds

    def _rates_near(self, lr: float, direction: int) -> list[float]:
        return [lr, notch(notch_near(lr) + direction)] if direction else [lr]

    def _contest(self, name: str, default: Changes, rivals: Sequence[Changes], budget: float) -> Trial:
        """All spend the same share of `budget`. Returns the default's trial unless another is better."""
        (holder,), others = self._start(name, [default], budget), self._start(name, rivals, budget)
        going = [holder, *others]
        for share in (FIRST_SHARE, SECOND_SHARE):
            self._advance(name, going, share, fewest=1)
            going = [holder, *sorted(going[1:], key=lambda trial: trial.loss)[: FINALISTS - 1]]
        steady = [trial for trial in going[1:] if not (trial.lurches or trial.got_worse)]
        return steady[0] if steady and steady[0].loss < holder.loss else holder

    def _start(self, name: str, candidates: Sequence[Changes], budget: float | None = None) -> list[Trial]:
        trials = [Trial(self.prepare(changes), self.validation) for changes in candidates]
        self.trials.setdefault(name, []).extend(trials)
        if trials:
            # They differ only in what an engine takes from each assignment.
            engine = engine_for([trial.experiment for trial in trials], self.progress)
            for trial, changes in zip(trials, candidates, strict=True):
                experiment = trial.experiment
                horizon = self.rounds_within(budget, experiment) if budget else experiment.settings.rounds
                self._entries[trial] = _Entry(changes, engine, horizon)
        return trials

    def _rounds_at(self, trial: Trial, share: float, fewest: int = FEWEST_ROUNDS) -> int:
        horizon = self._entries[trial].horizon
        return max(round(share * horizon), min(fewest, math.ceil(horizon)))

    def _advance(
        self, search: str, trials: Sequence[Trial], share: float, fewest: int = FEWEST_ROUNDS
    ) -> None:
        groups: dict[int, list[Trial]] = {}
        until = {trial: self._rounds_at(trial, share, fewest) for trial in trials}
        for trial in trials:
            entry = self._entries[trial]
            entry.share = share
            groups.setdefault(id(entry.engine), []).append(trial)
        self.progress.done = 0
        self.progress.begin(
            f"Pilot for {SEARCHES[search]}, with {len(trials)} candidate{'s' * (len(trials) > 1)}",
            sum(max(0, last - trial.rounds) for trial, last in until.items()),
            "Pilot round",
        )
        for group in groups.values():
            engine = self._entries[group[0]].engine
            advance(group, [until[trial] for trial in group], engine, lambda: self.progress.advance(1))


def _ranked_rates(trials: Sequence[Trial]) -> list[Trial]:
    """Best first, and clear of any rate that failed: one just below it can lead, and then collapse."""
    best = min(trials, key=lambda trial: (trial.loss, trial.lr))
    failed = [
        each.lr
        for each in trials
        if each.diverged or (each.lr > best.lr and each.stalled and not best.stalled)
    ]
    ceiling = min(failed, default=math.inf) / SAFETY_FACTOR
    return sorted((trial for trial in trials if trial.lr < ceiling), key=lambda trial: (trial.loss, trial.lr))


def _clearly_below(trial: Trial, other: Trial) -> bool:
    return trial.loss < other.loss - (0 if other.diverged else CLEAR_GAIN * abs(other.loss))
