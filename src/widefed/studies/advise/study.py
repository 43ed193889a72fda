"""Giving advice: measure at the start, run the pilot, measure along its winner, and evaluate the bounds."""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Annotated, Any

from pydantic import BaseModel, Field

from widefed.algorithms.optimizers import SGD
from widefed.algorithms.requirements import Breaks, Property
from widefed.config.settings import Settings
from widefed.config.toml import LOCAL_WORK, as_table
from widefed.convergence.measurement import ConstantEstimator, Measurement, drift_crossover
from widefed.convergence.verdict import DEFAULT_BETA, Constants, Verdict
from widefed.data.problems import is_problem_name
from widefed.errors import InputError
from widefed.federated.divergence import data_problem
from widefed.federated.experiment import Experiment
from widefed.federated.resolved_config import ResolvedConfig
from widefed.models.builtin import architecture, is_built_in, maximal_update_model, scales_gradients
from widefed.models.families import Wide
from widefed.parts import NonNegative, Positive, name_and_parameters
from widefed.reporter import Reporter
from widefed.setup.data_provider import DataProvider
from widefed.setup.validation import requirements_of
from widefed.studies.advise import explanation
from widefed.studies.advise.bounds import evaluate_bounds
from widefed.studies.advise.record import Advice, PilotRow
from widefed.studies.advise.search import Search
from widefed.studies.advise.selection import Selection
from widefed.studies.advise.trial import Changes, Trial
from widefed.studies.preparation import Preparer
from widefed.studies.progress import StudyProgress
from widefed.trainer import describe

VALIDATION_SHARE = 0.1
MAX_MEASUREMENTS = 5
NARROW_WIDTH = 128
# These algorithms are linear in the updates, so they mean the same at every width.
WIDTH_INDEPENDENT = ("fedavg", "fedsgd", "fedprox", "scaffold", "fednova", "feddyn", "fedavgm")


class Options(BaseModel):
    round_cost: NonNegative = 100.0
    beta: Annotated[Positive, Field(ge=1)] = DEFAULT_BETA
    epsilon: Positive | None = None


