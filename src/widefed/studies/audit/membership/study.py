"""Training a run and its reference models, and attacking the run's final model."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from widefed.config.settings import Settings
from widefed.data.federation import Federation
from widefed.engine.auroc import Mask
from widefed.engine.choice import Engine
from widefed.engine.learner import ModelState
from widefed.errors import Diverged
from widefed.federated.experiment import Experiment
from widefed.federated.loop import final_models
from widefed.federated.run import Run
from widefed.io.result import RunRecord
from widefed.reporter import Reporter
from widefed.setup.data_provider import DataProvider
from widefed.setup.prepare import prepare
from widefed.setup.stacking import engine_for
from widefed.studies.audit.membership.result import Membership
from widefed.studies.audit.membership.scores import by_unit, likelihood_ratios, log_likelihoods, row_losses
from widefed.studies.audit.membership.split import Split
from widefed.studies.progress import StudyProgress
from widefed.trainer import fit

# The default number of reference models, by the most weights × examples that a run may train on.
DEFAULT_REFERENCES = {20: 1e10, 5: 1e12, 2: math.inf}
# Reference models train as one stack while their states take no more than this.
STACK_BYTES = 1 << 30


class SplitData(DataProvider):
    """Reads and splits the data once. Each experiment is prepared as any run is, but on its own units."""

    split: Split

    def __init__(self, objects: Mapping[str, Any], reporter: Reporter) -> None:
        super().__init__(objects, reporter)
        self._federation: Federation | None = None
        self._units: Mask | None = None

    def prepare(self, settings: Settings, units: Mask | None = None) -> Experiment:
        """By default it trains on the members. After the first call, `settings` must be resolved ones."""
        self._units = units
        return prepare(settings, self._objects, self)

    def federate(
        self, settings: Settings, device: torch.device, dtype: torch.dtype, personalises: bool = False
    ) -> tuple[Federation, Settings]:
        if self._federation is None:
            self._federation, settings = super().federate(settings, device, dtype, personalises)
            self.split = Split.of(self._federation, bool(settings.test_share), settings.seed)
        split, units = self.split, self._units
        train = split.rows_of(split.is_member) if units is None else split.reference_rows(units)
        return replace(self._federation, train=train), settings


def default_references(experiment: Experiment) -> int:
    rounds = experiment.settings.rounds
    examples = rounds * experiment.updates_per_round * experiment.population.examples_seen.mean()
    work = examples * sum(each.numel() for each in experiment.learner.template.parameters())
    return next(count for count, most in DEFAULT_REFERENCES.items() if work <= most)


def infer_membership(
    target: Experiment, data: SplitData, references: int, progress: StudyProgress
) -> tuple[RunRecord, Membership]:
    """Train `target` and attack its global model, or raise `Diverged`."""
    split = data.split
    others = [_reference(target, data, number) for number in range(references)]
    engine = engine_for([target, *others], progress)
    run = Run(target, engine)
    (result,) = fit([run], progress)
    if run.failure:
        raise Diverged(run.failure)
    assert run.kept is not None
    progress.advance(target.settings.rounds - run.round)

    scored = replace(target.federation.train, rows=split.scored_rows.rows)
    models = itertools.chain([run.kept.model], _train(others, engine, run.kept.round_number, progress))
    losses = [row_losses(target, engine, each, scored) for each in models if isinstance(each, ModelState)]
    labels = target.learner.labels
    fits = log_likelihoods(np.stack(losses), labels.class_axis is not None or labels.threshold is not None)
    scores = by_unit(likelihood_ratios(fits[0], fits[1:]), split.scored_rows.offsets)
    is_known = np.isfinite(scores)
    is_member = split.is_member[split.candidates[is_known]]
    if is_member.all() or not is_member.any():
        raise Diverged("The models' losses are not finite, so there is nothing to attack. Try a lower lr.")
    return result, Membership.of(
        scores[is_known],
        by_unit(fits[0], split.scored_rows.offsets)[is_known],
        is_member,
        unit=split.unit,
        references=len(losses) - 1,
        test_accuracy=result.summary["test_accuracy"],
        test_loss=result.summary["test_loss"],
    )


def _reference(target: Experiment, data: SplitData, number: int) -> Experiment:
    """It has the run's initial weights and cohorts, which a server knows, but never the run's noise."""
    reference = replace(
        data.prepare(target.settings, data.split.in_reference(number)), learner=target.learner
    )
    if not getattr(target.config.privacy, "seeded", False):
        return reference
    return replace(reference, settings=reference.settings.changed(seed=target.settings.seed ^ (number + 1)))


def _train(
    references: list[Experiment], engine: Engine, rounds: int, progress: StudyProgress
) -> Iterator[ModelState | Diverged]:
    """Each model after `rounds` rounds, where the run stopped or had its best model."""
    if not references:
        return
    like = references[0]
    state = 4 * like.start.weights.nbytes + len(like.federation.names) * like.dry_run.state_bytes
    size = max(1, STACK_BYTES // state)
    for first in range(0, len(references), size):
        stack = references[first : first + size]
        skipped = like.settings.rounds - rounds
        stack = [replace(each, settings=each.settings.changed(rounds=rounds)) for each in stack]
        yield from final_models(stack, engine, partial(progress.advance, len(stack)))
        progress.advance(len(stack) * skipped)
