"""Giving advice: measure at the start, run the pilot, measure along its winner, and evaluate the bounds."""

import itertools
import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Annotated, Any

from pydantic import BaseModel, Field

from widefed.data.problems import names_a_problem
from widefed.errors import Diverged, InputError
from widefed.parts import NonNegative, Positive
from widefed.randomness import Purpose, stream
from widefed.runs.config import LOCAL_WORK, as_table
from widefed.runs.constants.measuring import Gauge, Point
from widefed.runs.constants.verdict import USUAL_BETA, Constants, Verdict
from widefed.runs.experiment import Experiment
from widefed.runs.observer import Observer
from widefed.runs.preparing import prepare
from widefed.runs.rounds.open_round import likely_cause
from widefed.runs.settings import Settings
from widefed.runs.sources import Sources
from widefed.studies.advise import words
from widefed.studies.advise.bounds import evaluate_bounds, free_steps
from widefed.studies.advise.brackets import rate_notches, step_candidates
from widefed.studies.advise.pilot import Trial
from widefed.studies.advise.result import Advice, Candidate
from widefed.studies.advise.search import Changes, Search
from widefed.studies.tally import Tally

VALIDATION = 0.1
MOST_POINTS_ALONG = 5
# Corrections are tried once the clients' differences cause this many times the drift that noise does.
DRIFT_WORTH_CORRECTING = 2


class Options(BaseModel):
    round_cost: NonNegative = 100.0
    beta: Annotated[Positive, Field(ge=1)] = USUAL_BETA
    epsilon: Positive | None = None


