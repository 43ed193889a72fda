"""Seeded random layers and chains of operations against PyTorch. WIDEFED_FUZZ multiplies their number."""

import os
from random import Random

import pytest
import torch
from compiled import (
    Compiled,
    assert_matches,
    integers,
    needs_a_target,
    random,
    with_gradients,
    with_vectors_of,
)
from torch.nn import functional as F

from widefed.compiler.cpu.targets import AVX2, AVX512
from widefed.compiler.lowering import winograd

pytestmark = needs_a_target

SIZES = (1, 1, 2, 3, 4, 5, 7, 8, 9, 16, 17, 33)


def seeds(count):
    return pytest.mark.parametrize("seed", range(count * int(os.environ.get("WIDEFED_FUZZ", "1"))))


def check(seed, function, *inputs, **options):
    """The seeds take the precisions in turn, and the tiles of AVX-512 and of AVX2."""
    target = with_vectors_of(AVX2 if seed % 4 > 1 else AVX512)
    return assert_matches(
        function, *inputs, dtype=(torch.float64, torch.float32)[seed % 2], target=target, **options
    )


def laid_out(rng, *shape):
    """Random numbers, with their axes in memory in any order."""
    order = rng.choice([rng.sample(range(len(shape)), len(shape)), list(range(len(shape)))])
    numbers = random(*(shape[axis] for axis in order), seed=rng.randrange(1000))
    return numbers.permute([order.index(axis) for axis in range(len(shape))])


@seeds(40)
def test_convolutions(seed):
    rng = Random(seed)
    ndim, groups, transposed = (
        rng.choice([1, 2, 2, 2, 3]),
        rng.choice([1, 1, 1, 2, 3, 18]),
        rng.random() < 0.3,
    )
    inputs, outputs = (rng.choice([1, 1, 2] if groups > 3 else [1, 2, 3, 8, 17, 32]) for _ in range(2))
    taps, stride, padding, dilation = (
        [rng.choice(each) for _ in range(ndim)]
        for each in ([1, 2, 3, 3, 5], [1, 1, 2, 3], [0, 1, 3], [1, 1, 2, 3])
    )
    extra = [rng.randrange(max(pair)) * transposed for pair in zip(stride, dilation, strict=True)]
    least = [
        max(1, 1 + (2 * pad if transposed else gap * (k - 1) - 2 * pad))
        for k, pad, gap in zip(taps, padding, dilation, strict=True)
    ]
    size = [length + rng.choice([0, 1, 4, 15, 30][: 6 - ndim]) for length in least]
    channels = (groups * inputs, outputs) if transposed else (groups * outputs, inputs)
    check(
        seed,
        lambda x, w, b: torch.convolution(x, w, b, stride, padding, dilation, transposed, extra, groups),
        laid_out(rng, rng.choice([1, 2, 3]), groups * inputs, *size),
        laid_out(rng, *channels, *taps),
        random(groups * outputs),
    )


@seeds(4)
@pytest.mark.parametrize(("taps", "tile"), [(3, 2), (3, 4), (5, 2), (5, 4)])
def test_winograd(seed, taps, tile, monkeypatch):
    rng, by_images = Random(f"{seed} {taps} {tile}"), (seed + seed // 2) % 2
    monkeypatch.setattr(winograd, "tile_size", lambda *_: tile)
    monkeypatch.setattr(winograd, "BLOCK_ELEMENTS", 1)
    inputs, outputs = rng.choice([16, 19, 32]), rng.choice([16, 21] if by_images else [80, 128])
    size, padding = (
        [taps + (rng.randint(6, 12) if by_images else rng.randint(0, 3)) for _ in range(2)],
        rng.randrange(3),
    )
    images, filters = (
        laid_out(rng, 6 if by_images else 2, inputs, *size),
        laid_out(rng, outputs, inputs, taps, taps),
    )
    compiled = check(seed, lambda x, w: F.conv2d(x, w, padding=padding), images, filters)
    assert any(stage.loop and stage.loop.count > 1 for stage in compiled.program.stages)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("taps", "padding", "width"), [(4, 1, 6), (5, 2, 8), (5, 0, 8), (6, 2, 8), (7, 3, 8)]
)
def test_winograd_with_wider_filters(taps, padding, width, dtype):
    images, filters = random(3, 32, 13, 14), random(40, 32, taps, taps)
    compiled = assert_matches(lambda x, w: F.conv2d(x, w, padding=padding), images, filters, dtype=dtype)
    assert any(len(stage.targets) == width**2 for stage in compiled.program.stages)


