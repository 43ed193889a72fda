"""The values of a model's Python variables at one moment, to compare with later or to restore."""

import hashlib
import inspect
import logging
import operator
import pickle
from collections import deque
from collections.abc import Callable, Collection, Iterator
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from widefed.compiler.torch_internals import storages_in, unobserved, version_of
from widefed.engine.python_state.variables import (
    GENERATORS,
    IMMUTABLE,
    MAX_ENTRIES,
    MISSING,
    MODULE_INTERNALS,
    Variable,
    VariableSearch,
    entries_of,
)
from widefed.randomness import generator_state, set_generator_state

# A snapshot is compared for each client, so a larger array is compared at this many evenly spaced values.
SAMPLED_VALUES = 1 << 16


class Snapshot:
    """Covers the variables that are `wanted`. Unless it is `restorable`, it holds no copies of arrays."""

    def __init__(
        self,
        model: nn.Module,
        loss: object,
        wanted: Callable[[Variable], bool] = lambda variable: True,
        restorable: bool = True,
    ) -> None:
        search = VariableSearch(model, loss)
        self.variables = list(filter(wanted, search.variables))
        self.iterators = search.iterators
        self._registered = search.registered
        self._namespaces, self._wanted = search.namespaces, wanted
        self._values = {each: each.get() for each in self.variables}
        self._contents = [
            _Contents(value, holders, restorable)
            for value, holders in search.mutables.values()
            if any(map(wanted, holders))
        ]

    def digest(self, value: object) -> bytes:
        """A hash of everything that `value` holds, except the model's parameters and buffers."""
        return digest_of(value, self._registered)

    def generators_used(self) -> list[Variable]:
        """The variables that hold a random number generator that has been used since."""
        return [each.holders[0] for each in self._contents if each.is_generator and each.differs(exact=False)]

    def changed(self, exact: bool = False) -> list[Variable]:
        """The variables that differ, apart from generators. With `exact`, large arrays are compared whole."""
        written = [each for each in self._contents if not each.is_generator and each.differs(exact)]
        found = [*self._rebound(), *(holder for each in written for holder in each.holders)]
        return list(dict.fromkeys(found))

    def _rebound(self) -> list[Variable]:
        added = (each for space in self._namespaces for each in space.new_variables())
        reassigned = (each for each, value in self._values.items() if not _is_same(each.get(), value))
        return [*reassigned, *filter(self._wanted, added)]

    def restore(self, exact: bool = True, generators: bool = True) -> None:
        for variable in self._rebound():
            variable.set(self._values.get(variable, MISSING))
        for each in self._contents:
            if generators or not each.is_generator:
                each.restore(exact)

    def restore_generators(self) -> None:
        for each in self._contents:
            if each.is_generator:
                each.restore(exact=False)

    def unchanged_entries(self, value: object) -> dict[Any, Any]:
        """The entries of a dict that are as they were."""
        saved = next((each.saved for each in self._contents if each.value is value), None)
        if not isinstance(value, dict) or saved is None:
            return {}
        return {key: item for key, item in saved.items() if _is_same(dict.get(value, key, MISSING), item)}


def _is_same(first: object, second: object) -> bool:
    return first is second or (
        isinstance(first, IMMUTABLE) and type(first) is type(second) and bool(first == second)
    )


