"""Telling whether a forward pass depends on a variable, by putting a marker in its place.

Whatever is computed from the marker is the marker again, so `self.calls += 1` passes. A branch on it, or a
write of it into a tensor, raises. So a dependence shows at once, however far off its threshold is.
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
from widefed.engine.variables import MISSING, Scope, Variable

BINARY = (
    *("add", "sub", "mul", "matmul", "truediv", "floordiv", "mod", "pow"),
    *("and", "or", "xor", "lshift", "rshift"),
)
PROPAGATING = (
    *(side + name for name in BINARY for side in ("", "r")),
    *("lt", "le", "gt", "ge", "eq", "ne", "neg", "pos", "abs", "invert", "round", "call", "next"),
)
# These must return a value of a fixed type.
REVEALING = ("int", "float", "index", "len", "iter", "hash", "array")
# After one of these methods, nothing is left of the earlier value.
OVERWRITING = ("clear", "copy_", "zero_", "fill_", "normal_", "uniform_", "bernoulli_")
# Built-in functions that would reveal a marker, although their result may only be stored.
SHADOWED = ("max", "min", "len", "sum")
REPORTING = ("print", "write", "log", "debug", "info", "warn", "warning", "error")


class Read(Exception):
    """The pass depends on a marked variable."""


class Taint:
    """Marks variables. The caller puts their values back, and those of the built-in functions."""

    def __init__(self, marked: Collection[Variable], everything: Collection[Variable]) -> None:
        self.was_read = False  # Set as well as raising, in case the model catches the exception.
        self.names = {variable.path.partition("[")[0].rpartition(".")[2] for variable in marked}
        for variable in everything:
            if variable.scope is Scope.GLOBAL and variable.path in SHADOWED and variable.get() is MISSING:
                variable.set(_propagating(getattr(builtins, variable.path)))

    def mark(self, variable: Variable, unmarked_entries: dict[Any, Any]) -> None:
        value = variable.get()

        def unmark() -> Any:
            variable.set(value)
            return value

        kind = type(value) if type(value) in (int, float) else Marker
        variable.set(Marker(self, unmarked_entries, unmark, kind))

    def read(self) -> NoReturn:
        self.was_read = True
        raise Read


def _propagating(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        return _marker_in(args) if any(map(is_marker, args)) else function(*args, **kwargs)

    return call


def is_marker(value: object) -> bool:
    return isinstance(value, Marker)


def _marker_in(values: Any) -> "Marker":
    marker: Marker = next(filter(is_marker, leaves_in(values)))
    return marker._derived()


class Marker:
    __array_ufunc__ = None  # NumPy's operators then defer to this class's.

    def __init__(
        self, taint: Taint, entries: dict[Any, Any], unmark: Callable[[], Any] | None, kind: type
    ) -> None:
        self._taint, self._entries, self._unmark, self._kind = taint, entries, unmark, kind

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """A marked number passes `isinstance`. A tensor must not, or PyTorch would read its memory."""
        return self._kind

    def _derived(self, *_args: Any, **_kwargs: Any) -> "Marker":
        return Marker(self._taint, {}, None, self._kind)

    def _reveal(self, *_args: Any, **_kwargs: Any) -> NoReturn:
        self._taint.read()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if name in OVERWRITING and self._unmark:
            return getattr(self._unmark(), name)
        return self if name == "data" else self._derived()

    def __getitem__(self, key: Any) -> Any:
        return self._entries[key] if isinstance(key, str | int) and key in self._entries else self._derived()

    def resize_(self, *shape: Any) -> "Marker":
        """A scratch tensor is resized just before it is overwritten."""
        unmark = self._unmark
        return Marker(self._taint, {}, unmark and (lambda: unmark().resize_(*shape)), self._kind)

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
        if not _only_keeps_records(frame, self._taint.names):
            self._reveal()
        return False

    def __format__(self, _spec: str) -> str:
        return "?"

    def __array_function__(self, *_call: Any) -> "Marker":
        return self._derived()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        marker, name = _marker_in((args, kwargs)), getattr(func, "__name__", "")
        out = (kwargs or {}).get("out")
        if isinstance(out, Marker) and out._unmark and not any(map(is_marker, leaves_in(args))):
            return func(*args, **kwargs | {"out": out._unmark()})
        writes = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        if (writes and not is_marker(args[0])) or out is not None:
            marker._reveal()
        return marker


for _name in PROPAGATING:
    setattr(Marker, f"__{_name}__", Marker._derived)
for _name in REVEALING:
    setattr(Marker, f"__{_name}__", Marker._reveal)


def _only_keeps_records(frame: FrameType, marked: Collection[str]) -> bool:
    """Whether the frame is at an `if` that only prints, logs, raises or updates the marked variables."""

    def is_marked(node: ast.expr) -> bool:
        while isinstance(node, ast.Subscript):
            node = node.value
        return _last_name(node) in marked and getattr(node, "id", None) not in frame.f_code.co_varnames

    def is_temporary(node: ast.expr, branch: ast.If) -> bool:
        """A local variable that nothing outside the branch uses."""
        if not isinstance(node, ast.Name) or node.id not in frame.f_code.co_varnames:
            return False
        uses = (
            each.positions for each in dis.get_instructions(frame.f_code) if node.id in leaves_in(each.argval)
        )
        return all(at and branch.lineno <= (at.lineno or 0) <= (branch.end_lineno or 0) for at in uses)

    def is_harmless(statement: ast.stmt, branch: ast.If) -> bool:
        match statement:
            case ast.Assign(targets=targets):
                return all(is_marked(each) or is_temporary(each, branch) for each in targets)
            case ast.AugAssign(target=target):
                return is_marked(target)
            case ast.Expr(value=ast.Call(func=called)):
                is_method = isinstance(called, ast.Attribute) and is_marked(called.value)
                is_record = _last_name(called) == "append" and isinstance(
                    getattr(called, "value", None), ast.Attribute
                )
                return is_method or is_record or _last_name(called) in REPORTING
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
