"""The convolutions and poolings that widefed's own kernels serve, read from an operation's arguments."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

Pair = tuple[int, int]

# From here on convolutions are left to oneDNN and cuDNN, whose vectors and tiles lie along the channels.
MANY_CHANNELS = 16


def _pair(values: Sequence[int]) -> Pair:
    """PyTorch lets one number stand for both axes."""
    return values[0], values[-1]


class Sliding(NamedTuple):
    """How a filter moves down and across an image."""

    stride: Pair
    padding: Pair
    dilation: Pair

    def output_size(self, image: Sequence[int], taps: Sequence[int]) -> list[int]:
        return [
            (length + 2 * pad - gap * (count - 1) - 1) // step + 1
            for length, count, step, pad, gap in zip(image, taps, *self, strict=True)
        ]


def plain_convolution(images: Tensor, options: Sequence[Any]) -> Sliding | None:
    """For a stack's 2-D convolution that is neither transposed nor grouped."""
    stride, padding, dilation, transposed, _, groups = options
    if images.ndim != 5 or transposed or groups != 1:
        return None
    return Sliding(_pair(stride), _pair(padding), _pair(dilation))


def tiling_window(
    images: Tensor,
    window: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    round_up: bool = False,
) -> Pair | None:
    """For a stack's 2-D pooling whose windows lie edge to edge."""
    spaced = _pair(stride or window) != _pair(window) or any(padding) or max(dilation) > 1
    return None if spaced or round_up or images.ndim != 5 else _pair(window)