class Advisor:
    """The constructor checks the settings, the data and the model. Use it inside `repeatable`."""

    def __init__(
        self,
        settings: Settings,
        given: Collection[str],
        options: Options,
        objects: Mapping[str, Any],
        reporter: Reporter,
        has_run: bool = False,
    ) -> None:
        """The settings named in `given` stay as they are. `has_run` says that `settings` are a past run's."""
        if settings.protects_examples:
            raise InputError(
                "advise measures exact gradients on the training rows, which dp-sgd's ε would not cover, and "
                "its bounds assume no clipping. Start from dp-sgd's defaults, or sweep lr on rows that are "
                "not secret."
            )
        self._settings, self._given, self._options = settings, given, options
        self._has_run = has_run
        self._progress = StudyProgress(reporter)
        self._preparer = Preparer(objects, DataProvider(objects, reporter))
        base = self._prepare({})
        if scales_gradients(base.settings.model):
            raise InputError(
                "advise measures true gradients, and this model has gradients=scaled. Sweep lr at a small "
                "width instead, since the best one carries over."
            )
        if maximal_update_model(base.settings.model):  # Trials share an engine, and so one form of it.
            self._settings = settings.changed(model=base.settings.model)
        self._narrow = _narrow_model(base.settings, base.config)
        self._base = base = self._prepare(self._narrow) if self._narrow else base
        if not base.config.lr:
            raise InputError("lr is 0, so nothing would train. Leave lr out to have one recommended.")
        validation = settings.validation
        if not is_problem_name(settings.data) and round(VALIDATION_SHARE * base.federation.train.sizes.max()):
            validation = validation or VALIDATION_SHARE
        # More rounds would outrun a schedule, or reveal more of rows that are secret.
        has_horizon = "rounds" in name_and_parameters("lr_schedule", settings.lr_schedule)[1]
        self._search = Search(
            lambda changes: self._prepare({**changes, **self._narrow}),
            self._progress,
            options.round_cost,
            validation,
            fixed_rounds="rounds" in given or has_horizon or settings.rows_are_secret,
            is_narrow=bool(self._narrow),
        )
        self._estimator = ConstantEstimator(base, options.beta)

    def _prepare(self, changes: Changes) -> Experiment:
        return self._preparer.prepare(self._settings.changed(**changes))

    def advise(self) -> Advice:
        base, search, options = self._base, self._search, self._options
        self._progress.info(f"Measuring {describe(base)}")
        start = self._estimator.measure(0, base.start.weights, curvature=True)
        if not start.is_finite:
            fault = data_problem(base, base.federation.train) or "they may hold NaN or huge values"
            raise InputError(
                f"The initial loss or its derivatives are not finite. Check the training rows: {fault}."
            )
        # A past run's learning rate competes with the pilot's own candidates.
        earlier = search.try_given({}) if self._has_run and "lr" not in self._given else None
        selection = Selection(search, base, start, self._given)
        trial, reasons, cautions = selection.trial, selection.reasons, selection.cautions
        final = self._prepare(selection.changes)
        points = [start, *self._measure_along(trial)]
        moved = float((trial.state.model.weights - base.start.weights).double().norm())
        verdict = Verdict.on(final, Constants.measured(points, options.beta, moved))
        if clause := _why_starts_differ(final.config):
            bounds, theorem_lr, on_bounds = {}, math.inf, [explanation.on_missing_bounds(clause)]
        else:
            bounds = evaluate_bounds(
                final.settings, final.population, verdict, start.gradient_norm, options.epsilon
            )
            theorem_lr, crossover = bounds["tuned"]["lr"], drift_crossover(points)
            on_bounds = list(explanation.on_theory(verdict, final.settings.rounds, crossover, bounds))
        if "lr" not in self._given:
            tried = search.by_name["lr"] + search.differing_in_lr(trial)
            reasons.insert(0, explanation.on_tuned_lr(trial, tried, start.L, theorem_lr))
        if earlier:
            reasons.insert(0, explanation.on_earlier_lr(earlier, trial))
        if self._narrow:
            reasons.append(
                f"The pilot and the measurements ran at width {NARROW_WIDTH}, because one learning rate "
                "suits every width of this model."
            )
        reasons += on_bounds
        cautions += final.config.schedule.warnings(final.settings.rounds)
        if final.settings.rows_are_secret:
            cautions.append(
                "The measurements and the pilot use the clients' rows, and ε does not cover them."
            )
        if not search.validation and not is_problem_name(final.settings.data):
            cautions.append(
                "The clients are too small to hold rows out, so the pilot was scored on training rows."
            )
        settings = as_table(final.settings)
        recommended = [key for key in ("lr", *LOCAL_WORK, "algorithm", "rounds") if key in settings]
        updates = final.settings.rounds * final.updates_per_round
        return Advice(
            recommended={key: settings[key] for key in recommended},
            safer_lr=trial.lr if trial.lr < final.config.lr and "lr" in self._given else None,
            reasons=reasons,
            cautions=cautions,
            round_cost=options.round_cost,
            theory=verdict,
            bounds=bounds,
            points=points,
            sample=self._estimator.sample_sizes(),
            pilot=[row for name, trials in search.by_name.items() for row in _pilot_rows(name, trials)],
            scored_on="validation rows" if search.validation else "training rows",
            gradients={
                "measuring": self._estimator.objective.examples_differentiated,
                "pilot": sum(each.examples_seen for each in search.trials),
                "one_run": round(updates * float(final.population.examples_seen.mean())),
            },
            settings=settings,
        )

    def _measure_along(self, trial: Trial) -> list[Measurement]:
        """Curvature costs dozens of passes, so it is measured again only at the end."""
        rounds = list(trial.weights)[-MAX_MEASUREMENTS:]
        points = (self._estimator.measure(each, trial.weights[each], each == rounds[-1]) for each in rounds)
        return [point for point in points if point.is_finite]


def _why_starts_differ(config: ResolvedConfig) -> str | None:
    """Every theorem needs a round's clients to start from the same weights."""
    breaches = (each for each in requirements_of(config) if isinstance(each, Breaks))
    return next((each.clause for each in breaches if each.property is Property.COMMON_START), None)


def _narrow_model(settings: Settings, config: ResolvedConfig) -> Changes:
    """The setting for a narrow copy of a wide model, if what is learnt about one holds for the other."""
    model = architecture(settings.model) if is_built_in(settings.model) else None
    if not isinstance(model, Wide) or model.scaling == "standard" or model.width <= 2 * NARROW_WIDTH:
        return {}
    # Anything that acts on each weight separately, or adds noise to each, does more at a greater width.
    linear = config.algorithm.name in WIDTH_INDEPENDENT and not config.has_user_algorithm
    plain = config.aggregator.is_weighted_sum and not settings.stages_in_use and settings.bandwidth is None
    if linear and plain and isinstance(config.work.optimizer, SGD):
        return {"model": str(replace(model, width=NARROW_WIDTH))}
    return {}


def _pilot_rows(search: str, trials: list[Trial]) -> Iterator[PilotRow]:
    for trial in trials:
        candidate = {
            "search": search,
            "algorithm": trial.algorithm,
            "local_steps": trial.steps,
            "lr": trial.lr,
        }
        for rounds, scores in trial.results.items():
            loss, accuracy = (each if math.isfinite(each) else None for each in scores)
            yield PilotRow.model_validate(candidate | {"rounds": rounds, "loss": loss, "accuracy": accuracy})
