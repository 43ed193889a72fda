"""Giving a pretrained vision model its images in the form that it was trained on."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from widefed.errors import InputError

# By default, images are enlarged by at most this factor, but to at least this side. Work grows with the area.
MAX_ENLARGEMENT, MIN_SIDE = 4, 64


@dataclass(frozen=True)
class ImageFormat:
    """A model was trained on (x − mean)/deviation, for x from 0 to 1. Each has a value for each channel."""

    side: int
    mean: tuple[float, ...]
    deviation: tuple[float, ...]
    has_fixed_side: bool  # Whether it has weights for each position.

    def default_side(self, shape: Sequence[int]) -> int:
        return (
            self.side
            if self.has_fixed_side
            else min(self.side, max(MIN_SIDE, MAX_ENLARGEMENT * max(shape[1:])))
        )

    def require_suited(self, model: str, shape: Sequence[int]) -> None:
        if len(shape) != 3 or shape[0] not in (1, len(self.mean)):
            channels = " or ".join(map(str, sorted({1, len(self.mean)})))
            raise InputError(
                f"{model} needs images of shape [channels, height, width] with {channels} channels, but an "
                f"example has shape {list(shape)}. Reshape the inputs, or use another model."
            )


@dataclass(frozen=True)
class PixelScale:
    """inputs × scale + shift runs from 0 for black to 1 for white. Both broadcast against an image."""

    scale: Any  # A number, or nested tuples of numbers.
    shift: Any


@dataclass(frozen=True)
class ImageConversion:
    """A forward pre-hook, so that the model keeps its class and its weights' names.

    Without `pixels`, real inputs count as normalised already. Images passed by keyword are left alone.
    """

    trained_on: ImageFormat
    side: int
    pixels: PixelScale | None
    keywords: dict[str, Any] = field(default_factory=dict)  # What the model needs to accept this side.

    def __call__(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        if not args:
            return args, kwargs
        images: Tensor = args[0]
        pixels = self.pixels
        if not images.is_floating_point():
            images, pixels = images.to(next(model.parameters()).dtype), PixelScale(1 / 255, 0.0)
        mean, deviation = self.trained_on.mean, self.trained_on.deviation
        if pixels:
            images = images * images.new_tensor(pixels.scale) + images.new_tensor(pixels.shift)
            images = (images - images.new_tensor(mean)[:, None, None]) / images.new_tensor(deviation)[
                :, None, None
            ]
        if images.shape[2:] != (self.side, self.side):
            shrinks = max(images.shape[2:]) > self.side
            images = F.interpolate(images, (self.side, self.side), mode="bilinear", antialias=shrinks)
        return (images.expand(-1, len(mean), -1, -1), *args[1:]), self.keywords | kwargs
