"""The values of a model's Python variables at one moment, to compare with later or to go back to."""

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
from widefed.engine.variables import (
    GENERATORS,
    IMMUTABLE,
    MISSING,
    MODULE_PLUMBING,
    MOST_ENTRIES,
    Reachable,
    Variable,
    entries_of,
)
from widefed.randomness import generator_state, set_generator_state

# A snapshot is compared for each client, so a larger array is compared at this many even places.
SAMPLED_VALUES = 1 << 16

Filter = Callable[[Variable], bool]


def _everything(_variable: Variable) -> bool:
    return True


class Snapshot:
    """It covers the variables that are `wanted`. Unless it is `restorable`, it holds no copies of arrays."""

    def __init__(
        self, model: nn.Module, loss: object, wanted: Filter = _everything, restorable: bool = True
    ) -> None:
        self._reachable = Reachable(model, loss)
        self.registered = self._reachable.registered
        self._values = {each: each.get() for each in self._reachable.variables if wanted(each)}
        self._wanted = wanted
        self._contents = [
            _Contents(value, homes, restorable)
            for value, homes in self._reachable.mutables.values()
            if any(map(wanted, homes))
        ]

    @property
    def variables(self) -> list[Variable]:
        return list(self._values)

    @property
    def iterators(self) -> list[Variable]:
        return self._reachable.iterators

    def generators_used(self) -> list[Variable]:
        """The variables with a random number generator that has drawn since."""
        return [each.homes[0] for each in self._contents if each.is_generator and each.differs(exact=False)]

    def changed(self, exact: bool = False) -> list[Variable]:
        """Apart from generators. With `exact`, every value of a large array is compared."""
        written = [each for each in self._contents if not each.is_generator and each.differs(exact)]
        found = [*self._rebound(), *(home for each in written for home in each.homes)]
        return list(dict.fromkeys(found))

    def _rebound(self) -> list[Variable]:
        added = (each for space in self._reachable.namespaces for each in space.new_variables())
        return [
            *(each for each, value in self._values.items() if not _is_same(each.get(), value)),
            *filter(self._wanted, added),
        ]

    def restore(self, exact: bool = True, generators: bool = True) -> None:
        for variable in self._rebound():
            variable.set(self._values.get(variable, MISSING))
        for each in self._contents:
            if not each.is_generator:
                each.restore(exact)
        if generators:
            self.restore_generators()

    def restore_generators(self) -> None:
        for each in self._contents:
            if each.is_generator:
                each.restore(exact=False)

    def unchanged_entries(self, value: object) -> dict[Any, Any]:
        """Those of a dict that are as they were."""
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

    def __init__(self, value: Any, homes: list[Variable], restorable: bool) -> None:
        self.value, self.homes = value, homes
        self.is_generator = isinstance(value, GENERATORS)
        self._is_array = isinstance(value, Tensor | np.ndarray)
        self.saved: Any = None
        if self.is_generator:
            self.saved = _generator_state(value)
        elif not self._is_array:
            self.saved = entries_of(value) if isinstance(value, dict) else list(value)
        else:
            self._stamp = _stamp(value)
            if restorable and (isinstance(value, Tensor) or value.flags.writeable):
                with unobserved():
                    self.saved = value.detach().clone() if isinstance(value, Tensor) else value.copy()

    def differs(self, exact: bool) -> bool:
        value, saved = self.value, self.saved
        if self.is_generator:
            return pickle.dumps(_generator_state(value)) != pickle.dumps(saved)
        if self._is_array:
            is_compared = (
                exact and saved is not None and getattr(value, "layout", None) in (None, torch.strided)
            )
            return _stamp(value) != self._stamp or (is_compared and _bytes_of(value) != _bytes_of(saved))
        if not isinstance(value, dict):
            return len(value) != len(saved) or not all(map(operator.is_, value, saved))
        if dict.keys(value) != saved.keys():
            return True
        # The entries of a small dict are variables themselves.
        return len(saved) > MOST_ENTRIES and not all(map(operator.is_, dict.values(value), saved.values()))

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
            else:
                value.update(saved) if isinstance(value, set) else value.extend(saved)
        if self._is_array:
            self._stamp = _stamp(value)


def _generator_state(generator: Any) -> Any:
    with unobserved():
        return generator_state(generator)


def _stamp(array: Any) -> tuple[Any, ...]:
    """PyTorch counts the writes to a tensor, except those through `.data` or NumPy."""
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
    """Of everything that `value` holds, except tensors in the `skipped` storages."""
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
    skipped = MODULE_PLUMBING - {"_modules"} if isinstance(value, nn.Module) else ()
    return [part for name, part in getattr(value, "__dict__", {}).items() if name not in skipped]
