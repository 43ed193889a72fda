"""The Python variables that a model and its loss can reach, apart from the model's parameters and buffers.

The search follows attributes and containers, and the names in the user's code: classes, globals, closures
and imported modules. It does not follow the code of installed libraries, except the model's own.
"""

import dis
import enum
import gc
import io
import logging
import random
import sys
import types
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from widefed.compiler import torch_internals as internals

MISSING: Any = object()
GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
IMMUTABLE = (type(None), int, float, complex, str, bytes, np.generic, torch.dtype, torch.device, enum.Enum)
MUTABLE = (Tensor, np.ndarray, dict, list, deque, set, bytearray, *GENERATORS)
CACHED_FUNCTION = type(lru_cache(print))
MODULE_INTERNALS = frozenset(vars(nn.Module()))
# Their code is large, and keeps a model's state only in the model's own attributes, which are searched.
LIBRARIES = sys.stdlib_module_names | {"numpy", "torch", "widefed", "transformers", "peft", "timm"}
# PyTorch calls these methods, so the user's code need not name them.
ENTRY_POINTS = ("forward", "backward", "setup_context", "train", "eval")
CONSTRUCTORS = ("__init__", "__new__", "__post_init__", "__init_subclass__")
# A larger dict counts as one variable.
MAX_ENTRIES = 1000


class Scope(enum.IntEnum):
    OWN = 0  # In the run's private copy of the model, or of a loss that is a module.
    SHARED = 1  # An attribute of a class, or of the user's own loss object.
    GLOBAL = 2  # Reached through a global, a closure or an imported module.


@dataclass(frozen=True, eq=False)
class Variable:
    """An entry of `holder` if that is a dict, and otherwise an attribute of it."""

    path: str
    holder: Any
    key: Any
    scope: Scope

    def get(self) -> Any:
        if isinstance(self.holder, dict):
            return dict.get(self.holder, self.key, MISSING)
        if isinstance(self.holder, type):
            return vars(self.holder).get(self.key, MISSING)
        try:
            return getattr(self.holder, self.key, MISSING)
        except ValueError:  # An empty closure cell.
            return MISSING

    def set(self, value: Any) -> None:
        if isinstance(self.holder, dict) and value is MISSING:
            self.holder.pop(self.key, None)
        elif isinstance(self.holder, dict):
            self.holder[self.key] = value
        elif value is MISSING:
            delattr(self.holder, self.key)
        else:
            setattr(self.holder, self.key, value)


@dataclass
class Namespace:
    """The attributes of an object, to which a forward pass can add new ones."""

    path: str
    holder: Any  # A class, or another object's `__dict__`.
    scope: Scope
    only: Collection[str] | None  # If it is given, other names do not matter.
    known: set[str] = field(default_factory=set)

    def new_variables(self) -> list[Variable]:
        names = (self.holder if isinstance(self.holder, dict) else vars(self.holder)).keys() - self.known
        return [
            Variable(_joined(self.path, name), self.holder, name, self.scope)
            for name in sorted(names)
            if self.only is None or name in self.only
        ]


