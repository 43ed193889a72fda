"""Giving advice: measure at the start, run the pilot, measure along its winner, and evaluate the bounds."""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Annotated, Any

from pydantic import BaseModel, Field

from widefed.algorithms.optimizers import SGD
from widefed.config.settings import NONE, Settings
from widefed.config.toml import LOCAL_WORK, as_table
from widefed.convergence.measurement import ConstantEstimator, Point, crossing
from widefed.convergence.verdict import USUAL_BETA, Constants, Verdict
from widefed.data.problems import names_a_problem
from widefed.errors import InputError
from widefed.federated.divergence import fault_in
from widefed.federated.experiment import Experiment
from widefed.models.builtin import architecture, is_built_in
from widefed.models.families import Wide
from widefed.parts import NonNegative, Positive, name_and_parameters
from widefed.reporter import Reporter
from widefed.setup.data_provider import DataProvider
from widefed.setup.prepare import prepare
from widefed.studies.advise import explanation
from widefed.studies.advise.bounds import evaluate_bounds
from widefed.studies.advise.choosing import Choice
from widefed.studies.advise.pilot import Trial
from widefed.studies.advise.result import Advice, Candidate
from widefed.studies.advise.search import SCALE_FREE, Changes, Search
from widefed.studies.progress import StudyProgress
from widefed.trainer import describe

VALIDATION = 0.1
MOST_POINTS_ALONG = 5
NARROW_WIDTH = 128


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
        reporter: Reporter,
    ) -> None:
        """The settings named in `given` stay as they are."""
        self._settings, self._given, self._options, self._objects = settings, set(given), options, objects
        self._reporter, self._sources = reporter, DataProvider(objects, reporter)
        self._real = prepare(settings, objects, self._sources)
        self._narrow = _narrowed(self._real)
        self._first = first = self._with({}) if self._narrow else self._real
        if not first.config.lr:
            raise InputError(
                "lr is 0, so there is nothing to advise on. Leave it out to have one recommended."
            )
        can_hold_out = (
            not names_a_problem(settings.data) and round(VALIDATION * first.federation.train.sizes.max()) > 0
        )
        self._validation = settings.validation or VALIDATION * can_hold_out
        # More rounds would spend more privacy, or outrun a schedule.
        horizon = "rounds" in name_and_parameters("lr_schedule", settings.lr_schedule)[1]
        fixed = "rounds" in given or horizon or first.settings.rows_are_secret
        self._search = Search(
            self._with,
            StudyProgress(reporter),
            options.round_cost,
            self._validation,
            fixed,
            bool(self._narrow),
        )
        self._estimator = ConstantEstimator(first, options.beta)

    def _with(self, changes: Changes) -> Experiment:
        return prepare(self._settings.changed(**changes, **self._narrow), self._objects, self._sources)

    def advise(self) -> Advice:
        self._reporter.info(f"Measuring {describe(self._first)}")
        start = self._estimator.measure(0, self._first.start.weights, curvature=True)
        if not start.is_finite:
            raise InputError(
                f"The loss or its derivatives are not finite at the first weights. {self._fault()}"
            )
        choice = Choice(self._search, self._first, start, self._given)
        final, trial, notes, cautions = (
            prepare(self._settings.changed(**choice.changes), self._objects, self._sources),
            choice.trial,
            choice.reasons,
            choice.cautions,
        )
        points = [start, *self._measure_along(trial)]
        moved = float((trial.state.model.weights - self._first.start.weights).double().norm())
        beta = self._options.beta
        verdict = Verdict.on(final, Constants.known(final, beta) or Constants.measured(points, beta, moved))
        bounds = evaluate_bounds(final, verdict, start.gradient_norm, self._options.epsilon)
        if "lr" not in self._given:
            rates = self._search.trials["lr"] + self._search.differing_in_rate(trial)
            notes.insert(0, explanation.on_rate(trial, rates, start, bounds["tuned"]["lr"]))
        if self._narrow:
            notes.append(
                f"The pilot and the measurements ran at width {NARROW_WIDTH}, since one rate suits every "
                "width of this model."
            )
        if final.settings.rows_are_secret:
            cautions.append(
                "The measurements and the pilot use the clients' rows, and ε does not cover them."
            )
        if not self._validation and not names_a_problem(final.settings.data):
            cautions.append(
                "The clients are too small to hold rows out, so the pilot was scored on training rows."
            )
        settings = as_table(final.settings)
        return Advice(
            recommended={
                key: settings[key] for key in ("lr", *LOCAL_WORK, "algorithm", "rounds") if key in settings
            },
            safer_lr=trial.lr if trial.lr < final.config.lr and "lr" in self._given else None,
            reasons=[
                *notes,
                *explanation.on_drift(final, verdict, crossing(points), bounds),
                *explanation.on_vacuous(bounds),
            ],
            cautions=cautions,
            round_cost=self._options.round_cost,
            theory=verdict,
            bounds=bounds,
            points=points,
            sample=self._estimator.sample_sizes(),
            pilot=[
                row
                for name, trials in self._search.trials.items()
                for each in trials
                for row in _candidates(name, each)
            ],
            scored_on="validation rows" if self._validation else "training rows",
            gradients={
                "measuring": self._estimator.objective.examples_differentiated,
                "pilot": sum(
                    each.examples_seen for trials in self._search.trials.values() for each in trials
                ),
                "one_run": _examples_in_a_run(final),
            },
            settings=settings,
        )

    def _fault(self) -> str:
        fault = fault_in(self._first, self._first.federation.train)
        return f"Look at the training rows: {fault}." if fault else "Look for NaN or huge values in the data."

    def _measure_along(self, trial: Trial) -> list[Point]:
        """Curvature costs dozens of passes, so it is measured again only at the end."""
        visited = list(trial.visited.items())[-MOST_POINTS_ALONG:]
        points = [
            self._estimator.measure(number, weights, number == visited[-1][0]) for number, weights in visited
        ]
        return [point for point in points if point.is_finite]


def _narrowed(experiment: Experiment) -> dict[str, str]:
    """The setting for a narrow copy of a wide model, where what is learnt about one holds for the other."""
    settings, config = experiment.settings, experiment.config
    model = architecture(settings.model) if is_built_in(settings.model) else None
    if not isinstance(model, Wide) or model.scaling == "standard" or model.width <= 2 * NARROW_WIDTH:
        return {}
    # Anything that acts on each weight apart, or adds noise to each, does more at a greater width.
    scales = (
        isinstance(config.work.optimizer, SGD)
        and config.algorithm.name in SCALE_FREE
        and not config.has_user_algorithm
    )
    plain = config.aggregator.is_weighted_sum and {settings.compress, settings.privacy, settings.faults} == {
        NONE
    }
    return (
        {"model": str(replace(model, width=NARROW_WIDTH))}
        if scales and plain and settings.bandwidth is None
        else {}
    )


def _candidates(search: str, trial: Trial) -> Iterator[Candidate]:
    settings = {
        "algorithm": trial.algorithm,
        "local_steps": trial.steps,
        "lr": trial.lr,
    }
    for rounds, scores in trial.stops.items():
        loss, accuracy = (each if math.isfinite(each) else None for each in scores)
        yield Candidate.model_validate(
            {"search": search, **settings, "rounds": rounds, "loss": loss, "accuracy": accuracy}
        )


def _examples_in_a_run(experiment: Experiment) -> int:
    seen = experiment.config.work.examples_seen(
        experiment.federation.train.sizes, experiment.population.steps
    )
    return round(experiment.settings.rounds * experiment.updates_per_round * float(seen.mean()))
