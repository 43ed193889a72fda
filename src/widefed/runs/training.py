"""One run as it goes: where it has got to, and what it records."""

from pathlib import Path

from widefed.engine.choice import Engine
from widefed.engine.learner import ModelState
from widefed.runs.checkpoint import Checkpoint
from widefed.runs.config import as_table
from widefed.runs.experiment import Experiment
from widefed.runs.journal import Journal
from widefed.runs.observer import Observer
from widefed.runs.result import Result
from widefed.runs.resuming import restore
from widefed.runs.rounds import OpenRound, Round, likely_cause
from widefed.runs.scoring import clients_table, held_out_scores, labels_table, summarise
from widefed.runs.tables import HELD_OUT_SCORES, Row, metrics_frame


class Training:
    """Starts afresh, or from `checkpoint`. With a `folder`, whose lock the caller holds, it keeps that up."""

    def __init__(
        self,
        experiment: Experiment,
        engine: Engine,
        folder: Path | None,
        checkpoint: Checkpoint | None = None,
    ) -> None:
        self.failure: str | None = None
        self._experiment, self._engine = experiment, engine
        self._journal = None if folder is None else Journal(folder, experiment)
        self._history: list[Row] = []
        model = experiment.start
        if checkpoint is not None:
            assert self._journal is not None
            self._history, model = (
                list(checkpoint.history),
                restore(experiment, checkpoint, self._journal.fingerprint),
            )
        # One assignment moves both, so an interrupt never parts a model from its round.
        self._reached = (len(self._history), model)
        self._labels = labels_table(experiment.federation)
        self._noted: set[str] = set()

    @property
    def rounds_done(self) -> int:
        return self._reached[0]

    @property
    def model(self) -> ModelState:
        return self._reached[1]

    @property
    def rounds_left(self) -> int:
        return 0 if self.failure else self._experiment.settings.rounds - self.rounds_done

    def begin(self) -> None:
        if self._journal:
            self._journal.begin(self._engine, self._reached[1], self._history, self._labels)

    def open_round(self) -> OpenRound:
        return OpenRound(self._experiment, self._reached[1], self.rounds_done + 1)

    def measure(self, played: Round, seconds: float) -> Row:
        """The row of metrics for the next round."""
        experiment, number = self._experiment, self.rounds_done + 1
        row = {
            "round": number,
            "train_loss": played.train_loss,
            "train_seconds": seconds,
            "bytes_up": played.bytes_up,
            "bytes_down": played.bytes_down,
            "lr": experiment.recipe.lr_at(number),
            "accepted": played.accepted,
            "rejected": len(played.rejected),
        }
        if number % experiment.settings.eval_every == 0:
            row |= held_out_scores(experiment, self._engine, played.model)
        return row

    def advance(self, model: ModelState, row: Row) -> None:
        self._history.append(row)
        self._reached = (len(self._history), model)

    def announce(self, played: Round, observer: Observer) -> None:
        """Make the latest round known. Each kind of mishap is spelled out the first time only."""
        if self._journal:
            self._journal.append(self._history[-1])
        if played.rejected and "rejected" not in self._noted:
            self._noted.add("rejected")
            name = self._experiment.federation.names[played.rejected[0]]
            cause = likely_cause(self._experiment, self.rounds_done, played.rejected)
            observer.mishap(
                f"Round {self.rounds_done}: the update of client {name!r} was not finite and was rejected. "
                f"Most likely {cause}. The metrics count all rejections."
            )
        if not played.accepted and "empty" not in self._noted:
            self._noted.add("empty")
            observer.mishap(
                f"Round {self.rounds_done}: the cohort had no examples, so the model is unchanged."
            )
        observer.round_done(self._history[-1])

    def checkpoint(self) -> None:
        done, model = self._reached
        if self._journal:
            self._journal.checkpoint(model, self._history[:done])

    def finish(self) -> Result:
        experiment, engine, (done, model) = self._experiment, self._engine, self._reached
        rows = self._history[:done]
        if done and done % experiment.settings.eval_every == 0:
            scores = {name: rows[-1][name] for name in HELD_OUT_SCORES}
        else:
            # This extra evaluation stays out of the checkpoint, so an extended run equals a straight one.
            scores = held_out_scores(experiment, engine, model)
            rows[-1:] = [{**row, **scores} for row in rows[-1:]]
        metrics = metrics_frame(rows)
        summary = summarise(
            experiment,
            engine,
            metrics,
            "diverged" if self.failure else "finished",
            **scores,
            failure=self.failure,
            checkpoint_seconds=self._journal.checkpoint_seconds if self._journal else 0.0,
        )
        result = Result(
            settings=as_table(experiment.settings),
            summary=summary,
            metrics=metrics,
            clients=clients_table(experiment, engine, model),
            labels=self._labels,
            model=experiment.learner.export(model),
            folder=self._journal.folder if self._journal else None,
            preprocessing=experiment.federation.source.preprocessing,
        )
        if self._journal:
            self._journal.finish(result)
        return result
