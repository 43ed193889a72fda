"""Keeping what an interrupted run or sweep has done so far."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from widefed.errors import InputError, one_line
from widefed.interrupts import RESULT_HINT, uninterruptible
from widefed.report.result import Result
from widefed.studies.sweep.result import SweepResult
from widefed.text import count

_latest: Result | SweepResult | None = None


def interrupted_result() -> Result | SweepResult:
    """Return the result so far of the `run`, `sweep` or `resume` that was last interrupted in this process.

    It is the `result` of that KeyboardInterrupt, for a notebook, where nothing catches the exception.
    A run that had not ended has the status "unfinished", the metrics of its finished rounds, and its model.

    Raises:
        InputError: Nothing was interrupted, or the last interrupt left no result.
    """
    if _latest is None:
        raise InputError(
            "There is no interrupted result. Only run, sweep and resume leave one, once they have finished a "
            "round, and only until the next interrupt."
        )
    return _latest


@contextmanager
def forgetting_earlier_result() -> Iterator[None]:
    """After an interrupt that leaves no result, an earlier job's must not pass for it."""
    global _latest
    try:
        yield
    except KeyboardInterrupt as interrupt:
        _latest = getattr(interrupt, "result", None)
        raise


@dataclass
class PartialResult:
    """A job sets `collect` once it can train."""

    collect: Callable[[], Result | SweepResult | None] = lambda: None


@contextmanager
def keeping_partial_result() -> Iterator[PartialResult]:
    """The exception stays the same object, because Python exits with status 130 only for the exact class."""
    global _latest
    partial = PartialResult()
    try:
        yield partial
    except KeyboardInterrupt as interrupt:
        with uninterruptible():
            _latest = None
            try:
                _latest = partial.collect()
                message = _describe(_latest)
            except Exception as error:  # It must not replace the interrupt, which stops the caller's loops.
                message = f"The result so far could not be kept ({one_line(error)})."
            # Older releases of IPython would not show a note.
            interrupt.args = (message,)
            vars(interrupt)["result"] = _latest
        raise


def _describe(result: Result | SweepResult | None) -> str:
    if result is None:
        return "This call had not finished a round, so it leaves no result."
    if isinstance(result, Result):
        done = f"{len(result.metrics):,} of {count(result.settings['rounds'], 'round')}"
    else:
        ended = int((result.runs["status"] != "unfinished").sum())
        rounds = count(int(result.runs["rounds_done"].sum()), "round")
        done = f"{rounds} in all, when {ended:,} of {count(len(result.runs), 'run')} had ended"
    return f"Stopped after {done}. {RESULT_HINT}"
