"""Client-level differential privacy by the Gaussian mechanism. McMahan et al. 2018."""

from dataclasses import dataclass
from decimal import ROUND_CEILING, Context
from typing import Annotated, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from widefed.errors import InputError
from widefed.parts import NonNegative, Part, Positive, by_name


@dataclass(frozen=True)
class Gaussian(Part):
    """(Σ_k Δ_k·min(1, C/‖Δ_k‖) + zC·N(0, I))/(qK), over a Poisson cohort at rate q of K clients.

    C is `clip` and z is `noise`. With `epsilon` alone, z is chosen to spend it. With both, it is a limit.
    """

    name = "gaussian"
    noise: NonNegative | None = None
    epsilon: Positive | None = None
    clip: Positive = 1.0
    delta: Annotated[Positive, Field(lt=1)] = 1e-5
    accountant: Literal["rdp", "pld"] = "rdp"
    seeded: bool = False

    def __post_init__(self) -> None:
        if self.noise is None and self.epsilon is None:
            raise InputError(
                "give the noise or a target epsilon, as in gaussian:noise=1.1 or gaussian:epsilon=8"
            )

    def clipped(self, updates: Tensor) -> Tensor:
        # In float64, where neither the norm of a huge float32 update nor its inverse loses digits.
        norms: Tensor = torch.linalg.vector_norm(updates, dim=-1, keepdim=True, dtype=torch.float64)
        return (updates * norms.reciprocal_().mul_(self.clip).clamp_(max=1)).to(updates.dtype)

    def noisy_mean(self, total: Tensor, expected_cohort: int, stream: np.random.Generator) -> Tensor:
        """`total` is the sum of the clipped updates, however many there were."""
        assert self.noise is not None
        noise = torch.from_numpy(stream.normal(0, self.noise * self.clip, len(total))).to(total.device)
        return ((total + noise) / expected_cohort).to(total.dtype)


MECHANISMS = by_name(Gaussian)


def rounded_up(value: float) -> float:
    """To four digits. Neither ε nor the noise may be stated as less than it is."""
    return float(Context(4, ROUND_CEILING).create_decimal(str(value)))
