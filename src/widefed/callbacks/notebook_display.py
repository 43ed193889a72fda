"""A job's messages, progress and curves in a notebook, as one output that is updated in place."""

import math
import time
from collections.abc import Hashable, Mapping
from datetime import timedelta
from html import escape
from typing import Any, Self

from IPython.display import display
from rich.filesize import decimal

from widefed.callbacks.live_chart import LiveChart
from widefed.callbacks.progress_bar import StatusText
from widefed.errors import printable
from widefed.interrupts import RESULT_HINT
from widefed.reporter import Reporter

# After a frame, the job works for this many times its cost, so frames take at most about 2% of the time.
WORK_PER_FRAME = 50
SHORTEST_INTERVAL_SECONDS = 0.5
DOWNLOAD = "Downloading"


class _Bar:
    """A download of unknown size has a `total` of 0."""

    def __init__(self, subject: str, done: int, total: int) -> None:
        self.subject, self.done, self.total, self.status = subject, done, total, ""
        self._began, self._done_before, self._ending = time.monotonic(), done, ""

    def end(self, how: str = "done in") -> None:
        self._ending = f"{how} {timedelta(seconds=round(time.monotonic() - self._began))}"

    def text(self) -> str:
        counter = f"{self.done:,}/{self.total:,}"
        if self.subject.startswith(DOWNLOAD):
            counter = f"{decimal(self.done)}/{decimal(self.total) if self.total else '?'}"
        parts = f"{self.subject} {counter}", self.status, self._ending or self._time_left()
        return ", ".join(filter(None, parts))

    def _time_left(self) -> str:
        if not self._done_before < self.done < self.total:
            return ""
        seconds_each = (time.monotonic() - self._began) / (self.done - self._done_before)
        return f"{timedelta(seconds=math.ceil(seconds_each * (self.total - self.done)))} left"


class NotebookDisplay(Reporter):
    """A job that reports nothing leaves no output."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._bar: _Bar | None = None
        self._status, self._chart = StatusText(), LiveChart()
        self._run_name: str | None = None  # Of the run whose round was the latest.
        self._handle: Any = None
        self._due = -math.inf

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if self._bar:
            if error is None:
                self._bar.end()
            else:
                self._bar.end("failed after" if isinstance(error, Exception) else "interrupted after")
            # The exception says this too, but below a traceback that Jupyter folds away.
            if isinstance(error, KeyboardInterrupt) and self._run_name is not None:
                self._lines.append(f"Interrupted. {RESULT_HINT}")
            self._draw()

    def download(self, name: str, received: int, total: int) -> None:
        if not self._bar or self._bar.subject != f"{DOWNLOAD} {name}":
            self._close_bar()
            self._bar = _Bar(f"{DOWNLOAD} {name}", 0, total)
        self._bar.done = received
        self._draw_if_due()

    def info(self, message: str) -> None:
        self._lines.append(message)
        self._draw()  # A long silence may follow.

    def start(self, description: str, rounds_done: int, rounds: int, unit: str = "Round") -> None:
        self._close_bar()
        self._bar = _Bar(unit, rounds_done, rounds)
        self.info(description)

    def curve(self, run: Hashable, name: str, metrics: Mapping[str, float]) -> None:
        self._run_name = name
        self._chart.add(run, name, metrics)

    def progress(self, metrics: Mapping[str, float]) -> None:
        assert self._bar is not None
        self._bar.done, self._bar.status = int(metrics["round"]), self._status.after(metrics)
        self._draw_if_due()

    def _close_bar(self) -> None:
        """Only its text stays."""
        if self._bar:
            self._bar.end()
            self._lines.append(self._bar.text())
        self._status, self._chart, self._run_name = StatusText(), LiveChart(), None

    def _draw_if_due(self) -> None:
        if time.monotonic() >= self._due:
            self._draw()

    def _draw(self) -> None:
        began = time.monotonic()
        lines = [printable(line) for line in self._lines]
        parts = [f'<div style="white-space:pre-wrap">{escape(line)}</div>' for line in lines]
        if bar := self._bar:
            lines.append(printable(bar.text()))
            amounts = f' value="{bar.done}" max="{bar.total}"' if bar.done <= bar.total else ""
            parts.append(f"<div><progress{amounts}></progress> {escape(lines[-1])}</div>")
            parts.append(self._chart.html(None if self._run_name else bar.total))
        # These classes keep MathJax 2 and 3 from reading a name with dollar signs as a formula.
        html = f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'
        frame = {"text/html": html, "text/plain": "\n".join(lines)}
        if self._handle:
            self._handle.update(frame, raw=True)
        else:
            self._handle = display(frame, raw=True, display_id=True)
        now = time.monotonic()
        self._due = now + max(SHORTEST_INTERVAL_SECONDS, WORK_PER_FRAME * (now - began))
