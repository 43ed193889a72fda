"""Noticing from the loss that a run has diverged although its weights are finite, and saying why."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch

from widefed.algorithms.newton import Newton
from widefed.algorithms.robust import Robust
from widefed.data.federation import Examples, Indices
from widefed.data.windows import scored_rows
from widefed.engine.choice import Engine
from widefed.engine.learner import ModelState
from widefed.federated.client_states import ClientStates
from widefed.federated.evaluation import held_out_sets
from widefed.federated.experiment import Experiment
from widefed.federated.metrics import Row
from widefed.federated.personal import PersonalModels

# A last loss above this, and above this many times the starting model's, has diverged without overflowing.
EXPLODED = 1e9


class Symptom(NamedTuple):
    text: str
    is_finite: bool = False
    cause: str | None = None  # None where it lies in training.


def has_exploded(loss: float, first: float) -> bool:
    return loss > EXPLODED * max(1.0, abs(first))


def divergence_message(seen: int, symptom: str, cause: str, kept: int) -> str:
    """`seen` is the round that showed the symptom, and `kept` is the round whose model the run keeps."""
    when = "in" if kept == seen - 1 else "by"
    return f"The run diverged {when} round {seen}: {symptom}. Most likely {cause}.{_keeps(kept)}"


def keeping_instead(message: str, kept: int, instead: int) -> str:
    return message.removesuffix(_keeps(kept)) + _keeps(instead)


def _keeps(kept: int) -> str:
    return f" It keeps the model from round {kept}." if kept else " It keeps the starting model."


def likely_cause(experiment: Experiment, round_number: int, clients: Indices | list[int]) -> str:
    """Why training diverged. `clients` are those whose updates were not finite."""
    train, config = experiment.federation.train, experiment.config
    for client in [] if experiment.settings.protects_examples else clients:
        if train.holds_non_finite(train.held_by(client)):
            return f"the data of client {experiment.federation.names[client]!r} hold NaN or infinite values"
    if config.faults and config.faults.alters_updates and not isinstance(config.aggregator, Robust):
        return "the faulty clients' updates dominated the mean, which a robust aggregate would prevent"
    if isinstance(config.algorithm, Newton):
        return f"{config.algorithm_name}'s l2 is too low, or server_lr is too high, for these data"
    suspects = [f"the learning rate lr ({config.lr_at(round_number):g})"]
    if (server_lr := experiment.settings.server_lr or 0) > config.algorithm.default_server_lr:
        suspects.append(f"server_lr ({server_lr:g})")
    suspects += [stage.may_cause_divergence for stage in config.stages if stage.may_cause_divergence]
    cause = f"{' or '.join(suspects)} is too high for this model and the scale of its data"
    return f"{cause}, or {config.algorithm_name} divides by zero" if config.has_user_algorithm else cause


def data_problem(experiment: Experiment, data: Examples) -> str | None:
    """What in these rows leaves a model without a finite loss."""
    if data.holds_non_finite(data.rows):
        return "those rows hold NaN or infinite values"
    if not experiment.learner.labels.weight(data.targets[torch.from_numpy(data.rows)]):
        return "the loss ignores every label of those rows"
    return None


class DivergenceCheck:
    """Checks one run's models. It scores nothing itself unless a loss that it is shown looks wrong.

    A loss that was never finite, not even for the starting model, does not show divergence. Its cause goes
    into `notes`, by the name of the rows.
    """

    def __init__(self, experiment: Experiment, engine: Engine) -> None:
        self._experiment, self._engine, federation = experiment, engine, experiment.federation
        # Where layers stay on the clients, the global model is not one that anybody uses.
        self._prefix = "personal_" if experiment.messages.local.names else ""
        sets = {
            "test": federation.own_test if self._prefix else held_out_sets(federation).get("test"),
            "validation": federation.validation,
        }
        self._held_out = {name: data for name, data in sets.items() if data is not None}
        self.notes: dict[str, str] = {}

    @property
    def has_held_out_rows(self) -> bool:
        """Whether there are any with a loss to go by."""
        return bool(self._held_out.keys() - self.notes.keys())

    def after_round(
        self, model: ModelState, states: ClientStates, scores: Row, history: Sequence[Row]
    ) -> Symptom | None:
        """A loss that is merely huge may yet come down, so only one that is not finite stops a run."""
        for name, data in self._held_out.items():
            column = f"{self._prefix}{name}_loss"
            if math.isfinite(scores[column]):
                self.notes.pop(name, None)
            elif name not in self.notes:
                was_finite = any(math.isfinite(row.get(column, math.nan)) for row in history)
                if symptom := self._examine(name, data, model, states, was_finite):
                    return symptom
        return None

    def at_end(
        self,
        model: ModelState,
        states: ClientStates,
        scores: Row,
        history: Sequence[Row],
        clients: pd.DataFrame,
    ) -> Symptom | None:
        """Without held-out rows, it goes by the training losses in `clients`, which dp-sgd leaves out."""
        if symptom := self.after_round(model, states, scores, history):
            return symptom
        if self.has_held_out_rows:
            losses = {name: scores[f"{self._prefix}{name}_loss"] for name in self._held_out}
        elif self._experiment.settings.protects_examples:
            return None
        else:
            own = clients.loc[clients["examples"] > 0, f"{self._prefix}loss"].to_numpy()
            losses = {"training": float(np.abs(own).max())}
        return self.check_final_losses(model, states, losses)

    def check_final_losses(
        self, model: ModelState, states: ClientStates | None, losses: Mapping[str, float]
    ) -> Symptom | None:
        """For a last model, whose `losses` are by the name of the rows."""
        sets = self._held_out | {"training": scored_rows(self._experiment.federation.train)}
        for name, loss in losses.items():
            if not abs(loss) <= EXPLODED and (symptom := self._examine(name, sets[name], model, states)):
                return symptom
        return None

    def _examine(
        self,
        name: str,
        data: Examples,
        model: ModelState,
        states: ClientStates | None,
        was_finite: bool = False,
    ) -> Symptom | None:
        experiment, engine = self._experiment, self._engine
        if self._prefix and states is not None:
            last = PersonalModels(experiment, model, states).score(engine, data)
        else:
            data = data if name == "training" else data.pooled()
            last = experiment.scorer(engine).score(model, data)
        if not last.examples.any():  # No label counts, or else no site answered.
            if fault := data_problem(experiment, data):
                self._note(name, fault)
            return None
        first = experiment.scorer(engine).score(experiment.start, data)
        finite, finite_at_first = np.isfinite(last.loss_sums), np.isfinite(first.loss_sums)
        if (~finite & (finite_at_first | was_finite)).any():
            return Symptom(f"the {name} loss was not finite")
        if rows := last.examples[finite & finite_at_first].sum():
            losses = [float(each.loss_sums[finite & finite_at_first].sum() / rows) for each in (last, first)]
            if has_exploded(*losses):
                return Symptom(
                    f"the {name} loss grew from {losses[1]:.3g} to {losses[0]:.3g}", is_finite=True
                )
        # One client's training rows do not leave the run without a score.
        if finite.all() or (name == "training" and last.examples[finite].any()):
            return None
        fault = data_problem(experiment, data)
        if name == "training" and not fault:
            cause = "the model or the loss gives NaN in evaluation mode, as it did with the initial weights"
            return Symptom("no client's training loss was finite", cause=cause)
        self._note(
            name, fault or "the model or the loss is undefined on those rows, even with the initial weights"
        )
        return None

    def _note(self, name: str, fault: str) -> None:
        self.notes[name] = f"The {name} loss is not finite, because {fault}."
