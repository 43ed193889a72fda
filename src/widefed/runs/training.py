"""One run as it goes: where it has got to, and what it records."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from widefed.engine.choice import Engine
from widefed.engine.learner import ModelState
from widefed.runs.checkpoint import Checkpoint
from widefed.runs.config import as_table
from widefed.runs.constants.watching import Shadow, Watcher
from widefed.runs.divergence import LossCheck, Symptom
from widefed.runs.experiment import Experiment
from widefed.runs.journal import Journal
from widefed.runs.observer import Observer
from widefed.runs.personal import PersonalModels
from widefed.runs.result import Result
from widefed.runs.resuming import restore
from widefed.runs.rounds.open_round import OpenRound, Round, divergence_message, likely_cause
from widefed.runs.rounds.standing import Standing
from widefed.runs.scoring import clients_table, held_out_scores, labels_table, personal_scores, summarise
from widefed.runs.tables import HELD_OUT_SCORES, PERSONAL_SCORES, Row, metrics_frame


class Training:
    """Starts afresh, or from `checkpoint`. With a `folder`, whose lock the caller holds, it keeps that up."""

    def __init__(
        self,
        experiment: Experiment,
        engine: Engine,
        folder: Path | None,
        checkpoint: Checkpoint | None = None,
    ) -> None:
        self._experiment, self._engine = experiment, engine
        self._folder, self.ranks = folder, experiment.ranks
        self._journal = Journal(folder, experiment) if folder and self.ranks.leads else None
        self._history: list[Row] = []
        standing = experiment.first_standing(folder if self._journal else None)
        if checkpoint is not None:
            model = restore(experiment, checkpoint)
            standing = standing.restored(model, checkpoint.standing, experiment.at_home)
            self._history = list(checkpoint.history)
        # One assignment moves both, so an interrupt never parts a model from its round.
        self._reached = (len(self._history), standing)
        self.failure = standing.failure
        self._check = LossCheck(experiment, engine)
        # Earlier models with their rounds, by the reason to think that their loss is finite.
        self._fallbacks = {"scored": (self.rounds_done, standing.model)}
        self.personal: PersonalModels | None = None  # Set when the run finishes, if it personalises.
        self._watcher = Watcher(experiment) if experiment.settings.watch else None
        self._shadow: Shadow | None = None
        self._labels = labels_table(experiment.federation)
        self._noted: set[str] = set()

    @property
    def rounds_done(self) -> int:
        return self._reached[0]

    @property
    def history(self) -> list[Row]:
        return self._history[: self.rounds_done]

    @property
    def model(self) -> ModelState:
        return self._reached[1].model

    @property
    def rounds_left(self) -> int:
        return 0 if self.failure else self._experiment.settings.rounds - self.rounds_done

    def begin(self) -> None:
        standing = self._whole(self._reached[1])
        if self._journal:
            self._journal.begin(self._engine, standing, self._history, self._labels)

    def _whole(self, standing: Standing) -> Standing:
        """For the folder, with the clients of all ranks."""
        if not (self._folder and self.needs_all_ranks_to_checkpoint):
            return standing
        return replace(standing, clients=standing.clients.collected(self.ranks, keep=self.ranks.leads))

    @property
    def needs_all_ranks_to_checkpoint(self) -> bool:
        return self.ranks.size > 1 and self._experiment.clients_remember

    def open_round(self) -> OpenRound:
        self._shadow = self._watcher.shadow(self.model.weights) if self._watcher else None
        return OpenRound(
            self._experiment,
            self._reached[1],
            self.rounds_done + 1,
            self._shadow.watch if self._shadow else None,
        )

    def measure(self, played: Round, seconds: float) -> Row:
        """The row of metrics for the next round. If it shows divergence, the run ends before that round."""
        experiment, number = self._experiment, self.rounds_done + 1
        row = {
            "round": number,
            "train_seconds": seconds,
            "lr": experiment.recipe.lr_at(number),
            "epsilon": experiment.epsilon_after(number),
            **played.metrics,
        }
        if self._watcher and self._shadow:
            row |= self._watcher.record(self._shadow, played.standing.model.weights)
        if number % experiment.settings.eval_every == 0:
            standing = played.standing
            row |= self._scores(standing)
            symptom = self._agreed(
                self._check.after_round(standing.model, standing.clients, row, self._history)
            )
            if symptom and self._may_stop_on_losses:
                self.failure = self._explain(symptom, number, kept=number - 1)
        return row

    @property
    def _may_stop_on_losses(self) -> bool:
        """Under privacy, one client's loss must not decide which round's model is published."""
        return not self._experiment.recipe.privacy

    def _agreed(self, symptom: Symptom | None) -> Symptom | None:
        """Ranks on unlike hardware can differ on what overflows, and must still stop together."""
        return self.ranks.gather(symptom)[0]

    def _explain(self, symptom: Symptom, seen: int, kept: int) -> str:
        cause = symptom.cause or likely_cause(self._experiment, seen, [])
        return divergence_message(seen, symptom.text, cause, kept)

    def _scores(self, standing: Standing) -> dict[str, float]:
        experiment, engine = self._experiment, self._engine
        scores = held_out_scores(experiment, engine, standing.model)
        if experiment.recipe.clients_keep_models:
            scores |= personal_scores(PersonalModels(experiment, standing.model, standing.clients), engine)
        return scores

    def advance(self, standing: Standing, row: Row) -> None:
        if self.failure:
            return
        before = self.rounds_done, self.model
        self._history.append(row)
        self._reached = (len(self._history), standing)
        if self._check.has_held_out_rows and self.rounds_done % self._experiment.settings.eval_every == 0:
            self._fallbacks = {"scored": (self.rounds_done, standing.model)}
            return
        self._fallbacks["previous"] = before
        if math.isfinite(row["train_loss"]) and not row["rejected"]:
            self._fallbacks["trained from"] = before

    def announce(self, played: Round, observer: Observer) -> None:
        """Make the latest round known. Each kind of mishap is spelled out the first time only."""
        if self.failure:
            return
        if self._journal:
            self._journal.append(self._history[-1])
        for note in self._check.notes.values():
            if note not in self._noted:
                self._noted.add(note)
                observer.mishap(note)
        if played.rejected and "rejected" not in self._noted:
            self._noted.add("rejected")
            name = self._experiment.federation.names[played.rejected[0]]
            cause = likely_cause(self._experiment, self.rounds_done, played.rejected)
            observer.mishap(
                f"Round {self.rounds_done}: the update of client {name!r} was not finite and was rejected. "
                f"Most likely {cause}. The metrics count all rejections."
            )
        # Under privacy, a cohort is empty now and then by design.
        if not (played.metrics["accepted"] or self._experiment.recipe.privacy or "empty" in self._noted):
            self._noted.add("empty")
            absent = played.metrics["dropped"] + played.metrics["late"]
            reason = "every client dropped out or was late" if absent else "the cohort had no examples"
            reason = "no update could be used" if played.metrics["rejected"] else reason
            observer.mishap(f"Round {self.rounds_done}: {reason}, so the model is unchanged.")
        observer.round_done(self._history[-1])

    def score_clients(self) -> pd.DataFrame:
        """The table of clients.csv, for the model as it stands."""
        return clients_table(self._experiment, self._engine, self.model, self.personal)

    def checkpoint(self) -> None:
        done, standing = self._reached
        standing = self._whole(standing)
        if self._journal:
            self._journal.checkpoint(standing, self._history[:done])

    def _last_scores(self) -> dict[str, float]:
        experiment, (done, standing) = self._experiment, self._reached
        if not done or done % experiment.settings.eval_every:
            return self._scores(standing)
        kept = HELD_OUT_SCORES + PERSONAL_SCORES * experiment.recipe.clients_keep_models
        return {name: self._history[done - 1][name] for name in kept}

    def _last_words(self) -> dict[str, Any]:
        """What the summary holds beside the scores."""
        verdict = self._watcher and self._watcher.verdict(self.rounds_done, self.model.weights)
        return {"theory": verdict.as_json()} if verdict else {}

    def _evaluate(self) -> tuple[dict[str, float], pd.DataFrame, Symptom | None]:
        """The final scores, the table by client and any sign of divergence, for the model as it stands."""
        experiment, engine, standing = self._experiment, self._engine, self._reached[1]
        scores = self._last_scores()
        if experiment.recipe.personalises:
            personal = PersonalModels(experiment, standing.model, standing.clients)
            self.personal = personal.fine_tuned(engine).collected()
            scores |= personal_scores(self.personal, engine) if experiment.recipe.finetune else {}
        clients = self.score_clients()
        symptom = self._check.at_end(standing.model, standing.clients, scores, self.history, clients)
        return scores, clients, self._agreed(symptom)

    def _conclude(self) -> tuple[dict[str, float], pd.DataFrame]:
        """If the last model's loss is not finite, go back to the latest one at hand whose loss is."""
        scores, clients, symptom = self._evaluate()
        done, standing = last = self._reached
        # A run without held-out rows whose weights overflowed keeps its last finite weights.
        if not symptom or (self.failure and (symptom.is_finite or not self._check.has_held_out_rows)):
            return scores, clients
        earlier = {number: model for number, model in self._fallbacks.values() if number < done}
        for number in (
            sorted(earlier, reverse=True) if self._may_stop_on_losses and not symptom.is_finite else []
        ):
            failure = self._explain(symptom, done, kept=number)
            self._reached = number, replace(standing, model=earlier[number], failure=failure)
            earlier_scores, earlier_clients, left = self._evaluate()
            if not left or left.is_finite:
                self.failure = failure
                self.checkpoint()
                return earlier_scores, earlier_clients
        self._reached, self.failure = last, self.failure or self._explain(symptom, done, kept=done)
        return self._evaluate()[:2] if self.personal else (scores, clients)

    def finish(self) -> Result:
        scores, clients = self._conclude()
        experiment, engine, rows, model = self._experiment, self._engine, self.history, self.model
        tensors = self.personal.own_tensors() if self.personal else {}
        # What only the last round gets stays out of the checkpoint, so an extended run equals a straight one.
        rows[-1:] = [{**row, **scores} for row in rows[-1:]]
        metrics = metrics_frame(rows, experiment.metrics_columns)
        summary = summarise(
            experiment,
            engine,
            metrics,
            "diverged" if self.failure else "finished",
            **scores,
            **self._last_words(),
            failure=self.failure,
            score_notes=list(self._check.notes.values()),
            checkpoint_seconds=self._journal.checkpoint_seconds if self._journal else 0.0,
        )
        result = Result(
            settings=as_table(experiment.settings),
            summary=summary,
            metrics=metrics,
            clients=clients,
            labels=self._labels,
            model=experiment.learner.export(model),
            folder=self._folder,
            preprocessing=experiment.federation.source.preprocessing,
            personal={experiment.federation.names[k]: each for k, each in tensors.items()},
        )
        if self._journal:
            self._journal.finish(result)
        return result
