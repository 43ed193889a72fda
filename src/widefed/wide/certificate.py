"""How far a network can be from the best of any width, and the neuron that would take it nearer.

F is convex in the measure ρ on the sphere, so F − F* ≤ ∫J dρ + M·max(0, −min J), where M bounds the mass of
some minimiser. For a homogeneous activation, min J = λ/2 − ½·max|g(u)| over unit vectors u.
"""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from widefed.errors import InputError
from widefed.randomness import Purpose, stream
from widefed.wide.arrays import unit
from widefed.wide.network import Network, require_homogeneous
from widefed.wide.risks import Risk, TeacherRisk, broadcast_to_teachers

CIRCLE_POINTS, CUBE_EDGE_POINTS = 4096, 64
RANDOM_STARTS, MAX_NEURON_STARTS, ASCENT_STEPS = 32, 64, 60
# A negative potential smaller than this is rounding error.
DESCENT_TOLERANCE = 1e-9


@dataclass(frozen=True)
class Certificate:
    """What `certify` found. Each tensor has an entry for each repeat, and `print` gives it in words.

    Attributes:
        gap: The bound on F − F*. It is infinite if nothing bounds a minimiser's mass.
        rigorous: If false, the least potential was only searched for, and the gap is an estimate.
        least_potential: The least J that was found.
        neuron: The particle of length 1 at which it was found.
        network: The network that was certified.
        risk: The risk that it was certified on.
        assumed_mass: The caller's value of M, if the bound depends on it.
    """

    gap: Tensor
    rigorous: bool
    least_potential: Tensor
    neuron: Tensor
    network: Network = field(repr=False)
    risk: Risk = field(repr=False)
    assumed_mass: float | None = None

    @property
    def can_descend(self) -> Tensor:
        """Whether adding `neuron` lowers the risk."""
        return self.least_potential < -DESCENT_TOLERANCE

    def __str__(self) -> str:
        kind = "at most" if self.rigorous else "estimated, not proved, to be at most"
        scope = " in every repeat" if self.gap.ndim else ""
        text = f"The gap to the global optimum is {kind} {float(self.gap.max()):.3g}{scope}."
        if self.least_potential.isnan().any():
            text = "Nothing can be certified, because the network or its data are not finite."
        elif self.gap.isinf().any():
            text = (
                "Nothing bounds a minimiser's mass, so the gap is unbounded. Give mass=, or use weight decay."
            )
        elif self.assumed_mass:
            text += f" That holds only if some minimiser's mass is at most {self.assumed_mass:g}."
        if self.can_descend.any():
            text += " A new neuron would lower the risk: escape() adds it."
        return text

    @torch.no_grad()
    def escape(self) -> Network:
        """Add `neuron`, with the mass that lowers the risk most. The other neurons' output is unchanged."""
        network = self.network
        wider = network.with_particles(torch.cat([network.particles, self.neuron[..., None, :]], -2))
        kept = network.particles * math.sqrt(network.scale / wider.scale)

        def with_mass(mass: Tensor) -> Network:
            added = (mass / wider.scale).sqrt()[..., None] * self.neuron
            return wider.with_particles(torch.cat([kept, added[..., None, :]], -2))

        # F is convex in the new neuron's mass, so a coarse search that is then refined finds its minimum.
        descent = -self.least_potential.clamp(max=0)
        candidates = torch.stack(
            [torch.zeros_like(descent), *(descent * 2.0**power for power in range(-12, 13))]
        )
        for _ in range(2):
            risks = torch.stack([self.risk(with_mass(mass).to(torch.float64)) for mass in candidates])
            best = candidates.gather(0, risks.argmin(0, keepdim=True))[0]
            candidates = torch.stack([best * 2 ** (power / 8) for power in range(-8, 9)])
        return with_mass(best)


