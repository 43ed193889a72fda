"""The random number generators that a user's Dataset can draw from."""

import functools
import gc
import pickle
import random
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

from widefed.data.byte_list import ByteList
from widefed.randomness import (
    Purpose,
    fork_global_rngs,
    generator_state,
    seed_global_rngs,
    set_generator_state,
    stream,
)

CPU = torch.device("cpu")
GENERATORS = (random.Random, np.random.RandomState, np.random.BitGenerator, torch.Generator)
# A longer list in a Dataset holds its examples, not its transforms.
MAX_SEARCH_LENGTH = 100
MAX_SEARCH_DEPTH = 16
STATES_PER_ANCHOR = 64
READING_METHODS = ("__getitem__", "__iter__", "__call__", "forward")


class Generators:
    """The global generators of Python, NumPy and PyTorch, and those that the Dataset holds itself."""

    def __init__(self, dataset: object) -> None:
        self._own = _generators_in(dataset)

    @contextmanager
    def keyed(self, seed: int, purpose: Purpose, *key: int) -> Iterator[None]:
        """Seed all the generators, and restore their states afterwards."""
        with fork_global_rngs(CPU), self.own_keyed(seed, purpose, *key):
            seed_global_rngs(CPU, seed, purpose, *key)
            yield

    @contextmanager
    def own_keyed(self, seed: int, purpose: Purpose, *key: int) -> Iterator[None]:
        states = [generator_state(generator) for generator in self._own]
        try:
            for position, generator in enumerate(self._own):
                _seed(generator, int(stream(seed, purpose, *key, position).integers(2**32)))
            yield
        finally:
            for generator, state in zip(self._own, states, strict=True):
                set_generator_state(generator, state)

    def snapshot(self) -> bytes:
        """A value that changes whenever any of the generators draws."""
        own = map(generator_state, (torch.default_generator, *self._own))
        return pickle.dumps([random.getstate(), np.random.get_state(), *own])

    def restore(self, snapshot: bytes) -> None:
        python, numpy, *states = pickle.loads(snapshot)  # This process made it.
        random.setstate(python)
        np.random.set_state(numpy)
        for generator, state in zip((torch.default_generator, *self._own), states, strict=True):
            set_generator_state(generator, state)


class Snapshots:
    """A list of snapshots. They differ little, so each is compressed against a recent one, its anchor."""

    def __init__(self) -> None:
        self._anchors, self._compressed = ByteList(), ByteList()
        self._anchor = b""
        self._anchor_of: list[int] = []

    def append(self, snapshot: bytes) -> None:
        if snapshot != self._anchor and len(self._compressed) % STATES_PER_ANCHOR == 0:
            self._anchor = snapshot
            self._anchors.append(snapshot)
        self._anchor_of.append(len(self._anchors) - 1)
        if snapshot == self._anchor:
            self._compressed.append(b"")
        else:
            compressor = zlib.compressobj(1, zdict=self._anchor)
            self._compressed.append(compressor.compress(snapshot) + compressor.flush())

    def __getitem__(self, index: int) -> bytes:
        anchor, compressed = self._anchors[self._anchor_of[index]], self._compressed[index]
        return zlib.decompressobj(zdict=anchor).decompress(compressed) if compressed else anchor


def _generators_in(dataset: object) -> list[Any]:
    """The generators that a Dataset's attributes and transforms hold, without the global ones."""
    shared = [each.__self__ for each in (random.random, np.random.rand)]  # type: ignore[attr-defined]
    seen = {id(each): each for each in (*shared, torch.default_generator)}
    found, level = [], [dataset]
    for _ in range(MAX_SEARCH_DEPTH):
        new = {id(each): each for each in level if id(each) not in seen}
        seen |= new
        found += [each for each in new.values() if isinstance(each, GENERATORS)]
        level = [part for each in new.values() for part in _parts(each)]
    return [each for each in found if not isinstance(each, random.SystemRandom)]


def _parts(value: Any) -> list[Any]:
    if isinstance(value, (type, ModuleType, *GENERATORS)):
        return []
    if isinstance(value, np.random.Generator):
        return [value.bit_generator]
    if isinstance(value, list | tuple | dict):
        parts = value.values() if isinstance(value, dict) else value
        return list(parts) if len(value) <= MAX_SEARCH_LENGTH else []
    if isinstance(value, MethodType | BuiltinMethodType):
        return [value.__self__]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, FunctionType):
        named = map(value.__globals__.get, value.__code__.co_names)
        in_globals = [each for each in named if isinstance(each, (np.random.Generator, *GENERATORS))]
        return [*gc.get_referents(*value.__closure__ or ()), *in_globals]
    if not hasattr(value, "__dict__"):
        return []
    methods = [vars(kind).get(name) for kind in type(value).__mro__ for name in READING_METHODS]
    return [*vars(value).values(), *methods]


def _seed(generator: Any, seed: int) -> None:
    if isinstance(generator, np.random.BitGenerator):
        generator.state = type(generator)(seed).state
    elif isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    else:
        generator.seed(seed)
