"""Products in bfloat16, against PyTorch's in float64."""

import pytest
import torch
from compiled import Compiled, random, with_gradients
from torch.nn import functional as F

from widefed.compiler.cpu.targets import AVX512_BF16, native_target

pytestmark = pytest.mark.skipif(native_target() != AVX512_BF16, reason="needs AVX-512 BF16")

ROUNDING = 2.0**-9


def errors(function, *inputs):
    """Of the result and of each gradient, relative to its norm."""
    function, single = with_gradients(function), [each.float() for each in inputs]
    ours = Compiled(function, single, uses_bfloat16=True)(*single)
    return [
        ((own - exact).norm() / exact.norm()).item()
        for own, exact in zip(ours, function(*inputs), strict=True)
    ]


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (F.linear, [(50, 70), (34, 70)]),
        (torch.bmm, [(2, 32, 36), (2, 36, 40)]),
        (lambda x, w: F.conv2d(x, w, stride=2, padding=1), [(4, 32, 9, 9), (48, 32, 3, 3)]),
        (lambda x, w: F.conv1d(x, w, padding=2), [(2, 34, 21), (32, 34, 5)]),
    ],
)
def test_the_error_is_that_of_rounding_both_factors(function, shapes):
    assert all(
        0.5 * ROUNDING < error < 1.5 * ROUNDING for error in errors(function, *(random(*s) for s in shapes))
    )


@pytest.mark.parametrize(
    "shapes",
    [[(4, 32, 16, 16), (32, 32, 3, 3)], [(16, 64, 4, 4), (64, 64, 3, 3)], [(4, 32, 14, 14), (64, 32, 5, 5)]],
)
def test_winograd_has_the_error_that_the_manual_states(shapes):
    found = errors(lambda x, w: F.conv2d(x, w, padding=1), *(random(*shape) for shape in shapes))
    assert all(ROUNDING < error < 0.015 for error in found)


def test_small_products_keep_full_precision():
    assert max(errors(F.linear, random(10, 70), random(20, 70))) < 1e-6
