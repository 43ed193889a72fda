"""Sending a run's settings and metrics to the trackers that `log` names."""

import math
import re
import secrets
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from types import TracebackType
from typing import Annotated

from pydantic import BaseModel, Field, NonNegativeInt, TypeAdapter

from widefed.callbacks.trackers import TRACKERS, LoggedRun, Status, Step, Tracker
from widefed.errors import one_line
from widefed.federated.callback import Callback
from widefed.federated.metrics import entries_of
from widefed.federated.run import Run
from widefed.io import folder as files
from widefed.reporter import Reporter

RECORD = "logs.json"
# Rounds are sent in batches, so that a slow tracker takes at most about 2% of a run.
SHORTEST_INTERVAL_SECONDS, WORK_PER_BATCH = 2.0, 50


class Position(BaseModel):
    """How much of a run a tracker has. A resumed run repeats its rounds, so it sends only the later ones."""

    id: Annotated[str, Field(pattern=r"^\w+$")]
    round: NonNegativeInt = 0
    ended_at: int | None = None  # The round whose final scores it has.


POSITIONS = TypeAdapter(dict[str, Position])


class Tracking(Callback):
    """Use it as a context manager, so that an interrupt closes the logged runs.

    A tracker that fails is dropped with a warning. Resuming the run sends it what it lacks.
    """

    def __init__(self, run: Run, reporter: Reporter, study: Path | None) -> None:
        self._run, self._reporter = run, reporter
        self._study = study or _study_of(run.folder)
        self._trackers: dict[str, Tracker] = {}
        self._positions: dict[str, Position] = {}
        self._due = 0.0

    def __enter__(self) -> "Tracking":
        return self

    def __exit__(self, kind: type[BaseException] | None, error: object, trace: TracebackType | None) -> None:
        with suppress(Exception):  # The first cause is the one to report.
            self._send()
        self._close("failed" if isinstance(error, Exception) else "interrupted")

    def on_train_begin(self, run: Run) -> None:
        self._positions = _read_positions(run.folder) if run.folder else {}
        logged = LoggedRun(self._name(), run.settings, run.folder, self._study)
        for name in dict.fromkeys(entries_of(run.experiment.settings.log)):
            with self._dropping_on_failure(name):
                previous = self._positions.get(name)
                tracker = self._trackers[name] = TRACKERS[name](logged, previous.id if previous else None)
                if not previous or previous.id != tracker.id:
                    self._positions[name] = Position(id=tracker.id)
        self._send()

    def on_round_end(self, run: Run) -> None:
        if time.monotonic() >= self._due:
            self._send()

    def on_train_end(self, run: Run) -> None:
        final = {f"final_{name}": value for name, value in self._publishable(run.final_scores).items()}
        if run.kept and run.experiment.settings.keep != "last":
            final["best_round"] = run.kept.round_number
        # The last round may have been evaluated only now.
        recorded = self._publishable(run.history[-1]) if run.round else {}
        late = {name: value for name, value in self._publishable(run.metrics).items() if name not in recorded}
        self._send(late | final)
        self._close("diverged" if run.failure else "finished")

    def _name(self) -> str:
        folder, study = self._run.folder, self._study
        if folder is None:
            return f"{datetime.now():%Y-%m-%d-%H%M%S}-{secrets.token_hex(3)}"
        return f"{study.resolve().name}/{folder.name}" if study else folder.resolve().name

    def _publishable(self, row: Mapping[str, float]) -> dict[str, float]:
        """Under privacy, only what ε covers: nothing that was measured on clients' rows or cohorts."""
        values = {
            name: float(value) for name, value in row.items() if name != "round" and not math.isnan(value)
        }
        if not self._run.experiment.settings.rows_are_secret:
            return values
        source = self._run.experiment.federation.source
        covered = ("lr", "epsilon", "test_") if source.test and not source.own_test else ("lr", "epsilon")
        return {name: value for name, value in values.items() if name.startswith(covered)}

    def _send(self, final: Mapping[str, float] | None = None) -> None:
        if not self._trackers:
            return
        began, done, history = time.monotonic(), self._run.round, self._run.history
        for name, tracker in list(self._trackers.items()):
            position = self._positions[name]
            numbers = range(position.round + 1, done + 1)
            steps: list[Step] = [(number, self._publishable(history[number - 1])) for number in numbers]
            if final is not None and position.ended_at != done:
                steps.append((done, final))
            with self._dropping_on_failure(name):
                if steps:
                    tracker.write(steps)
                position.round = max(position.round, done)
                position.ended_at = position.ended_at if final is None else done
        if self._run.folder:
            files.write_whole(self._run.folder / RECORD, POSITIONS.dump_json(self._positions))
        now = time.monotonic()
        self._due = now + max(SHORTEST_INTERVAL_SECONDS, WORK_PER_BATCH * (now - began))

    def _close(self, status: Status) -> None:
        for name in list(self._trackers):
            with self._dropping_on_failure(name):
                self._trackers.pop(name).close(status)

    @contextmanager
    def _dropping_on_failure(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if tracker := self._trackers.pop(name, None):
                with suppress(Exception):
                    tracker.close("failed")
            # A tracker's address may hold a password.
            cause = re.sub(r"://[^/\s]*@", "://", one_line(error))
            remedy = " To send what is missing, resume the run when it has ended." if self._run.folder else ""
            self._reporter.warning(
                f"Logging to {name} failed ({cause}), and the run goes on without it.{remedy}"
            )


def is_fully_logged(folder: Path, log: str | None, rounds: int) -> bool:
    """Whether each tracker has the final scores of the run in `folder`, which ended after `rounds`."""
    positions = _read_positions(folder)
    return all(name in positions and positions[name].ended_at == rounds for name in entries_of(log))


def _read_positions(folder: Path) -> dict[str, Position]:
    try:
        return POSITIONS.validate_json((folder / RECORD).read_bytes())
    except (OSError, ValueError):  # The run is then logged afresh.
        return {}


def _study_of(folder: Path | None) -> Path | None:
    """For a study's run that is resumed on its own."""
    parents = folder.resolve().parents if folder else ()
    is_member = len(parents) > 1 and (files.holds_a_sweep(parents[1]) or files.holds_a_comparison(parents[1]))
    return parents[1] if is_member else None