class VariableSearch:
    """A breadth-first search from a model and its loss. A `path` names a value in messages."""

    def __init__(self, model: nn.Module, loss: object) -> None:
        self.variables: list[Variable] = []
        self.namespaces: list[Namespace] = []
        # The objects that can change in place, by id, each with the variables that hold it.
        self.mutables: dict[int, tuple[Any, list[Variable]]] = {}
        self.iterators: list[Variable] = []  # Their position can be neither read nor set.
        self.registered = internals.storages_in([*model.parameters(), *model.buffers()])
        self._layers = {id(layer) for layer in model.modules()}
        modules = (getattr(each, "__module__", None) or "" for each in (*model.modules(), loss))
        self._packages = {module.partition(".")[0] for module in modules}
        self._names: set[str] = set(ENTRY_POINTS)
        self._seen: dict[object, Any] = {}
        self._queues: list[deque[tuple[Any, str, Variable | None]]] = [deque() for _ in Scope]

        self._enqueue([model], "", None, Scope.OWN)
        self._enqueue([loss], "loss", None, Scope.OWN if isinstance(loss, nn.Module) else Scope.SHARED)
        hooks = [hook for parameter in model.parameters() for hook in internals.gradient_hooks(parameter)]
        self._enqueue([*hooks, *internals.module_hooks(None)], "hook", None, Scope.SHARED)
        while any(self._queues):
            # A value that can be reached in several ways gets the narrowest scope.
            while pending := [scope for scope in Scope if self._queues[scope]]:
                self._visit(*self._queues[pending[0]].popleft(), pending[0])
            for namespace in self.namespaces:  # The code visited since may use more of its names.
                self._expand(namespace)

    def _enqueue(self, values: Iterable[Any], path: str, variable: Variable | None, scope: Scope) -> None:
        self._queues[scope] += ((each, path, variable) for each in values if not isinstance(each, IMMUTABLE))

    def _declare(self, variable: Variable) -> None:
        key = id(variable.holder), variable.key
        if key not in self._seen:
            self._seen[key] = variable
            self.variables.append(variable)
            self._enqueue([variable.get()], variable.path, variable, variable.scope)

    def _expand(self, namespace: Namespace) -> None:
        for variable in namespace.new_variables():
            namespace.known.add(variable.key)
            self._declare(variable)

    def _watch(self, namespace: Namespace) -> None:
        self.namespaces.append(namespace)
        self._expand(namespace)

    def _is_user_code(self, module_name: object) -> bool:
        package = str(module_name).partition(".")[0]
        file = str(getattr(sys.modules.get(str(module_name)), "__dict__", {}).get("__file__"))
        is_installed = "site-packages" in file or "dist-packages" in file
        return package not in LIBRARIES and (package in self._packages or not is_installed)

    def _is_registered(self, value: object) -> bool:
        return bool(internals.storages_in(value) & self.registered)

    def _visit(self, value: Any, path: str, variable: Variable | None, scope: Scope) -> None:
        if value is MISSING or isinstance(value, logging.Logger | io.IOBase):
            return
        if isinstance(value, Tensor) and self._is_registered(value):
            return
        if variable and isinstance(value, MUTABLE):
            self.mutables.setdefault(id(value), (value, []))[1].append(variable)
        elif variable and isinstance(value, Iterator) and not hasattr(value, "__dict__"):
            self.iterators.append(variable)
        if id(value) in self._seen or isinstance(value, (Tensor, np.ndarray, *GENERATORS)):
            return
        self._seen[id(value)] = value
        if isinstance(value, types.FunctionType):
            self._visit_function(value)
        elif isinstance(value, type):
            self._visit_class(value, scope)
        elif isinstance(value, types.ModuleType):
            if self._is_user_code(value.__name__):
                self._watch(Namespace(path, vars(value), Scope.GLOBAL, self._names))
        elif isinstance(value, nn.Module):
            self._visit_layer(value, path, scope)
        else:
            self._visit_contents(value, path, variable, scope)
            self._visit_attributes(value, path, scope)

    def _visit_contents(self, value: Any, path: str, variable: Variable | None, scope: Scope) -> None:
        if isinstance(value, dict) and dict.__len__(value) <= MAX_ENTRIES:
            for key in entries_of(value):
                self._declare(Variable(f"{path}[{key!r}]", value, key, scope))
        elif isinstance(value, dict):
            self._enqueue(dict.values(value), f"{path}[…]", variable, scope)
        elif isinstance(value, list | tuple | deque | set | frozenset):
            for index, item in enumerate(value):
                if not isinstance(item, IMMUTABLE):
                    self._enqueue([item], f"{path}[{index}]", variable, scope)
        elif isinstance(value, CACHED_FUNCTION):
            for referent in gc.get_referents(value):
                for result in referent.values() if type(referent) is dict else [referent]:
                    if isinstance(result, Tensor | np.ndarray | list):
                        self._declare(Variable(f"{path}(…)", {None: result}, None, scope))
        elif isinstance(value, partial):
            self._enqueue([value.func], path, variable, scope)
            for name in ("args", "keywords"):
                self._declare(Variable(f"{path}.{name}", value, name, scope))
        elif isinstance(value, types.MethodType | types.BuiltinMethodType | types.MethodWrapperType):
            self._enqueue([value.__self__, getattr(value, "__func__", None)], path, variable, scope)
        elif isinstance(value, staticmethod | classmethod | property | cached_property):
            functions = [getattr(value, name, None) for name in ("__func__", "fget", "func")]
            self._enqueue(functions, path, variable, scope)

    def _visit_attributes(self, value: Any, path: str, scope: Scope) -> None:
        kind = type(value)
        self._enqueue([kind], path, None, max(scope, Scope.SHARED))
        # A library's object that the model only refers to, such as a progress bar, changes by itself.
        tracks_all = scope is Scope.OWN or self._is_user_code(kind.__module__)
        if isinstance(getattr(value, "__dict__", None), dict):
            self._watch(Namespace(path, vars(value), scope, None if tracks_all else self._names))
            self._enqueue([vars(value).get("__wrapped__")], path, None, scope)
        for base in kind.__mro__:
            if "__slots__" in vars(base) and self._is_user_code(base.__module__):
                for name, member in vars(base).items():
                    if isinstance(member, types.MemberDescriptorType):
                        self._declare(Variable(_joined(path, name), value, name, scope))

    def _visit_layer(self, layer: nn.Module, path: str, scope: Scope) -> None:
        for name, child in layer.named_children():
            self._enqueue([child], _joined(path, name), None, scope)
        if isinstance(layer, torch.jit.ScriptModule):
            for name in internals.scripted_attributes(layer):
                value = getattr(layer, name, None)
                if isinstance(value, int | float | Tensor) and not self._is_registered(value):
                    self._declare(Variable(_joined(path, name), layer, name, scope))
            return
        self._enqueue([type(layer)], path, None, max(scope, Scope.SHARED))
        self._enqueue(internals.module_hooks(layer), _joined(path, "hook"), None, scope)
        in_model = id(layer) in self._layers
        skipped = MODULE_INTERNALS if in_model else MODULE_INTERNALS - {"training"}
        self._watch(Namespace(path, vars(layer), scope, None, set(skipped)))
        # In training mode BatchNorm only writes its statistics.
        if not in_model and not (isinstance(layer, _BatchNorm) and layer.training):
            for tensors in internals.registered_tensors(layer):
                self._watch(Namespace(path, tensors, scope, None))

    def _visit_class(self, kind: type, scope: Scope) -> None:
        self._enqueue(kind.__bases__, "", None, scope)
        if self._is_user_code(kind.__module__):
            self._watch(Namespace(kind.__name__, kind, scope, self._names))
            special = (v for k, v in vars(kind).items() if k.startswith("__") and k not in CONSTRUCTORS)
            self._enqueue((each for each in special if isinstance(each, types.FunctionType)), "", None, scope)

    def _visit_function(self, function: types.FunctionType) -> None:
        code, name = function.__code__, function.__name__
        cells = [
            Variable(free, cell, "cell_contents", Scope.GLOBAL)
            for free, cell in zip(code.co_freevars, function.__closure__ or (), strict=True)
        ]
        if not self._is_user_code(function.__globals__.get("__name__")):
            # A library's decorator holds the function that it wraps.
            self._enqueue(filter(callable, (cell.get() for cell in cells)), name, None, Scope.GLOBAL)
            return
        names, global_names, imports = _names_in(code)
        self._names.update(names)
        for cell in cells:
            self._declare(cell)
        for each in sorted(global_names):
            self._declare(Variable(each, function.__globals__, each, Scope.GLOBAL))
        for each in ("__defaults__", "__kwdefaults__"):
            self._declare(Variable(f"{name}.{each}", function, each, Scope.GLOBAL))
        self._watch(Namespace(name, vars(function), Scope.GLOBAL, None))
        package = function.__globals__.get("__package__")
        for module in sorted(imports):
            found = sys.modules.get(module), sys.modules.get(f"{package}.{module}".rstrip("."))
            self._enqueue(found, module, None, Scope.GLOBAL)


def entries_of(mapping: dict[Any, Any]) -> dict[Any, Any]:
    """A plain copy. A subclass's own methods may load entries on demand, so none of them is called."""
    return dict(dict.items(mapping))


@lru_cache(maxsize=4096)
def _names_in(code: types.CodeType) -> tuple[set[str], set[str], set[str]]:
    """Every name that the code may look up, those that are globals, and the modules that it imports."""
    strings = {each for each in code.co_consts if isinstance(each, str) and each.isidentifier()}
    instructions = list(dis.get_instructions(code))
    found = (
        {*code.co_names, *strings},
        {each.argval for each in instructions if each.opname in ("LOAD_GLOBAL", "STORE_GLOBAL")},
        {each.argval for each in instructions if each.opname == "IMPORT_NAME"},
    )
    if "globals" in found[1]:
        found[1].update(strings)
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            for names, more in zip(found, _names_in(inner), strict=True):
                names.update(more)
    return found


def _joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name