class _Contents:
    """What a container, an array or a generator held."""

    def __init__(self, value: Any, holders: list[Variable], restorable: bool) -> None:
        self.value, self.holders = value, holders
        self.is_generator = isinstance(value, GENERATORS)
        self._is_array = isinstance(value, Tensor | np.ndarray)
        self.saved: Any = None
        if self.is_generator:
            self.saved = _generator_state(value)
        elif not self._is_array:
            self.saved = entries_of(value) if isinstance(value, dict) else list(value)
        else:
            self._fingerprint = _fingerprint(value)
            if restorable and (isinstance(value, Tensor) or value.flags.writeable):
                with unobserved():
                    self.saved = value.detach().clone() if isinstance(value, Tensor) else value.copy()

    def differs(self, exact: bool) -> bool:
        value, saved = self.value, self.saved
        if self.is_generator:
            return pickle.dumps(_generator_state(value)) != pickle.dumps(saved)
        if self._is_array:
            is_dense = getattr(value, "layout", None) in (None, torch.strided)
            is_compared = exact and is_dense and saved is not None
            return _fingerprint(value) != self._fingerprint or (
                is_compared and _bytes_of(value) != _bytes_of(saved)
            )
        if not isinstance(value, dict):
            return len(value) != len(saved) or not all(map(operator.is_, value, saved))
        if dict.keys(value) != saved.keys():
            return True
        # The entries of a small dict are variables themselves.
        return len(saved) > MAX_ENTRIES and not all(map(operator.is_, dict.values(value), saved.values()))

    def restore(self, exact: bool) -> None:
        value, saved = self.value, self.saved
        if saved is None or not self.differs(exact):
            return
        if self.is_generator:
            set_generator_state(value, saved)
        elif isinstance(value, Tensor):
            with unobserved():
                if value.shape == saved.shape and value.dtype == saved.dtype:
                    value.data.copy_(saved)
                else:
                    value.data = saved.clone()
        elif isinstance(value, np.ndarray):
            value[...] = saved
        else:
            value.clear()
            if isinstance(value, dict):
                for key, item in saved.items():
                    value[key] = item
            elif isinstance(value, set):
                value.update(saved)
            else:
                value.extend(saved)
        if self._is_array:
            self._fingerprint = _fingerprint(value)


def _generator_state(generator: Any) -> Any:
    with unobserved():
        return generator_state(generator)


def _fingerprint(array: Any) -> tuple[Any, ...]:
    """It samples the values, because PyTorch's version counter misses writes through `.data` or NumPy."""
    if isinstance(array, np.ndarray):
        return array.shape, array.flat[:: 1 + array.size // SAMPLED_VALUES].tobytes()
    if array.layout != torch.strided or array.is_meta:
        return (version_of(array),)
    with unobserved():
        sample = array.detach().flatten()[:: 1 + array.numel() // SAMPLED_VALUES]
        return array.shape, version_of(array), _bytes_of(sample)


def _bytes_of(array: Any) -> bytes:
    if isinstance(array, Tensor):
        with unobserved():
            flat = array.detach().to_dense().cpu().resolve_conj().flatten()
            array = flat.clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy()
    return bytes(array.tobytes())


def digest_of(value: object, skipped: Collection[object] = ()) -> bytes:
    """A hash of everything that `value` holds, except tensors in the `skipped` storages."""
    digest = hashlib.sha256()
    for leaf in leaves_of(value, set()):
        if isinstance(leaf, Tensor | np.ndarray):
            digest.update(b"" if storages_in(leaf).intersection(skipped) else _bytes_of(leaf))
        else:
            digest.update(repr(leaf).encode())
    return digest.digest()


def leaves_of(value: Any, seen: set[int]) -> Iterator[Any]:
    """The numbers, text, arrays and generators that can be reached from `value`."""
    if isinstance(value, (int, float, str, np.generic, np.ndarray, Tensor, *GENERATORS)):
        yield value
    elif id(value) not in seen and not isinstance(value, type | ModuleType | logging.Logger):
        seen.add(id(value))
        for part in _parts(value):
            yield from leaves_of(part, seen)


def _parts(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return list(dict.values(value))
    if isinstance(value, list | tuple | deque | set | bytearray):
        return list(value)
    if isinstance(value, FunctionType):
        return list(inspect.getclosurevars(value).nonlocals.values())
    skipped = MODULE_INTERNALS - {"_modules"} if isinstance(value, nn.Module) else ()
    return [part for name, part in getattr(value, "__dict__", {}).items() if name not in skipped]