@torch.no_grad()
def certify(network: Network, risk: Risk, *, mass: float | None = None, seed: int = 0) -> Certificate:
    """Bound the gap F − F* between a network's risk and the least risk at any width.

    The bound is rigorous if w has at most 3 coordinates and the risk is not sampled.

    Args:
        network: A network with a homogeneous activation.
        risk: The risk F.
        mass: A bound M on the mass of some minimiser. By default, or if that is less, M is the teacher's
            mass 2Σ|a*|‖w*‖, or 2F/λ under weight decay.
        seed: The seed of the search, where it is random.

    Example:
        >>> from widefed import wide
        >>> risk = wide.TeacherRisk(wide.Network.random(2, dim=2, scaling="sum"))
        >>> student = wide.Network.random(3, dim=2)
        >>> certificate = wide.certify(student, risk)
        >>> certificate.rigorous, bool(risk(certificate.escape()) < risk(student))
        (True, True)
    """
    require_homogeneous(network, "The certificate")
    if risk.weight_decay and network.scaling == "lazy":
        raise InputError(
            "Under lazy scaling the penalty changes with the width, so there is no one optimum to certify."
        )
    if mass is not None and not mass > 0:
        raise InputError(f"mass should be above 0 (got {mass}).")
    network = broadcast_to_teachers(risk, network)
    precise = network.to(torch.float64)
    value, steepness = risk(precise), risk.steepness(precise)
    starts, radius = _search_starts(precise, risk, seed)
    heights, direction = _maximise_field(precise, risk, starts.expand(*value.shape, -1, -1))
    rigorous = radius is not None and steepness is not None
    highest = heights.abs() + (radius * steepness if radius is not None and steepness is not None else 0)
    shortfall = (highest / 2 - risk.weight_decay / 2).clamp(min=0)
    integral = precise.scale * risk.potential(precise).sum(-1)
    gap = integral + torch.where(shortfall > 0, _mass_bound(risk, value, mass) * shortfall, 0)
    neuron = torch.cat([-heights.sign()[..., None], direction], -1) / math.sqrt(2)
    least = risk.weight_decay / 2 - heights.abs() / 2
    gap = gap.clamp(min=0).where(~gap.isnan(), math.inf)
    assumed = mass if mass is not None and (mass < _mass_bound(risk, value, None)).any() else None
    return Certificate(gap, rigorous, least.to(network.w), neuron.to(network.w), network, risk, assumed)


def _mass_bound(risk: Risk, value: Tensor, given: float | None) -> Tensor:
    mass = torch.full_like(value, math.inf if given is None else given)
    if isinstance(risk, TeacherRisk):
        teacher = risk.teacher
        mass = mass.minimum(2 * teacher.scale * (teacher.a.abs() * teacher.w.norm(dim=-1)).sum(-1).to(mass))
    return mass.minimum(2 * value / risk.weight_decay) if risk.weight_decay else mass


def _search_starts(network: Network, risk: Risk, seed: int) -> tuple[Tensor, float | None]:
    """Unit vectors to search from. If they are a grid, also the largest distance of any other from them."""
    like, size = network.w, network.w.shape[-1]
    if size == 1:
        return like.new_tensor([[1.0], [-1.0]]), 0.0
    if size == 2:
        angles = torch.arange(CIRCLE_POINTS).to(like) * 2 * math.pi / CIRCLE_POINTS
        return torch.stack([angles.cos(), angles.sin()], 1), math.pi / CIRCLE_POINTS
    if size == 3:
        # These are the centres of a cube's cells. Projecting them onto the sphere increases no distance.
        along = (2 * torch.arange(CUBE_EDGE_POINTS).to(like) + 1) / CUBE_EDGE_POINTS - 1
        faces = torch.cartesian_prod(like.new_tensor([-1, 1]), along, along)
        return unit(torch.cat([faces.roll(axis, 1) for axis in range(3)])), math.sqrt(2) / CUBE_EDGE_POINTS
    drawn = torch.from_numpy(stream(seed, Purpose.MEASURING).standard_normal((RANDOM_STARTS, size))).to(like)
    sets = [drawn, network.w, *([risk.teacher.w.to(like)] if isinstance(risk, TeacherRisk) else [])]
    repeats = torch.broadcast_shapes(*(each.shape[:-2] for each in sets))
    starts = [each[..., :MAX_NEURON_STARTS, :].expand(*repeats, -1, -1) for each in sets]
    return unit(torch.cat(starts, -2)), None


def _maximise_field(network: Network, risk: Risk, starts: Tensor) -> tuple[Tensor, Tensor]:
    """The g of largest magnitude that ascent along the sphere finds from the best starts, and where."""

    def best(values: Tensor, points: Tensor, count: int) -> Tensor:
        chosen = values.abs().topk(min(count, values.shape[-1])).indices
        return points.gather(-2, chosen[..., None].expand(*chosen.shape, points.shape[-1]))

    points = best(risk.field(network, starts)[0], starts, RANDOM_STARTS + 2 * MAX_NEURON_STARTS)
    values, gradients = risk.field(network, points)
    step_sizes = torch.full_like(values, 0.3)
    for _ in range(ASCENT_STEPS):
        uphill = values.sign()[..., None] * unit(gradients - values[..., None] * points)
        moved = unit(points + step_sizes[..., None] * uphill)
        new_values, new_gradients = risk.field(network, moved)
        higher = new_values.abs() > values.abs()
        values, step_sizes = new_values.where(higher, values), step_sizes * torch.where(higher, 1.3, 0.4)
        points = moved.where(higher[..., None], points)
        gradients = new_gradients.where(higher[..., None], gradients)
    largest = values.gather(-1, values.abs().argmax(-1, keepdim=True))[..., 0]
    return largest, best(values, points, 1)[..., 0, :]
