"""The infinite-width flow in two dimensions, on a grid and without particles.

Neurons that start with a² = ‖w‖² stay so and keep their signs, so the measure is two densities ρ± of mass
‖z‖² over the angle θ of w. With J± = ±g/2 + λ/2, the equation ∂ρ/∂t = −4Jρ + div(ρ∇J) on the sphere becomes

    ∂ρ±/∂t = −2(±g + λ)ρ± ± ∂(ρ±·∂g/∂θ)/∂θ,        f(x) = ½∫(ρ₊ − ρ₋)·σ(u(θ)·x) dθ.
"""

import math
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from widefed.errors import InputError
from widefed.wide.arrays import as_reals, require_non_negative
from widefed.wide.network import Network
from widefed.wide.risks import Risk

# In a step, mass crosses at most this share of a cell, and grows by at most the second share.
COURANT, MAX_GROWTH = 0.4, 0.01


@dataclass(frozen=True)
class CircleDensities:
    """An infinitely wide network on two inputs, as two densities on the circle.

    Args:
        densities: ρ₊ and then ρ₋ at the centres of equal cells, of the shape [2, cells].
    """

    densities: Tensor

    def __post_init__(self) -> None:
        object.__setattr__(self, "densities", as_reals(self.densities, "densities"))
        if self.densities.ndim != 2 or len(self.densities) != 2 or self.densities.shape[1] < 8:
            raise InputError(
                "densities should have shape [2, cells] with at least 8 cells, not "
                f"{list(self.densities.shape)}."
            )

    @classmethod
    def uniform(cls, cells: int = 512, device: torch.device | str = "cpu") -> Self:
        """The limit of `Network.random(m, 2)`."""
        return cls(torch.full((2, cells), 1 / (2 * math.pi), dtype=torch.float64, device=device))

    @property
    def cell(self) -> float:
        """The angle that one cell spans."""
        return 2 * math.pi / self.densities.shape[1]

    @property
    def angles(self) -> Tensor:
        """The angle θ of each cell's centre."""
        return (torch.arange(self.densities.shape[1]).to(self.densities) + 0.5) * self.cell

    @property
    def network(self) -> Network:
        """The function f as a network with a neuron for each cell, by the midpoint rule."""
        signed = (self.densities[0] - self.densities[1]) * self.cell / 2
        return Network(signed, torch.stack([self.angles.cos(), self.angles.sin()], 1), "sum")

    @torch.no_grad()
    def evolved(self, risk: Risk, time: float) -> Self:
        """The densities after following the flow for this time.

        The solver uses finite volumes with van Leer's limiter and Heun's steps. It is of second order, and
        keeps ρ ≥ 0.
        """
        require_non_negative(time, "time")
        current, remaining = self, time
        while remaining > 0:
            derivative, max_step = current._derivative(risk)
            step = min(remaining, max_step)
            euler = replace(current, densities=current.densities + step * derivative)
            heun = (current.densities + euler.densities + step * euler._derivative(risk)[0]) / 2
            current = replace(current, densities=heun)
            remaining -= step
        return current

    def _derivative(self, risk: Risk) -> tuple[Tensor, float]:
        """∂ρ/∂t, and the longest step that may be taken along it."""
        network, rho = self.network, self.densities
        values, gradients = risk.field(network, network.w)
        if values.ndim > 1 or not values.isfinite().all():
            raise InputError("The grid needs one finite risk, without an axis for repeats.")
        signs = rho.new_tensor([[1.0], [-1.0]])
        turning = -signs * (network.w[:, 0] * gradients[:, 1] - network.w[:, 1] * gradients[:, 0])
        speeds = (turning + turning.roll(-1, 1)) / 2  # At each cell's far edge.
        behind, ahead = rho - rho.roll(1, 1), rho.roll(-1, 1) - rho
        half_slopes = torch.where(behind * ahead > 0, behind * ahead / (behind + ahead), 0)
        fluxes = speeds * torch.where(speeds > 0, rho + half_slopes, (rho - half_slopes).roll(-1, 1))
        growth = -2 * (signs * values + risk.weight_decay)
        transport_rate = float(speeds.abs().max()) / (COURANT * self.cell)
        growth_rate = float(growth.abs().max()) / MAX_GROWTH
        # Near the optimum nothing moves, but the field responds to a change in ρ at a rate like the mass.
        max_step = 1 / max(transport_rate, growth_rate, 4 * float(rho.sum()) * self.cell, 1e-12)
        return growth * rho - (fluxes - fluxes.roll(1, 1)) / self.cell, max_step
