"""Taint tracking, which tells whether a forward pass depends on a variable by replacing it with a proxy.

Whatever is computed from a tainted value is tainted too, so `self.calls += 1` passes. Branching on it, or
writing it into a tensor, raises. So a dependence shows at once, even on a threshold that is far away.
"""

import ast
import builtins
import dis
import linecache
import sys
from collections.abc import Callable, Collection
from types import FrameType
from typing import Any, NoReturn

from widefed.compiler.torch_internals import leaves_in
from widefed.engine.python_state.variables import MISSING, Scope, Variable

BINARY = (
    *("add", "sub", "mul", "matmul", "truediv", "floordiv", "mod", "pow"),
    *("and", "or", "xor", "lshift", "rshift"),
)
PROPAGATING = (
    *(side + name for name in BINARY for side in ("", "r")),
    *("lt", "le", "gt", "ge", "eq", "ne", "neg", "pos", "abs", "invert", "round", "call", "next"),
)
# These must return a value of a fixed type, so they count as reading the variable.
READING = ("int", "float", "index", "len", "iter", "hash", "array")
# After one of these methods, nothing is left of the earlier value.
OVERWRITING = ("clear", "copy_", "zero_", "fill_", "normal_", "uniform_", "bernoulli_")
# Built-in functions that would read a tainted value, although their result may only be stored.
SHADOWED = ("max", "min", "len", "sum")
LOGGING = ("print", "write", "log", "debug", "info", "warn", "warning", "error")


class TaintTracker:
    """Taints variables and shadows some built-in functions. The caller must restore both."""

    def __init__(self, tainted: Collection[Variable], everything: Collection[Variable]) -> None:
        self.was_read = False  # Set as well as raising, in case the model catches the exception.
        self.names = {variable.path.partition("[")[0].rpartition(".")[2] for variable in tainted}
        for variable in everything:
            if variable.scope is Scope.GLOBAL and variable.path in SHADOWED and variable.get() is MISSING:
                variable.set(_propagating(getattr(builtins, variable.path)))

    def taint(self, variable: Variable, clean_entries: dict[Any, Any]) -> None:
        value = variable.get()

        def untaint() -> Any:
            variable.set(value)
            return value

        kind = type(value) if type(value) in (int, float) else TaintedValue
        variable.set(TaintedValue(self, clean_entries, untaint, kind))


def _propagating(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        return _derived_from(args) if any(map(is_tainted, args)) else function(*args, **kwargs)

    return call


def is_tainted(value: object) -> bool:
    return isinstance(value, TaintedValue)


def _derived_from(values: Any) -> "TaintedValue":
    tainted: TaintedValue = next(filter(is_tainted, leaves_in(values)))
    return tainted._derived()


class TaintedValue:
    __array_ufunc__ = None  # NumPy's operators then defer to this class's.

    def __init__(
        self, tracker: TaintTracker, entries: dict[Any, Any], untaint: Callable[[], Any] | None, kind: type
    ) -> None:
        """`entries` are items that are not tainted. `untaint` puts the real value back, and returns it."""
        self._tracker, self._entries, self._untaint, self._kind = tracker, entries, untaint, kind

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """A tainted number passes `isinstance`. A tensor must not, or PyTorch would read its memory."""
        return self._kind

    def _derived(self, *_args: Any, **_kwargs: Any) -> "TaintedValue":
        return TaintedValue(self._tracker, {}, None, self._kind)

    def _read(self, *_args: Any, **_kwargs: Any) -> NoReturn:
        self._tracker.was_read = True
        raise RuntimeError("The pass depends on a tainted variable.")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if name in OVERWRITING and self._untaint:
            return getattr(self._untaint(), name)
        return self if name == "data" else self._derived()

    def __getitem__(self, key: Any) -> Any:
        return self._entries[key] if isinstance(key, str | int) and key in self._entries else self._derived()

    def resize_(self, *shape: Any) -> "TaintedValue":
        """A scratch tensor is resized just before it is overwritten."""
        untaint = self._untaint
        return TaintedValue(self._tracker, {}, untaint and (lambda: untaint().resize_(*shape)), self._kind)

    def append(self, item: Any) -> None:
        self._entries = {-1: item}

    def get(self, key: Any, _default: Any = None) -> Any:
        return self[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        if isinstance(key, str | int):
            self._entries[key] = value

    def __bool__(self) -> bool:
        return self._branch(sys._getframe(1))

    def __contains__(self, _item: object) -> bool:
        return self._branch(sys._getframe(1))

    def _branch(self, frame: FrameType) -> bool:
        if not _only_keeps_records(frame, self._tracker.names):
            self._read()
        return False

    def __format__(self, _spec: str) -> str:
        return "?"

    __array_function__ = _derived

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tainted, name = _derived_from((args, kwargs)), getattr(func, "__name__", "")
        out = (kwargs or {}).get("out")
        if isinstance(out, TaintedValue) and out._untaint and not any(map(is_tainted, leaves_in(args))):
            return func(*args, **kwargs | {"out": out._untaint()})
        writes = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        if (writes and not is_tainted(args[0])) or out is not None:
            tainted._read()
        return tainted


for _name in PROPAGATING:
    setattr(TaintedValue, f"__{_name}__", TaintedValue._derived)
for _name in READING:
    setattr(TaintedValue, f"__{_name}__", TaintedValue._read)


def _only_keeps_records(frame: FrameType, tainted_names: Collection[str]) -> bool:
    """Whether the frame is at an `if` that only prints, logs, raises or updates the tainted variables."""

    def is_tracked(node: ast.expr) -> bool:
        while isinstance(node, ast.Subscript):
            node = node.value
        return _last_name(node) in tainted_names and getattr(node, "id", None) not in frame.f_code.co_varnames

    def is_temporary(node: ast.expr, branch: ast.If) -> bool:
        """A local variable that nothing outside the branch uses."""
        if not isinstance(node, ast.Name) or node.id not in frame.f_code.co_varnames:
            return False
        instructions = dis.get_instructions(frame.f_code)
        uses = (each.positions for each in instructions if node.id in leaves_in(each.argval))
        return all(at and branch.lineno <= (at.lineno or 0) <= (branch.end_lineno or 0) for at in uses)

    def is_harmless(statement: ast.stmt, branch: ast.If) -> bool:
        match statement:
            case ast.Assign(targets=targets):
                return all(is_tracked(each) or is_temporary(each, branch) for each in targets)
            case ast.AugAssign(target=target):
                return is_tracked(target)
            case ast.Expr(value=ast.Call(func=ast.Attribute(attr="append", value=ast.Attribute()))):
                return True
            case ast.Expr(value=ast.Call(func=called)):
                is_method = isinstance(called, ast.Attribute) and is_tracked(called.value)
                return is_method or _last_name(called) in LOGGING
        return isinstance(statement, ast.Raise | ast.Pass)

    source = "".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals))
    return any(
        node.test.lineno <= frame.f_lineno <= (node.test.end_lineno or 0)
        and all(is_harmless(each, node) for each in node.body + node.orelse)
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.If)
    )


def _last_name(node: ast.expr) -> str | None:
    return getattr(node, "attr", getattr(node, "id", None))
