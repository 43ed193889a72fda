"""Images that are stored as bytes."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class ScaledPixels:
    """(x − mean)/deviation, by channel or for all. Unlike a function, it lets a kernel do the same."""

    dtype: torch.dtype
    mean: tuple[float, ...] = (0.0,)
    deviation: tuple[float, ...] = (1.0,)

    def __call__(self, images: Tensor, out: Tensor | None = None) -> Tensor:
        inputs = images.to(self.dtype) if out is None else out.copy_(images)
        mean, deviation = (inputs.new_tensor(each).view(-1, 1, 1) for each in (self.mean, self.deviation))
        return inputs.sub_(mean).div_(deviation)
