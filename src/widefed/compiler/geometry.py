"""The geometry of the convolutions that widefed's kernels support, from their arguments."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

Pair = tuple[int, int]

# With this many channels, convolutions are left to oneDNN and cuDNN, which vectorise along the channels.
MANY_CHANNELS = 16


def _pair(values: Sequence[int]) -> Pair:
    """PyTorch lets one number stand for both axes."""
    return values[0], values[-1]


class ConvGeometry(NamedTuple):
    stride: Pair
    padding: Pair
    dilation: Pair

    def output_size(self, image_size: Sequence[int], filter_size: Sequence[int]) -> list[int]:
        return [
            (length + 2 * padding - dilation * (taps - 1) - 1) // stride + 1
            for length, taps, stride, padding, dilation in zip(image_size, filter_size, *self, strict=True)
        ]


def conv_geometry(images: Tensor, options: Sequence[Any]) -> ConvGeometry | None:
    """None unless this is a stack's 2-D convolution that is neither transposed nor grouped."""
    stride, padding, dilation, transposed, _, groups = options
    if images.ndim != 5 or transposed or groups != 1:
        return None
    return ConvGeometry(_pair(stride), _pair(padding), _pair(dilation))
