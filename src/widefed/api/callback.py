"""A function that was given as `progress`."""

import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from widefed.errors import InputError
from widefed.runs.observer import Observer
from widefed.runs.tables import METRICS_COLUMNS

Callback = Callable[[dict[str, float]], object]


class _CallbackOSError(Exception):
    """Carries the function's OSError past the code that would take it for a failure to write the folder."""


class _Caller(Observer):
    def __init__(self, callback: Callback) -> None:
        self._callback = callback
        self.total: int | None = None

    def started(self, description: str, rounds_done: int, rounds: int, unit: str = "Round") -> None:
        self.total = rounds

    def round_done(self, metrics: Mapping[str, float]) -> None:
        if metrics.keys() == {"round"}:  # A study counts the rounds of all its runs.
            report = {**metrics, "rounds": self.total or 0}
        else:
            report = {**dict.fromkeys(METRICS_COLUMNS, math.nan), **metrics}
        try:
            self._callback(report)
        except OSError as error:
            raise _CallbackOSError(error) from error


def require_callback(function: Any) -> None:
    wanted = "progress should be True, False or a function that takes a dict of metrics"
    if not callable(function) or isinstance(function, type):
        raise InputError(f"{wanted}, not a value of type {type(function).__name__}.")
    if inspect.iscoroutinefunction(function):
        raise InputError(f"{wanted}. This one is async, and nothing would await it.")
    try:
        with suppress(ValueError):  # Some built-in functions have no signature.
            inspect.signature(function).bind({})
    except TypeError as error:
        raise InputError(f"{wanted} as its one argument ({error}).") from None


@contextmanager
def calling(callback: Callback) -> Iterator[Observer]:
    caller = _Caller(callback)
    try:
        yield caller
    except _CallbackOSError as carrier:
        (error,) = carrier.args
        raise error from error.__cause__
    if caller.total is None:  # Work that has no rounds counts as one.
        callback({"round": 1, "rounds": 1})
