"""The kernels' random numbers: their distributions, their independence, and the constants of a check."""

import itertools
import math

import pytest
import torch
from compiled import Compiled, assert_close, needs_a_target, random, with_gradients
from torch.nn import functional as F

from widefed.compiler.draws import constant_draws
from widefed.compiler.lowering.draws import CONSTANT_KEY

pytestmark = needs_a_target

COUNT = 1 << 16
LIKE = torch.full([COUNT], 0.3)
# Kolmogorov and Smirnov's statistic exceeds this with a chance of 10⁻⁴.
LARGEST_GAP = math.sqrt(math.log(2e4) / 2 / COUNT)


def normal(mean, deviation):
    return lambda x: torch.special.ndtr((x - mean) / deviation)


def among(low, high):
    return lambda x: (x - low + 1) / (high - low)


def two_valued(chance, value):
    return lambda x: torch.where((x - value).abs() < 1e-6, 1, torch.where(x == 0, 1 - chance, math.nan))


# Each with its distribution function.
IN_KERNELS = [
    (lambda x: torch.rand(COUNT), lambda x: x),
    (lambda x: torch.rand_like(x), lambda x: x),
    (lambda x: torch.empty_like(x).uniform_(-1, 3), lambda x: (x + 1) / 4),
    (lambda x: torch.randn(COUNT), normal(0, 1)),
    (lambda x: torch.randn_like(x, dtype=torch.float64), normal(0, 1)),
    (lambda x: torch.empty_like(x).normal_(2, 3), normal(2, 3)),
    (lambda x: torch.normal(x, 2), normal(0.3, 2)),
    (lambda x: torch.normal(1, 2, [COUNT]), normal(1, 2)),
    (lambda x: torch.randint(7, [COUNT]), among(0, 7)),
    (lambda x: torch.randint(-5, 50000, [COUNT]), among(-5, 50000)),
    (lambda x: torch.randint_like(x, 3), among(0, 3)),
    (lambda x: torch.bernoulli(x), two_valued(0.3, 1)),
    (lambda x: torch.empty_like(x).bernoulli_(x), two_valued(0.3, 1)),
    (lambda x: F.dropout(x, 0.25), two_valued(0.75, 0.4)),
    (lambda x: F.dropout2d(x.view(4, -1, 1, 1).expand(-1, -1, 2, 2), 0.5).mean((2, 3)), two_valued(0.5, 0.6)),
    (lambda x: torch.native_dropout(x, 0.25, True)[0], two_valued(0.75, 0.4)),
]
IN_PYTORCH = [
    (lambda x: torch.empty_like(x).exponential_(2), lambda x: 1 - (-2 * x).exp()),
    (lambda x: torch.normal(x, x), normal(0.3, 0.3)),
    (lambda x: torch.randint(1 << 40, [COUNT]), among(0, 1 << 40)),
    (lambda x: torch.multinomial(x[:5], COUNT, replacement=True), among(0, 5)),
    (lambda x: torch.randperm(COUNT), among(0, COUNT)),
    (lambda x: torch._sample_dirichlet(torch.ones_like(x).expand(2, -1).T.contiguous())[:, 0], lambda x: x),
]


@pytest.mark.parametrize("cases", [IN_KERNELS, IN_PYTORCH], ids=["kernels", "pytorch"])
def test_draws_follow_their_distributions_and_their_key(cases):
    def draw(x):
        return [function(x) for function, _ in cases]

    compiled, state = Compiled(draw, [LIKE]), torch.get_rng_state()
    assert compiled.calls_pytorch == (cases is IN_PYTORCH)
    first, second, again = (compiled(LIKE, key=key) for key in (1, 2, 1))
    assert torch.get_rng_state().equal(state)
    assert all(map(torch.equal, first, again))
    assert not any(map(torch.equal, first, second))
    for at, (numbers, (_, distribution)) in enumerate(zip(first, cases, strict=True)):
        values, counts = numbers.double().unique(return_counts=True)
        assert (counts.cumsum(0) / COUNT - distribution(values)).abs().max() < LARGEST_GAP, at
    with constant_draws():
        assert_close(compiled(LIKE, key=CONSTANT_KEY), draw(LIKE), torch.float32)


def test_draws_are_independent_across_layers_steps_clients_and_positions():
    compiled = Compiled(lambda x: [torch.rand(COUNT + 64) for _ in range(3)], [LIKE])
    keys = (12345 + step + (client << 32) for step, client in itertools.product(range(3), range(3)))
    tensors = [each for key in keys for each in compiled(LIKE, key=key)]
    rows = torch.stack([each[lag:][:COUNT] for each in tensors for lag in (0, 1, 2, 16, 64)]).double()
    correlations = rows.corrcoef().fill_diagonal_(0)
    assert correlations.abs().max() < 5 / math.sqrt(COUNT)
    cells = (16 * rows).long()
    for other in cells[1:]:  # χ² of the joint distribution, with 255 degrees of freedom.
        counts = torch.bincount(16 * cells[0] + other, minlength=256)
        assert abs((counts - COUNT / 256).square().sum() * 256 / COUNT - 255) < 5 * math.sqrt(2 * 255)


def test_every_permutation_is_equally_likely():
    compiled = Compiled(lambda x: [torch.stack([torch.randperm(4) for _ in range(24)])], [LIKE[:1]])
    drawn = torch.cat([compiled(LIKE[:1], key=key)[0] for key in range(1, 201)])
    distinct, counts = drawn.unique(dim=0, return_counts=True)
    assert distinct.tolist() == list(map(list, itertools.permutations(range(4))))
    assert (counts - 200).square().sum() / 200 < 57  # χ² with 23 degrees of freedom, at a chance of 10⁻⁴.
    with constant_draws():
        assert compiled(LIKE[:1], key=CONSTANT_KEY)[0][0].equal(torch.randperm(4))


def test_a_gradient_passes_where_dropout_kept_the_input():
    x = random(3, 20, 5, 6).contiguous(memory_format=torch.channels_last)
    outputs, gradient = Compiled(with_gradients(lambda x: F.dropout(x.mT, 0.5).mT), [x])(x)
    assert 0.4 < outputs.ne(0).double().mean() < 0.6
    assert gradient.ne(0).equal(outputs.ne(0))
