"""The pilot's searches for the learning rate, the local steps and the algorithm, and its final choice."""

import math
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from widefed.algorithms.optimizers import SGD
from widefed.errors import InputError
from widefed.federated.experiment import Experiment
from widefed.setup.stacking import engine_for
from widefed.studies.advise.candidates import grid_index, grid_value
from widefed.studies.advise.trial import Changes, Trial, train_trials
from widefed.studies.progress import StudyProgress
from widefed.text import count

# Every candidate trains for the first share of a run, and the best few continue to the second.
FIRST_SHARE, SECOND_SHARE, FINALISTS = 0.16, 0.44, 3
MIN_ROUNDS = 3
MAX_WIDENINGS = 9
SAFETY_FACTOR = 2.6  # A little over the largest ratio between two neighbouring candidates.
FEDDYN_DAMPING = 0.3
# The range of learning rates widens only if the loss at its edge is lower than the next best by this share.
CLEAR_GAIN = 0.03

# What each search is for, by its name in pilot.csv.
SEARCHES = {
    "first lr": "a first learning rate",
    "local_steps": "local steps",
    "algorithm": "the algorithm",
    "lr": "the learning rate",
    "given": "the given learning rate",
    "final": "the final choice",
}


@dataclass
class Search:
    prepare: Callable[[Changes], Experiment]  # Builds the experiment with some settings changed.
    progress: StudyProgress
    round_cost: float
    validation: float
    fixed_rounds: bool
    is_narrow: bool  # Whether the pilot's model is narrower than the real one.
    trials: list[Trial] = field(default_factory=list)
    by_name: dict[str, list[Trial]] = field(default_factory=dict)  # The same trials, by search.

    def best_lr(self, name: str, changes: Changes, indices: list[int], with_finals: bool) -> Trial | None:
        """The best learning rate, in a range that widens while its edge does best. None if all diverge."""
        tried: dict[int, Trial] = {}
        for _ in range(1 + MAX_WIDENINGS):
            trials = self._start(name, [{**changes, "lr": grid_value(index)} for index in indices])
            self._train(name, trials, FIRST_SHARE)
            tried |= zip(indices, trials, strict=True)
            ranked = _rank_safe_lrs(tried.values())
            lowest, highest = min(tried), max(tried)
            stands_out = len(ranked) < 2 or ranked[0].loss < ranked[1].loss - CLEAR_GAIN * abs(ranked[1].loss)
            if not ranked:
                indices = [lowest - 3, lowest - 2, lowest - 1]
            elif stands_out and ranked[0] in (tried[lowest], tried[highest]):
                indices = [lowest - 1 if ranked[0] is tried[lowest] else highest + 1]
            else:
                break
        # A finalist that diverges rules out every higher learning rate, and then the next best are trained.
        while with_finals and (waiting := [each for each in ranked[:FINALISTS] if each.share < SECOND_SHARE]):
            finalists = ranked[:FINALISTS]
            self._train(name, waiting, SECOND_SHARE)
            ranked = _rank_safe_lrs(tried.values())
            if survivors := [each for each in ranked if each in finalists]:
                return min(survivors, key=lambda trial: trial.has_spiked)
        return ranked[0] if ranked else None

    def try_given(self, changes: Changes) -> Trial:
        """Train one trial at the learning rate that the user gave."""
        trials = self._start("given", [changes])
        self._train("given", trials, SECOND_SHARE)
        return trials[0]

    def best_steps(self, default: Trial, candidates: Sequence[int], tunes_lr: bool) -> Trial:
        """More steps may need a lower learning rate, and fewer steps a higher one."""
        others = []
        for steps in candidates:
            lrs = (
                _with_neighbour(default.lr, 1 if steps < default.steps else -1) if tunes_lr else [default.lr]
            )
            others += [{"local_steps": steps, "local_epochs": None, "lr": lr} for lr in lrs]
        return self._compare("local_steps", {"lr": default.lr}, others, default.experiment)

    def best_algorithm(self, default: Trial, budget: Experiment, tunes_lr: bool) -> Trial:
        """An algorithm that keeps state on the clients is tried only if they are sampled again."""
        experiment, changes = default.experiment, {**default.changes, "lr": default.lr}
        clients_return = experiment.population.sampling_rate * self.affordable_rounds(experiment, budget) >= 2
        names, others = ["scaffold"], []
        if isinstance(experiment.config.work.optimizer, SGD):
            # FedDyn's server has a momentum that only α·η·τ damps, so α must follow the scale of the loss.
            names.append(
                f"feddyn:alpha={grid_value(grid_index(FEDDYN_DAMPING / (default.lr * default.steps)))}"
            )
        if not self.is_narrow:
            names.append("fedadam")
        lrs = _with_neighbour(default.lr, -1) if tunes_lr else [default.lr]
        for name in names:
            with suppress(InputError):  # The other settings do not allow this algorithm.
                if not self.prepare({**changes, "algorithm": name}).dry_run.state_bytes or clients_return:
                    others += [{**changes, "algorithm": name, "lr": lr} for lr in lrs]
        return self._compare("algorithm", changes, others, budget)

    def final_choice(self, leader: Trial, others: Sequence[Trial]) -> Trial:
        """The trial with the lowest loss of all, once it has run as long as the leader.

        One that the searches rejected as unstable must still be lowest after a whole run.
        """
        share = leader.share
        for trial in others:  # From here on, a share is of the rounds that the recommended run would have.
            trial.horizon = (
                trial.experiment.settings.rounds if self.fixed_rounds else max(1, round(trial.horizon))
            )
        while True:
            best = min([leader, *others], key=lambda trial: trial.loss)
            is_unstable = best.has_spiked or best not in _rank_safe_lrs(self.differing_in_lr(best))
            if best.rounds < _rounds_at(best, share) and not best.diverged:
                self._train("final", [best], share)
            elif share < 1 and best is not leader and is_unstable:
                share = 1
                self._train("final", [leader, best], share)
            else:
                return best

    def differing_in_lr(self, trial: Trial) -> list[Trial]:
        """All trials with this one's local steps and algorithm."""
        return [
            each for each in self.trials if (each.steps, each.algorithm) == (trial.steps, trial.algorithm)
        ]

    def affordable_rounds(self, experiment: Experiment, budget: Experiment) -> float:
        """The rounds that cost as much as a whole run of `budget`, but no more than any fixed number."""
        rounds = budget.settings.rounds * self._cost_of_round(budget) / self._cost_of_round(experiment)
        return min(rounds, experiment.settings.rounds) if self.fixed_rounds else rounds

    def _cost_of_round(self, experiment: Experiment) -> float:
        """In local steps. `round_cost` is for one model each way, and SCAFFOLD sends two."""
        models = 2 if experiment.dry_run.broadcast and experiment.config.algorithm.tracks_clients else 1
        return self.round_cost * models + experiment.population.mean_steps

    def _compare(self, name: str, default: Changes, others: Sequence[Changes], budget: Experiment) -> Trial:
        """Train candidates at equal cost. Return the default's trial unless a stable one is better."""
        (baseline,), trials = self._start(name, [default]), self._start(name, others)
        for trial in (baseline, *trials):
            trial.horizon = self.affordable_rounds(trial.experiment, budget)
        for share in (FIRST_SHARE, SECOND_SHARE):
            self._train(name, [baseline, *trials], share, min_rounds=1)
            trials = sorted(trials, key=lambda trial: trial.loss)[: FINALISTS - 1]
        stable = [trial for trial in trials if not (trial.has_spiked or trial.got_worse)]
        return stable[0] if stable and stable[0].loss < baseline.loss else baseline

    def _start(self, name: str, candidates: Sequence[Changes]) -> list[Trial]:
        trials = [Trial(self.prepare(changes), changes, self.validation) for changes in candidates]
        self.trials += trials
        self.by_name.setdefault(name, []).extend(trials)
        if trials:
            # They differ only in what an engine takes from each client task.
            engine = engine_for([trial.experiment for trial in trials], self.progress)
            for trial in trials:
                trial.engine = engine
        return trials

    def _train(self, name: str, trials: Sequence[Trial], share: float, min_rounds: int = MIN_ROUNDS) -> None:
        until = {trial: _rounds_at(trial, share, min_rounds) for trial in trials}
        if rounds := sum(max(0, last - trial.rounds) for trial, last in until.items() if not trial.diverged):
            description = f"Pilot for {SEARCHES[name]}, with {count(len(trials), 'candidate')}"
            self.progress.start(description, 0, rounds, "Pilot round")
        for engine in {id(trial.engine): trial.engine for trial in trials}.values():
            stack = {trial: last for trial, last in until.items() if trial.engine is engine}
            train_trials(stack, engine, self.progress.advance)
        for trial in trials:
            trial.share = share


def _rounds_at(trial: Trial, share: float, min_rounds: int = MIN_ROUNDS) -> int:
    return max(round(share * trial.horizon), min(min_rounds, math.ceil(trial.horizon)))


def _with_neighbour(lr: float, direction: int) -> list[float]:
    return [lr, grid_value(grid_index(lr) + direction)]


def _rank_safe_lrs(trials: Collection[Trial]) -> list[Trial]:
    """Best first, without those near a learning rate that failed: they can lead at first, then collapse."""
    ranked = sorted(trials, key=lambda trial: (trial.loss, trial.lr))
    best = ranked[0]
    failed = [
        each.lr
        for each in trials
        if each.diverged or (each.lr > best.lr and each.stalled and not best.stalled)
    ]
    return [trial for trial in ranked if trial.lr < min(failed, default=math.inf) / SAFETY_FACTOR]
