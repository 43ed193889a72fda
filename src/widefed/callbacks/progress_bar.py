"""Showing a run's progress: a live bar on a terminal, and an occasional line in a log."""

import math
import time
from collections.abc import Mapping
from datetime import timedelta
from typing import Self

from rich.console import Console
from rich.progress import (
    BarColumn,
    DownloadColumn,
    MofNCompleteColumn,
    Progress,
    ProgressColumn,
    Task,
    TextColumn,
    TimeRemainingColumn,
)
from rich.text import Text

from widefed.errors import printable
from widefed.reporter import Reporter

SECONDS_BETWEEN_LOG_LINES = 10.0
# Progress shows the first of these that a round has.
SHOWN_SCORES = ("test_accuracy", "validation_accuracy", "test_loss", "validation_loss", "train_loss")


class ProgressBar(Reporter):
    """With `log`, it also writes lines where there is no terminal, and prints warnings as text."""

    def __init__(self, log: bool) -> None:
        self._console = Console(stderr=True, soft_wrap=True)
        self._live = self._console.is_interactive
        self._log = log
        self._bar: Progress | None = None
        self._subject = ""
        self._status = StatusText()
        self._last_log_time = -math.inf

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self._close_bar()

    def download(self, name: str, received: int, total: int) -> None:
        if name != self._subject:
            self._open_bar(name, total or None, 0, DownloadColumn())
            if not self._live:
                self.info(f"Downloading {name}")
        self._advance(received, "")

    def info(self, message: str) -> None:
        if self._live or self._log:
            self._console.print(Text(printable(message)))

    def start(self, description: str, rounds_done: int, rounds: int, unit: str = "Round") -> None:
        self._close_bar()
        self.info(description)
        self._open_bar(unit, rounds, rounds_done, MofNCompleteColumn())

    def progress(self, metrics: Mapping[str, float]) -> None:
        status = self._status.after(metrics)
        task = self._advance(metrics["round"], status)
        if not self._live and time.monotonic() - self._last_log_time >= SECONDS_BETWEEN_LOG_LINES:
            self._last_log_time = time.monotonic()
            score = f": {status}" if status else ""
            left = f", {timedelta(seconds=task.time_remaining)} left" if task.time_remaining else ""
            self.info(f"{self._subject} {task.completed}/{task.total}{score}{left}")

    def warning(self, message: str) -> None:
        if self._log:
            self._console.print(Text(printable(message), style="yellow"))
        else:
            super().warning(message)

    def _open_bar(self, subject: str, total: int | None, done: int, counter: ProgressColumn) -> None:
        self._close_bar()
        self._subject = subject
        self._bar = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=24),
            counter,
            TextColumn("{task.fields[status]}", markup=False),
            TimeRemainingColumn(),
            TextColumn("left"),
            console=self._console,
            disable=not self._live,
            refresh_per_second=4,
            speed_estimate_period=600,
            redirect_stdout=False,
        )
        self._bar.add_task(subject, total=total, completed=done, status="")
        self._bar.start()

    def _advance(self, done: float, status: str) -> Task:
        assert self._bar is not None
        (task,) = self._bar.tasks
        self._bar.update(task.id, completed=done, status=status)
        return task

    def _close_bar(self) -> None:
        if self._bar is not None and self._live:
            self._bar.stop()
        self._bar = None


class StatusText:
    """The latest held-out score, or the train loss until there is one, and any ε."""

    def __init__(self) -> None:
        self._held_out = ""

    def after(self, metrics: Mapping[str, float]) -> str:
        text = ""
        if name := shown_score(metrics):
            text = f"{name.replace('_', ' ')} {metrics[name]:{'.2%' if name.endswith('accuracy') else '.4g'}}"
            self._held_out = self._held_out if name == "train_loss" else text
        parts = [self._held_out or text]
        if not math.isnan(spent := metrics.get("epsilon", math.nan)):
            from widefed.algorithms.accounting import rounded_up  # Its package loads PyTorch.

            parts.append(f"ε {rounded_up(spent):g}")
        return ", ".join(filter(None, parts))


def shown_score(metrics: Mapping[str, float]) -> str | None:
    return next((name for name in SHOWN_SCORES if not math.isnan(metrics.get(name, math.nan))), None)
