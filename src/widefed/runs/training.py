"""The round loop."""

import time
from collections.abc import Sequence
from contextlib import suppress

import torch

from widefed.engine.learner import ModelState
from widefed.errors import Diverged
from widefed.runs.config import as_table
from widefed.runs.experiment import Experiment
from widefed.runs.journal import Journal
from widefed.runs.observer import Observer
from widefed.runs.result import Result
from widefed.runs.rounds import Round, likely_cause, play_round
from widefed.runs.scoring import HELD_OUT_SCORES, clients_table, held_out_scores, labels_table, summarise
from widefed.runs.tables import Row, metrics_frame


class Training:
    """A run in progress, from `model` after the rounds in `history`."""

    def __init__(
        self,
        experiment: Experiment,
        model: ModelState,
        history: Sequence[Row],
        journal: Journal | None,
        observer: Observer,
    ) -> None:
        self._experiment, self._journal, self._observer = experiment, journal, observer
        self._history = list(history)
        # One assignment moves both, so an interrupt never parts a model from its round.
        self._reached = (len(history), model)
        self._labels = labels_table(experiment.federation)
        self._noted: set[str] = set()

    def run(self) -> Result:
        """Train to the last round. A run that diverges ends early, with that status in its summary."""
        done, model = self._reached
        rounds = self._experiment.settings.rounds
        if self._journal:
            self._journal.begin(model, self._history, self._labels)
        self._observer.started(self._experiment.describe(), done, rounds)
        failure = None
        try:
            for round_number in range(done + 1, rounds + 1):
                self._play(round_number)
        except Diverged as error:
            failure = str(error)
        except BaseException:
            # The first cause is the one to report, even if the disk refuses this checkpoint too.
            with suppress(Exception):
                self._checkpoint()
            raise
        self._checkpoint()
        result = self._conclude(failure)
        if self._journal:
            self._journal.finish(result)
        return result

    def _play(self, round_number: int) -> None:
        experiment = self._experiment
        began = time.perf_counter()
        played = play_round(experiment, self._reached[1], round_number)
        if experiment.learner.device.type == "cuda":
            torch.cuda.synchronize()
        row = {
            "round": round_number,
            "train_loss": played.train_loss,
            "train_seconds": time.perf_counter() - began,
            "bytes_up": played.bytes_up,
            "bytes_down": played.bytes_down,
            "lr": experiment.recipe.lr_at(round_number),
            "accepted": played.accepted,
            "rejected": len(played.rejected),
        }
        if round_number % experiment.settings.eval_every == 0:
            row |= held_out_scores(experiment, played.model)
        self._history.append(row)
        self._reached = (round_number, played.model)
        if self._journal:
            self._journal.round_done(played.model, self._history)
        self._note_first_mishaps(played, round_number)
        self._observer.round_done(row)

    def _note_first_mishaps(self, played: Round, round_number: int) -> None:
        if played.rejected and "rejected" not in self._noted:
            self._noted.add("rejected")
            name = self._experiment.federation.names[played.rejected[0]]
            cause = likely_cause(self._experiment, round_number, played.rejected)
            self._observer.note(
                f"Round {round_number}: the update of client {name!r} was not finite and was rejected. "
                f"Most likely {cause}. The metrics count all rejections."
            )
        if not played.accepted and "empty" not in self._noted:
            self._noted.add("empty")
            self._observer.note(
                f"Round {round_number}: the cohort had no examples, so the model is unchanged."
            )

    def _checkpoint(self) -> None:
        done, model = self._reached
        if self._journal:
            self._journal.checkpoint(model, self._history[:done])

    def _conclude(self, failure: str | None) -> Result:
        experiment, (done, model) = self._experiment, self._reached
        rows = self._history[:done]
        if done and done % experiment.settings.eval_every == 0:
            scores = {name: rows[-1][name] for name in HELD_OUT_SCORES}
        else:
            # This extra evaluation stays out of the checkpoint, so an extended run equals a straight one.
            scores = held_out_scores(experiment, model)
            rows[-1:] = [{**row, **scores} for row in rows[-1:]]
        metrics = metrics_frame(rows)
        summary = summarise(
            experiment,
            metrics,
            "diverged" if failure else "finished",
            **scores,
            failure=failure,
            checkpoint_seconds=self._journal.checkpoint_seconds if self._journal else 0.0,
        )
        return Result(
            settings=as_table(experiment.settings),
            summary=summary,
            metrics=metrics,
            clients=clients_table(experiment, model),
            labels=self._labels,
            model=experiment.learner.export(model),
            folder=self._journal.folder if self._journal else None,
        )
