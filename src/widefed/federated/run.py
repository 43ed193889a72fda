"""One run in progress: its state, its metrics so far, and its final evaluation."""

import math
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from torch import nn

from widefed.config.toml import as_table
from widefed.engine.choice import Engine
from widefed.federated.divergence import DivergenceCheck, Symptom, divergence_message, likely_cause
from widefed.federated.experiment import Experiment
from widefed.federated.metrics import HELD_OUT_SCORES, PERSONAL_SCORES, Row, metrics_columns
from widefed.federated.personal import PersonalModels
from widefed.federated.server import RoundResult, ServerRound
from widefed.federated.state import TrainState


class Run:
    """A callback may use `round`, `metrics`, `model`, `settings`, `folder` and `stop()`."""

    checkpoints_every_round: ClassVar[bool] = False

    def __init__(self, experiment: Experiment, engine: Engine, folder: Path | None = None) -> None:
        self.experiment, self.engine, self.folder, self.ranks = experiment, engine, folder, experiment.ranks
        self.columns = metrics_columns(self.settings)
        self.rejected: list[int] = []  # The clients whose updates were not finite in the latest round.
        self.divergence = DivergenceCheck(experiment, engine)
        # `finish` sets these three.
        self.final_scores: dict[str, float] = {}
        self.client_scores = pd.DataFrame()
        self.personal: PersonalModels | None = None
        self.summary_entries: dict[str, Any] = {}  # Callbacks add to summary.json here.
        self._stop_requested = self.was_stopped = False
        self.continue_from(experiment.initial_state(folder if self.ranks.is_main else None), [])

    def continue_from(self, state: TrainState, history: list[Row]) -> None:
        self._history = list(history)
        # One assignment moves both, so an interrupt never separates a model from its round.
        self._round_and_state = len(history), state
        self.failure = state.failure
        # Models to roll back to, with their rounds. The key says why each one's loss should be finite.
        self._rollback_candidates = {"scored": (len(history), state.model)}

    @property
    def round(self) -> int:
        """How many rounds are done."""
        return self._round_and_state[0]

    @property
    def state(self) -> TrainState:
        return self._round_and_state[1]

    @property
    def history(self) -> list[Row]:
        return self._history[: self.round]

    @property
    def metrics(self) -> dict[str, float]:
        """The latest round's row of metrics.csv. After the final evaluation, it has the final scores."""
        row = self._history[self.round - 1] if self.round else {}
        return {**dict.fromkeys(self.columns, math.nan), **row, **self.final_scores}

    @property
    def settings(self) -> dict[str, Any]:
        return as_table(self.experiment.settings)

    @property
    def model(self) -> nn.Module:
        """A copy of the global model."""
        return self.experiment.learner.export(self.state.model)

    @cached_property
    def label_counts(self) -> pd.DataFrame | None:
        """How many training rows of each label each client holds, in label order. Zeros are left out."""
        federation, train = self.experiment.federation, self.experiment.federation.train
        if not train.has_labels:
            return None
        labels, codes = np.unique(train.labels(), return_inverse=True)
        clients = len(federation.names)
        pairs, counts = np.unique(codes * clients + train.holders, return_counts=True)
        names = [
            federation.source.class_names[label] if federation.source.class_names else str(label)
            for label in labels
        ]
        return pd.DataFrame(
            {
                "client": [federation.names[client] for client in pairs % clients],
                "label": [names[code] for code in pairs // clients],
                "examples": counts,
            }
        )

    def stop(self) -> None:
        """End the run before its next round."""
        self._stop_requested = True

    def should_continue(self) -> bool:
        """Whether another round is due. All ranks must call this together."""
        has_rounds_left = not self.failure and self.round < self.experiment.settings.rounds
        self.was_stopped = any(self.ranks.gather(self._stop_requested)) and has_rounds_left
        return has_rounds_left and not self.was_stopped

    def start_round(self) -> ServerRound:
        return ServerRound(self.experiment, self.state, self.round + 1)

    def evaluate(self, result: RoundResult, seconds: float) -> dict[str, float]:
        """The next round's metrics. If they show divergence, the run ends before that round."""
        experiment, number, state = self.experiment, self.round + 1, result.state
        row = {
            "round": number,
            "train_seconds": seconds,
            "lr": experiment.config.lr_at(number),
            **result.metrics,
        }
        for stage in experiment.config.stages:
            row |= stage.metrics(experiment.population.sampling_rate, number)
        if number % experiment.settings.eval_every == 0:
            row |= self._scores(state)
            symptom = self._from_rank_zero(
                self.divergence.after_round(state.model, state.clients, row, self._history)
            )
            if symptom and self._may_stop_on_losses:
                self.failure = self._explain(symptom, number, kept=number - 1)
        return row

    def advance(self, result: RoundResult, row: Row) -> None:
        before, self.rejected = (self.round, self.state.model), result.rejected
        self._history.append(row)
        self._round_and_state = len(self._history), result.state
        if self.divergence.has_held_out_rows and self.round % self.experiment.settings.eval_every == 0:
            self._rollback_candidates = {"scored": (self.round, result.state.model)}
            return
        self._rollback_candidates["previous"] = before
        if math.isfinite(row["train_loss"]) and not row["rejected"]:
            self._rollback_candidates["trained from"] = before

    def finish(self) -> bool:
        """Evaluate the last model. If its loss is not finite, roll back to a kept model whose loss is.

        Returns whether the run rolled back, in which case its checkpoint is out of date.
        """
        symptom = self._evaluate_last()
        done, state = last = self._round_and_state
        # A run without held-out rows whose weights overflowed keeps its last finite weights.
        if not symptom or (self.failure and (symptom.is_finite or not self.divergence.has_held_out_rows)):
            return False
        earlier = {number: model for number, model in self._rollback_candidates.values() if number < done}
        if earlier and self._may_stop_on_losses and not symptom.is_finite:
            for number in sorted(earlier, reverse=True):
                failure = self._explain(symptom, done, kept=number)
                self._round_and_state = number, replace(state, model=earlier[number], failure=failure)
                if not (left := self._evaluate_last()) or left.is_finite:
                    self.failure = failure
                    return True
            self._round_and_state = last
            self._evaluate_last()
        self.failure = self.failure or self._explain(symptom, done, kept=done)
        return False

    def score_clients(self) -> pd.DataFrame:
        """The scores of the current model, and of any personal one, on each set of each client's rows."""
        federation, scorer = self.experiment.federation, self.experiment.scorer(self.engine)
        table = pd.DataFrame({"client": federation.names})
        sets = {"": federation.train, "validation_": federation.validation, "test_": federation.own_test}
        for prefix, data in sets.items():
            if data is not None:
                table[f"{prefix}examples"] = data.sizes
                table[f"{prefix}loss"], table[f"{prefix}accuracy"] = scorer.score(
                    self.state.model, data
                ).by_holder()
                if self.personal:
                    own = self.personal.score(self.engine, data).by_holder()
                    table[f"personal_{prefix}loss"], table[f"personal_{prefix}accuracy"] = own
        return table

    def _scores(self, state: TrainState) -> dict[str, float]:
        scores = self.experiment.scorer(self.engine).held_out(state.model)
        if self.experiment.config.clients_keep_models:
            scores |= PersonalModels(self.experiment, state.model, state.clients).held_out(self.engine)
        return scores

    def _last_scores(self) -> dict[str, float]:
        if not self.round or self.round % self.experiment.settings.eval_every:
            return self._scores(self.state)
        personal = PERSONAL_SCORES if self.experiment.config.clients_keep_models else ()
        return {name: self._history[self.round - 1][name] for name in HELD_OUT_SCORES + personal}

    def _evaluate_last(self) -> Symptom | None:
        config, state = self.experiment.config, self.state
        self.final_scores = self._last_scores()
        if config.personalises:
            personal = PersonalModels(self.experiment, state.model, state.clients)
            self.personal = personal.fine_tuned(self.engine).collected()
            if config.finetune:
                self.final_scores |= self.personal.held_out(self.engine)
        self.client_scores = self.score_clients()
        return self._from_rank_zero(
            self.divergence.at_end(
                state.model, state.clients, self.final_scores, self.history, self.client_scores
            )
        )

    @property
    def _may_stop_on_losses(self) -> bool:
        """If rows are secret, one client's loss must not decide which round's model is published."""
        return not self.experiment.settings.rows_are_secret

    def _from_rank_zero(self, symptom: Symptom | None) -> Symptom | None:
        """Ranks on different hardware can differ on what overflows, and must still stop together."""
        return self.ranks.gather(symptom)[0]

    def _explain(self, symptom: Symptom, seen: int, kept: int) -> str:
        cause = symptom.cause or likely_cause(self.experiment, seen, [])
        return divergence_message(seen, symptom.text, cause, kept)