class Advisor:
    """Building one checks the settings, the data and the model. Use it inside `repeatable`."""

    def __init__(
        self,
        settings: Settings,
        given: Collection[str],
        options: Options,
        objects: Mapping[str, Any],
        observer: Observer,
    ) -> None:
        """The settings named in `given` stay as they are."""
        self._settings, self._given, self._options, self._objects = settings, set(given), options, objects
        self._observer, self._sources = observer, Sources(objects, observer)
        self._first = first = prepare(settings, objects, self._sources)
        if not first.recipe.lr:
            raise InputError(
                "lr is 0, so there is nothing to advise on. Leave it out to have one recommended."
            )
        can_hold_out = (
            not names_a_problem(settings.data) and round(VALIDATION * first.federation.train.sizes.max()) > 0
        )
        self._validation = settings.validation or VALIDATION * can_hold_out
        self._search = Search(self._for_pilot, Tally(observer), options.round_cost)
        self._gauge = Gauge(first, options.beta)
        self._cautions: list[str] = []

    def _with(self, changes: Changes) -> Experiment:
        return prepare(self._settings.changed(**changes), self._objects, self._sources)

    def _for_pilot(self, changes: Changes) -> Experiment:
        """Rows are held out after preprocessing is fitted, so that the pilot's weights fit the real run."""
        experiment = self._with(changes)
        if experiment.federation.validation or not self._validation:
            return experiment
        streams = itertools.repeat(stream(experiment.settings.seed, Purpose.VALIDATION))
        return replace(experiment, federation=experiment.federation.hold_out(self._validation, streams))

    def advise(self) -> Advice:
        self._observer.inform(f"Measuring {self._first.describe()}")
        start = self._gauge.measure(0, self._first.start.weights, curvature=True)
        if not start.is_finite:
            raise InputError(
                "The loss or its derivatives are not finite at the first weights. Look for NaN or huge "
                "values in the data."
            )
        changes, trial, notes = self._choose(start)
        final = self._with(changes)
        points = [start, *self._measure_along(trial)]
        moved = float((trial.standing.model.weights - final.start.weights).double().norm())
        beta = self._options.beta
        verdict = Verdict.on(final, Constants.known(final, beta) or Constants.measured(points, beta, moved))
        bounds = evaluate_bounds(final, verdict, start.gradient_norm, self._options.epsilon)
        if "lr" not in self._given:
            notes.insert(0, words.on_rate(trial, self._search.trials["lr"], start, bounds["tuned"]["lr"]))
        if final.recipe.privacy:
            self._cautions.append(
                "The measurements and the pilot use the clients' rows, and ε does not cover them."
            )
        if not self._validation and not final.instance:
            self._cautions.append(
                "The clients are too small to hold rows out, so the pilot was scored on training rows."
            )
        settings = as_table(final.settings)
        return Advice(
            recommended={
                key: settings[key] for key in ("lr", *LOCAL_WORK, "algorithm", "rounds") if key in settings
            },
            reasons=[*notes, *words.on_drift(final, verdict, _crossing(points), bounds)],
            cautions=self._cautions,
            round_cost=self._options.round_cost,
            theory=verdict,
            bounds=bounds,
            points=points,
            sample=self._gauge.sample_sizes(),
            pilot=[
                row
                for name, trials in self._search.trials.items()
                for each in trials
                for row in _candidates(name, each)
            ],
            scored_on="validation rows" if self._validation else "training rows",
            gradients={
                "measuring": self._gauge.objective.examples_differentiated,
                "pilot": sum(
                    each.examples_seen for trials in self._search.trials.values() for each in trials
                ),
                "one_run": _examples_in_a_run(final),
            },
            settings=settings,
        )

    def _choose(self, start: Point) -> tuple[dict[str, Any], Trial, list[str]]:
        """The changes to the settings, the trial that ran with them, and every reason but a free rate's."""
        search, first, rate_is_free = self._search, self._first, "lr" not in self._given
        steps_are_free = not self._given & set(LOCAL_WORK) and not first.recipe.algorithm.single_gradient
        changes: dict[str, Any] = {}
        notes = []

        def tune_rate(name: str, finals: bool) -> Trial:
            if not rate_is_free:
                return search.only(changes)
            return self._best_rate(name, changes, start, finals)

        def differences_matter(steps: float) -> bool:
            return "algorithm" not in self._given and steps > max(
                1, DRIFT_WORTH_CORRECTING * _crossing([start])
            )

        contested = steps_are_free or differences_matter(first.mean_steps)
        trial = leader = tune_rate("first lr" if contested else "lr", finals=not contested)
        budget = search.budget(first)
        if steps_are_free and not trial.diverged:
            guess = Constants.measured(
                [start],
                self._options.beta,
                float((trial.standing.model.weights - first.start.weights).norm()),
            )
            free = free_steps(
                Verdict.on(first, Constants.known(first, guess.beta) or guess), first.settings.rounds
            )
            leader = search.local_steps(
                trial, step_candidates(trial.steps, free, search.round_cost), rate_is_free
            )
            notes.append(words.on_steps(leader, search.trials["local_steps"], search.round_cost))
            if leader.steps != trial.steps:
                changes |= {"local_steps": leader.steps, "local_epochs": None}
        if differences_matter(leader.steps) and not leader.diverged:
            leader = search.algorithm(leader, changes, budget, rate_is_free)
            if len(search.trials["algorithm"]) > 1:
                notes.append(words.on_algorithm(leader, search.trials["algorithm"]))
            if leader is not search.trials["algorithm"][0]:
                changes["algorithm"] = leader.experiment.settings.algorithm
        elif "algorithm" not in self._given and not leader.diverged:
            notes.append(words.on_algorithm(None, ()))
        if changes and "rounds" not in self._given:
            changes["rounds"] = max(1, round(budget / search.cost_of_a_round(self._with(changes))))
        if contested and (rate_is_free or changes):
            trial = tune_rate("lr", finals=True)
        if rate_is_free:
            return changes | {"lr": trial.lr}, trial, notes
        too_high = trial.diverged or trial.loss > trial.first_loss + 0.05 * abs(trial.first_loss)
        better = self._best_rate("lr", changes, start, finals=False) if too_high else None
        better = better if better and better.lr < trial.lr else None
        return changes, better or trial, [words.on_given_rate(trial, better, start), *notes]

    def _best_rate(self, name: str, changes: Changes, start: Point, finals: bool) -> Trial:
        best = self._search.rates(name, changes, rate_notches(self._first, start.L or 0), finals)
        if best is None:
            lowest = min(self._search.trials[name], key=lambda trial: trial.lr)
            cause = likely_cause(lowest.experiment, 1, list(range(len(lowest.experiment.federation.names))))
            raise Diverged(f"The pilot diverged at every rate down to {lowest.lr:g}. Most likely {cause}.")
        return best

    def _measure_along(self, trial: Trial) -> list[Point]:
        """Curvature costs dozens of passes, so it is measured again only at the end."""
        visited = list(trial.visited.items())[-MOST_POINTS_ALONG:]
        points = [
            self._gauge.measure(number, weights, number == visited[-1][0]) for number, weights in visited
        ]
        return [point for point in points if point.is_finite]


def _crossing(points: list[Point]) -> float:
    """σ²/ζ², for the typical client."""
    noise, differences = (
        sum(getattr(point, name).typical ** 2 for point in points) for name in ("sigma", "zeta")
    )
    return (
        noise / differences
        if differences > 1e-12 * sum(point.gradient_norm**2 for point in points)
        else math.inf
    )


def _candidates(search: str, trial: Trial) -> Iterator[Candidate]:
    settings = {
        "algorithm": trial.experiment.recipe.algorithm_name,
        "local_steps": trial.steps,
        "lr": trial.lr,
    }
    for rounds, scores in trial.stops.items():
        loss, accuracy = (each if math.isfinite(each) else None for each in scores)
        yield Candidate.model_validate(
            {"search": search, **settings, "rounds": rounds, "loss": loss, "accuracy": accuracy}
        )


def _examples_in_a_run(experiment: Experiment) -> int:
    seen = experiment.recipe.work.examples_seen(experiment.federation.train.sizes, experiment.fleet.steps)
    return round(experiment.settings.rounds * experiment.updates_per_round * float(seen.mean()))
