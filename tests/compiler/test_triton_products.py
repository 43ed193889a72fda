"""The Triton kernels for small products and convolutions, against PyTorch on one client at a time."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from widefed.algorithms.optimizers import Product, add_scaled
from widefed.compiler.ops import linear_relu, matmul_relu_backward

aten = torch.ops.aten

clients = st.integers(1, 3)
few = settings(max_examples=8)


def pairs(low, high):
    return st.lists(st.integers(low, high), min_size=2, max_size=2)


class Kernels:
    def __init__(self, rules):
        self.rules, self.dtype = rules, torch.float32
        self.device = "cuda" if torch.cuda.is_available() else "cpu"

    def random(self, *shape):
        generator = torch.Generator().manual_seed(hash(shape) % 1000)
        return torch.randn(shape, generator=generator).to(self.device, self.dtype)

    def assert_matches(self, op, *arguments):
        results = self.rules[op](*arguments)
        assert results is not NotImplemented
        for client in range(len(arguments[0])):
            own = [exact(each[client]) if isinstance(each, torch.Tensor) else each for each in arguments]
            for ours, theirs in zip(as_tuple(results), as_tuple(op(*own)), strict=True):
                self.assert_close(ours[client], theirs)

    def assert_close(self, ours, theirs):
        error = 100 * torch.finfo(self.dtype).eps * max(1, theirs.nan_to_num(0, 0, 0).abs().max().item())
        torch.testing.assert_close(exact(ours), theirs, rtol=0, atol=error, equal_nan=True)


def exact(tensor):
    return tensor.cpu().double() if tensor.is_floating_point() else tensor.cpu()


def as_tuple(results):
    return (results,) if isinstance(results, torch.Tensor) else results


@pytest.fixture(scope="module")
def kernels():
    return Kernels(pytest.importorskip("widefed.compiler.gpu.rules").RULES)


@few
@given(clients, st.integers(1, 32), st.integers(1, 150), st.integers(1, 90), st.booleans())
def test_dense_layers(kernels, count, rows, inner, columns, transposed):
    inputs, bias = kernels.random(count, rows, inner), kernels.random(count, columns)
    weights = (
        kernels.random(count, columns, inner).mT if transposed else kernels.random(count, inner, columns)
    )
    inputs[0, 0, 0] = torch.nan
    kernels.assert_matches(aten.addmm.default, bias, inputs, weights)
    kernels.assert_matches(linear_relu, bias, inputs, weights)
    kernels.assert_matches(matmul_relu_backward, inputs, weights, kernels.random(count, rows, columns).relu())


@few
@given(clients, st.integers(1, 32), st.integers(1, 70), st.integers(1, 150))
def test_an_update_changes_its_own_slots_alone(kernels, count, rows, outputs, inputs):
    stack, scales = kernels.random(count + 2, outputs, inputs), kernels.random(count)
    left, right = kernels.random(count, rows, outputs).mT, kernels.random(count, rows, inputs)
    expected = exact(stack).clone()
    expected[1:-1] += exact(scales)[:, None, None] * (exact(left) @ exact(right))
    expected[1:-1] += exact(scales)[:, None, None] * exact(dense := kernels.random(count, outputs, inputs))
    for term in (Product(left, right), dense):
        kernels.rules[add_scaled](stack[1:-1], term, scales)
    kernels.assert_close(stack, expected)


@few
@given(
    clients,
    pairs(1, 7),
    st.integers(1, 5),
    st.integers(1, 5),
    pairs(1, 4),
    pairs(0, 2),
    pairs(1, 2),
    pairs(1, 3),
)
def test_convolutions(kernels, count, channels, height, width, taps, padding, dilation, stride):
    size = [
        length + gap * (tap - 1) for length, gap, tap in zip((height, width), dilation, taps, strict=True)
    ]
    images = kernels.random(count, 2, channels[0], *size)
    filters, bias = kernels.random(count, channels[1], channels[0], *taps), kernels.random(count, channels[1])
    options = stride, padding, dilation, False, [0, 0], 1
    kernels.assert_matches(aten.convolution.default, images, filters, bias, *options)
    gradient = kernels.random(count, *aten.convolution(images[0], filters[0], None, *options).shape)
    kernels.assert_matches(
        aten.convolution_backward.default, gradient, images, filters, [channels[1]], *options, [True] * 3
    )


def test_a_filter_gradient_whose_blocks_each_sum_many_pixels(kernels, monkeypatch):
    monkeypatch.setattr("widefed.compiler.gpu.convolution.BLOCKS_WANTED", 2)
    images, filters = kernels.random(1, 2, 2, 7, 46), kernels.random(1, 3, 2, 3, 3)
    gradient, options = kernels.random(1, 2, 3, 5, 44), ([1, 1], [0, 0], [1, 1], False, [0, 0], 1)
    kernels.assert_matches(
        aten.convolution_backward.default, gradient, images, filters, [3], *options, [True] * 3
    )


@pytest.mark.parametrize(("inputs", "outputs"), [(16, 4), (4, 16)])
def test_convolutions_of_16_channels_are_left_to_the_libraries(kernels, inputs, outputs):
    images, filters = kernels.random(1, 1, inputs, 2, 2), kernels.random(1, outputs, inputs, 1, 1)
    gradient, options = kernels.random(1, 1, outputs, 2, 2), ([1, 1], [0, 0], [1, 1], False, [0, 0], 1)
    forward, backward = (kernels.rules[op.default] for op in (aten.convolution, aten.convolution_backward))
    assert forward(images, filters, None, *options) is NotImplemented
    assert backward(gradient, images, filters, None, *options, [True] * 3) is NotImplemented


def test_an_axis_of_one_may_have_any_stride(kernels):
    one = kernels.random(1).as_strided((1,) * 5, (0,) * 5)
    options = [1], [1, 1], [0, 0], [1, 1], False, [0, 0], 1, [True] * 3
    kernels.assert_matches(aten.convolution_backward.default, one, one, one.clone(), *options)
