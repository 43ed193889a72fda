"""Lowering rules for random numbers. Each is a hash of a key and its position, so a kernel draws its own."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from widefed.compiler.draws import CONSTANT_DRAW
from widefed.compiler.graphs import Unsupported
from widefed.compiler.ir.expressions import dense_strides
from widefed.compiler.ir.program import Program
from widefed.compiler.ir.values import Value, apply, full, positions, where
from widefed.compiler.lowering.table import lowers
from widefed.compiler.torch_internals import aten

# With this key every draw is `CONSTANT_DRAW`, as under `constant_draws`.
CONSTANT_KEY = 0
BITS = 24


def _signed(number: int, bits: int) -> int:
    return (number + (1 << bits - 1)) % (1 << bits) - (1 << bits - 1)


def _mixed(key: Value) -> Any:
    """The finaliser of SplitMix64 (Steele, Lea and Flood 2014)."""
    key = (key ^ key >> 30) * _signed(0xBF58476D1CE4E5B9, 64)
    key = (key ^ key >> 27) * _signed(0x94D049BB133111EB, 64)
    return key ^ key >> 31


def uniform(program: Program, like: Value, dtype: torch.dtype) -> Any:
    """Multiples of 2⁻²⁴ in [0, 1), from Wellons' `lowbias32` hash, with half of the key in each round."""
    if program.key is None or like.size >= 1 << 31:
        raise Unsupported("the model draws random numbers where widefed's kernels have none")
    program.draws += 1
    key = program.stored(_mixed(_mixed(program.key) + _signed(program.draws * 0x9E3779B97F4A7C15, 64)))
    bits = positions(like.shape, dense_strides(like.shape, like.order()), torch.int32) + key.to(torch.int32)
    bits = (bits ^ bits >> 16) * 0x7FEB352D + (key >> 32).to(torch.int32)
    bits = (bits ^ bits >> 15) * _signed(0x846CA68B, 32)
    return (bits >> 32 - BITS).to(dtype) * 2.0**-BITS


def _normal(program: Program, like: Value, dtype: torch.dtype) -> Any:
    """Box and Muller's √(−2 ln u) cos(2πv)."""
    radius = (-2 * (1 - uniform(program, like, dtype)).log()).sqrt()
    return radius * apply("cos", uniform(program, like, dtype) * (2 * math.pi))


def _drawn(program: Program, value: Value) -> Value:
    assert program.key is not None
    return where(program.key.eq(CONSTANT_KEY), full((), CONSTANT_DRAW, value.dtype), value)


@lowers(aten.bernoulli.p, aten.bernoulli.Tensor, aten.bernoulli.default)
def _bernoulli(program: Program, like: Value, chance: Any = None, **_generator: Any) -> Value:
    hits = uniform(program, like, torch.float32) < (like if chance is None else chance)
    return _drawn(program, hits.to(like.dtype))


@lowers(aten.uniform.default, aten.rand_like.default)
def _uniform(program: Program, like: Value, low: float = 0, high: float = 1, **options: Any) -> Value:
    return _drawn(program, uniform(program, like, options.get("dtype") or like.dtype) * (high - low) + low)


@lowers(aten.normal_functional.default, aten.randn_like.default)
def _normal_like(
    program: Program, like: Value, mean: float = 0, deviation: float = 1, **options: Any
) -> Value:
    return _drawn(program, _normal(program, like, options.get("dtype") or like.dtype) * deviation + mean)


@lowers(aten.rand.default)
def _rand(program: Program, shape: Sequence[int], **options: Any) -> Value:
    return _uniform(program, full(shape, 0, torch.get_default_dtype()), **options)


@lowers(aten.randn.default)
def _randn(program: Program, shape: Sequence[int], **options: Any) -> Value:
    return _normal_like(program, full(shape, 0, torch.get_default_dtype()), **options)
