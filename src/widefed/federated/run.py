"""One run in progress: its state, its metrics so far, and its final evaluation."""

import math
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from torch import nn

from widefed.algorithms.dp_sgd import CAVEATS
from widefed.config.settings import NONE
from widefed.config.toml import as_table
from widefed.data.federation import Examples
from widefed.data.windows import scored_rows
from widefed.engine.choice import Engine
from widefed.engine.learner import ModelState
from widefed.federated.divergence import (
    DivergenceCheck,
    Symptom,
    divergence_message,
    keeping_instead,
    likely_cause,
)
from widefed.federated.evaluation import affordable_rows
from widefed.federated.experiment import Experiment
from widefed.federated.gossip_round import new_round
from widefed.federated.metrics import Row, is_better, score_columns
from widefed.federated.personal import PersonalModels
from widefed.federated.server import RoundResult, ServerRound
from widefed.federated.state import RoundModel, TrainState


class Run:
    """A callback may use `round`, `metrics`, `model`, `settings`, `folder` and `stop()`."""

    checkpoints_every_round: ClassVar[bool] = False

    def __init__(
        self, experiment: Experiment, engine: Engine, folder: Path | None = None, name: str = ""
    ) -> None:
        self.name = name  # In a sweep, the settings that set it apart.
        self.experiment, self.engine, self.folder, self.ranks = experiment, engine, folder, experiment.ranks
        self.columns = experiment.columns
        self.rejected: list[int] = []  # The clients whose updates were not finite in the latest round.
        self.divergence = DivergenceCheck(experiment, engine)
        # `finish` sets these. The scores and the personal models are those of the model that the run keeps.
        self.kept: RoundModel | None = None
        self._last_round_scores: dict[str, float] = {}
        self.final_scores: dict[str, float] = {}
        self.client_scores = pd.DataFrame()
        self.personal: PersonalModels | None = None
        self.summary_entries: dict[str, Any] = {}  # Callbacks add to summary.json here.
        self._stop_requested = self.was_stopped = False
        self.lost_rounds = 0  # Those that a kill undid, if they have spent privacy budget all the same.
        self.continue_from(experiment.initial_state(folder if self.ranks.is_main else None), [])

    def continue_from(self, state: TrainState, history: list[Row]) -> None:
        self._history = list(history)
        # One assignment moves both, so an interrupt never separates a model from its round.
        self._round_and_state = len(history), state
        self.failure = state.failure
        # Models to roll back to, with their rounds. The key says why each one's loss should be finite.
        # None stands for the starting model, which can be made again.
        self._rollback_candidates: dict[str, tuple[int, ModelState | None]] = {
            "scored": (len(history), state.model if history else None)
        }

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
        """The latest round's row of metrics.csv. After the final evaluation, it has that round's scores."""
        row = self._history[self.round - 1] if self.round else {}
        return {**dict.fromkeys(self.columns, math.nan), **row, **self._last_round_scores}

    @property
    def settings(self) -> dict[str, Any]:
        return as_table(self.experiment.settings)

    @property
    def model(self) -> nn.Module:
        """A copy of the global model. After the final evaluation, it is the one that the run keeps."""
        return self.experiment.learner.export((self.kept or self.state).model)

    @property
    def is_out_of_patience(self) -> bool:
        """Accuracy on few rows can stall while the loss still falls, so a gain in either counts."""
        settings, state = self.experiment.settings, self.state
        without_gain = (self.round - max(state.best_round, state.lowest_loss_round)) // settings.eval_every
        return settings.patience is not None and without_gain >= settings.patience

    @property
    def is_out_of_budget(self) -> bool:
        budgets, spending = self.experiment.budgets, self.state.spending
        return bool(budgets and spending and budgets.are_spent(spending))

    def spending_by_client(self) -> dict[str, Any]:
        """Under DP-SGD, the columns of clients.csv that give each client's ε."""
        budgets, spending = self.experiment.budgets, self.state.spending
        return budgets.columns(spending) if budgets and spending else {}

    def spending_summary(self, caveats: str = CAVEATS) -> dict[str, Any]:
        """Under DP-SGD, the entries of summary.json that state the run's ε."""
        experiment, spending = self.experiment, self.state.spending
        if not (experiment.budgets and spending):
            return {}
        group = None if experiment.settings.group == NONE else experiment.settings.group
        return experiment.budgets.summary(
            spending, self.round, len(experiment.federation.train), group, caveats
        )

    @cached_property
    def label_counts(self) -> pd.DataFrame | None:
        """How many training rows of each label each client holds, in label order. Zeros are left out."""
        federation, train = self.experiment.federation, self.experiment.federation.train
        if not train.has_labels or self.experiment.settings.protects_examples:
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
        stops = (
            any(self.ranks.gather(self._stop_requested)) or self.is_out_of_patience or self.is_out_of_budget
        )
        self.was_stopped = stops and has_rounds_left
        return has_rounds_left and not self.was_stopped

    def start_round(self) -> ServerRound:
        return new_round(self.experiment, self.state, self.round + 1, self.engine.evaluator)

    def evaluate(self, result: RoundResult, seconds: float) -> dict[str, float]:
        """The next round's metrics. If they show divergence, the run ends before that round."""
        experiment, number, state = self.experiment, self.round + 1, result.state
        row = {
            "round": number,
            "train_seconds": seconds,
            "lr": experiment.config.lr_at(number),
            **result.metrics,
        }
        if experiment.settings.protects_examples:  # No noise covers it.
            row["train_loss"] = math.nan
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
        state = self._with_best(result.state, row)
        self._history.append(row)
        self._round_and_state = len(self._history), state
        if self.divergence.has_held_out_rows and self.round % self.experiment.settings.eval_every == 0:
            self._rollback_candidates = {"scored": (self.round, result.state.model)}
            return
        self._rollback_candidates["previous"] = before
        if math.isfinite(row["train_loss"]) and not row["rejected"]:
            self._rollback_candidates["trained from"] = before

    def charge_for(self, server: ServerRound) -> None:
        """A round that diverged is discarded, but its server has seen the clients' steps."""
        self._round_and_state = self.round, replace(self.state, spending=server.spending)

    def charge_for_lost(self, rounds: int) -> None:
        """For rounds after the checkpoint, whose results were published before the run was killed."""
        budgets, config, before = self.experiment.budgets, self.experiment.config, self.state
        if budgets and rounds > 0:
            strategy = None if config.algorithm.has_own("select") else config.strategy
            self._round_and_state = self.round, budgets.charged_for_lost(before, strategy, self.round, rounds)
            self.lost_rounds = 0 if self.state is before else rounds

    def _with_best(self, state: TrainState, row: Row) -> TrainState:
        """The next round's state, with the best rounds so far."""
        settings, before, number = self.experiment.settings, self.state, self.round + 1
        if settings.keep == "last" and not settings.patience:
            return state
        is_best = self._beats(row, before.best_round)
        is_lowest = self._beats(row, before.lowest_loss_round, by_accuracy=False)
        return replace(
            state,
            best_round=number if is_best else before.best_round,
            lowest_loss_round=number if is_lowest else before.lowest_loss_round,
            best_model=state.model if is_best and settings.keep != "last" else before.best_model,
        )

    def _beats(self, scores: Row, round_number: int, by_accuracy: bool = True) -> bool:
        """Rank 0 decides, since ranks on different hardware round differently."""
        other = self._history[round_number - 1] if round_number else {}
        prefix = "personal_" if self.experiment.config.clients_keep_models else ""
        by_accuracy &= self.experiment.settings.keep != "lowest-loss"
        return self.ranks.gather(is_better(scores, other, prefix, by_accuracy))[0]

    def kept_so_far(self) -> tuple[RoundModel, dict[str, float]]:
        """The model to keep after at least one round, and its recorded scores. Nothing is evaluated."""
        state, kept = self.state, RoundModel(self.round, self.state.model)
        if state.best_model and state.best_round <= self.round:
            kept = RoundModel(state.best_round, state.best_model)
        return kept, self._recorded_scores(kept.round_number)

    def finish(self) -> bool:
        """Choose the model to keep, and evaluate it.

        Returns whether the run rolled back, in which case its checkpoint is out of date.
        """
        rolled_back = self._check_last()
        if self.failure and self.kept and self.kept.round_number != self.round:
            self.failure = keeping_instead(self.failure, self.round, self.kept.round_number)
        self._rollback_candidates.clear()
        self.experiment.learner.free_memory()
        return rolled_back

    def _check_last(self) -> bool:
        """If the last model's loss is not finite, roll back to an earlier model whose loss is."""
        symptom = self._evaluate_last()
        done, state = last = self._round_and_state
        # A run without held-out rows whose weights overflowed keeps its last finite weights.
        if not symptom or (self.failure and (symptom.is_finite or not self.divergence.has_held_out_rows)):
            return False
        earlier = {number: model for number, model in self._rollback_candidates.values() if number < done}
        if earlier and self._may_stop_on_losses and not symptom.is_finite:
            for number in sorted(earlier, reverse=True):
                failure = self._explain(symptom, done, kept=number)
                model = earlier[number] or self.experiment.start
                self._round_and_state = number, replace(state, model=model, failure=failure)
                if not (left := self._evaluate_last()) or left.is_finite:
                    self.failure = failure
                    return True
            self._round_and_state = last
            self._evaluate_last()
        self.failure = self.failure or self._explain(symptom, done, kept=done)
        return False

    def score_clients(self) -> pd.DataFrame:
        """The scores of the global model, and of any personal one, on each set of each client's rows."""
        federation, scorer = self.experiment.federation, self.experiment.scorer(self.engine)
        table, model = pd.DataFrame({"client": federation.names}), (self.kept or self.state).model
        sets = {"": federation.train, "validation_": federation.validation, "test_": federation.own_test}
        for prefix, data in sets.items():
            if data is not None:
                table[f"{prefix}examples"] = data.sizes
                if not prefix and self.experiment.settings.protects_examples:
                    continue  # No noise would cover scores on training rows.
                if not prefix and len(data := self._scored_training_rows()) < len(federation.train):
                    table["scored_examples"] = data.sizes
                table[f"{prefix}loss"], table[f"{prefix}accuracy"] = scorer.score(model, data).by_holder()
                if self.personal:
                    own = self.personal.score(self.engine, data).by_holder()
                    table[f"personal_{prefix}loss"], table[f"personal_{prefix}accuracy"] = own
        return table

    def _scored_training_rows(self) -> Examples:
        experiment = self.experiment
        trained = self.round * experiment.updates_per_round * experiment.population.examples_seen.mean()
        rows = scored_rows(experiment.federation.train)
        return affordable_rows(
            rows, experiment.learner.parameter_count, int(trained), experiment.settings.seed
        )

    def _scores(self, state: TrainState) -> dict[str, float]:
        scores = self.experiment.scorer(self.engine).held_out(state.model)
        if self.experiment.config.clients_keep_models:
            scores |= self._personal_scores(PersonalModels(self.experiment, state.model, state.clients))
        return scores

    def _personal_scores(self, models: PersonalModels) -> dict[str, float]:
        return self.experiment.scorer(self.engine).personal(partial(models.score, self.engine), self.ranks)

    def _recorded_scores(self, round_number: int) -> dict[str, float]:
        row, personal = self._history[round_number - 1], self.experiment.config.clients_keep_models
        columns = score_columns(self.settings)
        return {
            name: row.get(name, math.nan) for name in columns if personal or not name.startswith("personal_")
        }

    def _last_scores(self) -> dict[str, float]:
        if not self.round or self.round % self.experiment.settings.eval_every:
            return self._scores(self.state)
        return self._recorded_scores(self.round)

    def _evaluate_last(self) -> Symptom | None:
        """The checkpoint keeps the last model in any case, so that an extended run equals an unbroken one."""
        config, state = self.experiment.config, self.state
        last = self.final_scores = self._last_round_scores = self._last_scores()
        self.kept = RoundModel(self.round, state.model)
        if state.best_model and state.best_round < self.round and not self._beats(last, state.best_round):
            self.kept = RoundModel(state.best_round, state.best_model)
            self.final_scores = self._recorded_scores(state.best_round)
        if config.personalises:
            personal = PersonalModels(self.experiment, self.kept.model, state.clients)
            self.personal = personal.fine_tuned(self.engine).collected()
            if config.finetune:  # They join the last row only if they come from the last model.
                self.final_scores.update(self._personal_scores(self.personal))
        self.client_scores = self.score_clients()
        return self._from_rank_zero(
            self.divergence.at_end(state.model, state.clients, last, self.history, self.client_scores)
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
