"""What a user passes from Python as `callbacks`, or as `progress`."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from widefed.errors import InputError, in_callback
from widefed.federated.callback import Callback
from widefed.federated.run import Run
from widefed.reporter import Reporter

Callbacks = Sequence[Callback | Callable[[Run], object]]
ProgressFunction = Callable[[dict[str, float]], object]
HOOKS = [name for name in vars(Callback) if name.startswith("on_")]


def read_callbacks(given: Any) -> list[Callback]:
    """A plain function is called after each round."""
    callbacks = []
    for each in given if isinstance(given, list | tuple) else filter(None, [given]):
        hooks = _hooks_of(each)
        callbacks.append(Callback())
        vars(callbacks[-1]).update({name: in_callback()(hook) for name, hook in hooks.items()})
    return callbacks


def _hooks_of(callback: Any) -> dict[str, Callable[..., object]]:
    if not isinstance(callback, Callback):
        _require_function(
            callback, "callbacks should hold widefed.Callback objects, or functions that take the run"
        )
        return {"on_round_end": callback}
    kind = type(callback)
    for name in (name for name, _ in inspect.getmembers(kind, callable) if name.startswith("on_")):
        if name not in HOOKS:
            raise InputError(f"{kind.__name__}.{name} would never be called. Use {', '.join(HOOKS)}.")
        if inspect.iscoroutinefunction(getattr(callback, name)):
            raise InputError(f"{kind.__name__}.{name} is async, and nothing would await it.")
        arguments = list(inspect.signature(getattr(Callback, name)).parameters)
        try:
            inspect.signature(getattr(callback, name)).bind(*arguments[1:])
        except TypeError:
            raise InputError(
                f"{kind.__name__}.{name} must take the arguments ({', '.join(arguments)})."
            ) from None
    hooks = {name: getattr(callback, name) for name in HOOKS}
    if all(getattr(hooks[name], "__func__", None) is vars(Callback)[name] for name in HOOKS):
        raise InputError(f"{kind.__name__} would do nothing. Override one of {', '.join(HOOKS)}.")
    return hooks


@contextmanager
def reporting_to(function: Any) -> Iterator[Reporter]:
    _require_function(function, "progress should be True, False or a function that takes a dict of metrics")
    reporter = _FunctionReporter(function)
    yield reporter
    if reporter.total is None:  # Work that has no rounds counts as one.
        function({"round": 1, "rounds": 1})


class _FunctionReporter(Reporter):
    def __init__(self, function: ProgressFunction) -> None:
        self._function = in_callback()(function)
        self.total: int | None = None

    def start(self, description: str, rounds_done: int, rounds: int, unit: str = "Round") -> None:
        self.total = rounds

    def progress(self, metrics: Mapping[str, float]) -> None:
        if metrics.keys() == {"round"}:  # A study counts the rounds of all its runs.
            self._function({**metrics, "rounds": self.total or 0})
        else:
            self._function(dict(metrics))


def _require_function(function: Any, wanted: str) -> None:
    if isinstance(function, type):
        raise InputError(f"{wanted}, not the class {function.__name__} itself.")
    if not callable(function):
        raise InputError(f"{wanted}, not a value of type {type(function).__name__}.")
    if inspect.iscoroutinefunction(function):
        raise InputError(f"{wanted}. This one is async, and nothing would await it.")
    try:
        with suppress(ValueError):  # Some built-in functions have no signature.
            inspect.signature(function).bind({})
    except TypeError as error:
        raise InputError(f"{wanted} as its one argument ({error}).") from None
