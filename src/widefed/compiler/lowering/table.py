"""The table of lowering rules.

A rule takes the `Program` and the operation's arguments, with a `Value` for each tensor. It returns the
results likewise, or NotImplemented to leave the case to PyTorch. Its results then get the traced types.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from widefed.compiler.rules import Function, Rule, RuleTable

LOWERINGS = RuleTable()
lowers = LOWERINGS.register


def lowers_otherwise(*ops: Any) -> Callable[[Function], Function]:
    """Like `lowers`, for the cases that an operation's earlier rule declines, if it has one."""

    def either(first: Rule | None, second: Rule, *args: Any, **kwargs: Any) -> Any:
        result = first(*args, **kwargs) if first else NotImplemented
        return second(*args, **kwargs) if result is NotImplemented else result

    def add(function: Function) -> Function:
        for op in ops:
            lowers(op)(partial(either, LOWERINGS.get(op), function))
        return function

    return add


def lowers_purely(*ops: Any) -> Callable[[Function], Function]:
    """Like `lowers`, for a function that appends no stage, and so does not take the program."""

    def add(function: Function) -> Function:
        lowers(*ops)(lambda _program, *args, **kwargs: function(*args, **kwargs))
        return function

    return add
