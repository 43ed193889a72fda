"""The table of lowering rules.

A rule takes the `Program` and the operation's arguments, with a `Value` for each tensor. It returns the
results likewise, or NotImplemented to leave the case to PyTorch. Its results then get the traced types.
"""

from collections.abc import Callable
from typing import Any

from widefed.compiler.rules import Function, RuleTable

LOWERINGS = RuleTable()
lowers = LOWERINGS.register


def lowers_purely(*ops: Any) -> Callable[[Function], Function]:
    """Like `lowers`, for a function that appends no stage, and so does not take the program."""

    def add(function: Function) -> Function:
        lowers(*ops)(lambda _program, *args, **kwargs: function(*args, **kwargs))
        return function

    return add