@pytest.mark.parametrize(("taps", "most"), [(3, 1.5e-6), (5, 5e-6), (7, 5e-6)])
def test_winograd_in_float32_has_the_error_that_the_manual_states(taps, most):
    function = with_gradients(lambda x, w: F.conv2d(x, w, padding=taps // 2))
    inputs = random(4, 32, 16, 16).relu().float(), random(32, 32, taps, taps).float()
    exact = function(*(each.double() for each in inputs))
    for ours, theirs in zip(Compiled(function, inputs)(*inputs), exact, strict=True):
        assert (ours - theirs).norm() < most * theirs.norm()


@seeds(24)
def test_products(seed):
    rng = Random(seed)
    rows, columns = (rng.choice([*SIZES, 100, 128]) for _ in range(2))
    terms, leading = rng.choice([*SIZES, 130, 1601, 2048]), rng.choice([(), (), (3,)])
    left, right = laid_out(rng, *leading, rows, terms), laid_out(rng, *leading, terms, columns)
    finish = rng.choice([torch.clone, F.softsign, lambda y: y.mT.flip(-1) * 2, lambda y: y.sum(-2)])
    check(seed, lambda x, w, b: finish(x @ w / terms**0.5 + b), left, right, random(columns))


@seeds(24)
def test_poolings(seed):
    rng = Random(seed)
    taps, stride, dilation = ([rng.randint(1, most) for _ in range(2)] for most in (4, 3, 2))
    padding, ceil_mode, counts = (
        [rng.randint(0, k // 2) for k in taps],
        rng.random() < 0.4,
        rng.random() < 0.7,
    )
    size = [gap * (k - 1) + rng.choice(SIZES) for k, gap in zip(taps, dilation, strict=True)]

    def pooled(x):
        return [
            F.max_pool2d(x, taps, stride, padding, dilation, ceil_mode, return_indices=True),
            F.max_pool2d(x.relu(), taps, stride, padding, dilation, ceil_mode),
            F.avg_pool2d(x, taps, stride, padding, ceil_mode, counts),
        ]

    check(seed, pooled, laid_out(rng, rng.choice([1, 2]), rng.choice(SIZES), *size).round())


@seeds(18)
def test_norms(seed):
    rng = Random(seed)
    groups, size = rng.choice([1, 2, 5]), [rng.choice(SIZES) for _ in range(rng.randrange(3))]
    channels, affine = (
        groups * rng.choice([1, 4, 9] if size and max(size) > 3 else [4, 9]),
        rng.random() < 0.7,
    )
    x = laid_out(rng, rng.choice([4, 7]), channels, *size) + 3
    shape = [channels] if seed % 3 else x.shape[1 if not size or size[-1] < 4 else -1 :]
    mean, variance, training = random(channels), random(channels).exp(), rng.random() < 0.7

    def normalised(x, *parameters):
        if seed % 3 == 0:
            return F.layer_norm(x, shape, *parameters)
        if seed % 3 == 1:
            return F.group_norm(x, groups, *parameters)
        running = (None, None) if training else (mean.to(x), variance.to(x))
        return F.batch_norm(x, *running, *parameters, training=training)

    check(seed, normalised, x, *(random(*shape, seed=each) for each in range(2 * affine)))


def any_operation(rng, x, others):
    """Its choices depend on the shapes alone, so a chain can be run again."""
    axis = rng.randrange(x.ndim) - rng.choice([0, x.ndim])
    size, other = x.shape[axis], rng.choice([each for each in others if each.shape == x.shape])
    start, order = rng.randrange(size), rng.sample(range(x.ndim), x.ndim)
    factor = rng.choice([each for each in range(1, size + 1) if size % each == 0])
    indices, places = (integers(9, *shape, 3).sum(-1) % size for shape in ([rng.choice(SIZES)], x.shape))
    small = x.numel() < 2000
    operations = [
        lambda: x.permute(order),
        lambda: x.flip(axis),
        lambda: x.movedim(axis, 0)[start :: rng.choice([1, 1, 2, 3, 5])].movedim(0, axis),
        lambda: x.select(axis, start).unsqueeze(0),
        lambda: x.unflatten(axis, (factor, -1)) if x.ndim < 5 else x.flatten(1, 3),
        lambda: x.flatten(max(0, x.ndim - 2)),
        lambda: x.reshape(x.permute(order).shape),
        lambda: (
            x.unsqueeze(axis).expand(*[-1 if n > 1 else 3 for n in x.unsqueeze(axis).shape]) if small else x
        ),
        lambda: torch.cat([x, other.tanh()], axis) if small else x,
        lambda: x.roll(start, axis),
        lambda: F.pad(x, (rng.randrange(3), rng.randrange(3))),
        lambda: x.index_select(axis, indices) if small else x,
        lambda: x.gather(axis, places.narrow(axis, 0, factor)),
        lambda: x.scatter_add(axis, places, other) / size,
        lambda: x.index_add(axis, indices[:1].expand(size), other) / size,
        lambda: F.interpolate(x.flatten(0, -2)[None], rng.choice(SIZES), mode="linear") if x.ndim > 1 else x,
        lambda: x.atan2(other.tanh() + 2),  # PyTorch runs this.
        lambda: x.slice_scatter(other.narrow(axis, start, 1), axis, 0, 1),
        lambda: x * other.sigmoid() + 1,
        lambda: x - other.flip(axis),
        lambda: x + other.narrow(axis, start, 1),
        lambda: x + x.transpose(0, axis) if x.shape[0] == size else x.tanh(),
        lambda: torch.where(torch.arange(x.shape[-1]) % 3 == 0, x, 2 * other),
        lambda: F.silu(x),
        lambda: x - x.mean(axis, keepdim=True),
        lambda: x.mean(order[: rng.randint(1, 2)], keepdim=True),
        lambda: x.logsumexp(axis, keepdim=True),
        lambda: x.softmax(axis),
        lambda: x.cumsum(axis) / size if size < 40 else x,
        lambda: x @ other.mT / x.shape[-1] if x.ndim > 1 and x.shape[-2] < 40 and small else x,
    ]
    return rng.choice(operations)()


@seeds(48)
def test_chains(seed):
    """Some chains have gradients, and the others write to their inputs, as a model does to its buffers."""
    writes = seed % 3 == 0

    def chain(*inputs):
        rng, values = Random(seed), [each.clone() for each in inputs]
        for _ in range(rng.randint(3, 12)):
            values.append(any_operation(rng, rng.choice(values[-2:]), values))
        for each in inputs if writes else ():
            each.copy_(rng.choice([value for value in values if value.shape == each.shape]))
        return values[-2:]

    rng = Random(-seed)
    shape = [rng.choice(SIZES) for _ in range(rng.randint(1, 3))]
    check(seed, chain, laid_out(rng, *shape), laid_out(rng, *shape), gradients=not writes, calls_pytorch=None)
