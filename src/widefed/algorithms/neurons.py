"""Aggregating two-layer networks as sets of neurons, whose order means nothing.

A network is a matrix with a row for each neuron: its outgoing weights a, and then its incoming weights w.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal, Self

import numpy as np
import torch
from torch import Tensor

from widefed.algorithms.aggregation import Accumulator, AggregationContext, Aggregator, WeightedMean
from widefed.algorithms.requirements import Breaks, Property, Requirement
from widefed.randomness import Purpose, stream

MAX_MATCHINGS = 20


def mixture(networks: Tensor, shares: Tensor) -> Tensor:
    """The union of [K, m, ·] neurons, each times √p_k, which computes the mean of the networks' sums.

    Neuron i of every network comes before neuron i + 1 of any.
    """
    return (networks * shares.sqrt()[:, None, None]).transpose(0, 1).flatten(0, 1)


def resampled(
    neurons: Tensor, outputs: int, width: int, stream: np.random.Generator, independently: bool = False
) -> Tensor:
    """Draw `width` neurons with chances π ∝ ‖a‖‖w‖, and scale each by 1/√(width·π). Their sum is unbiased.

    Unless `independently`, the draws are stratified: the cumulative mass is cut into `width` equal strata,
    and draw j is at (j + u_j)/width. In every order of the neurons that errs no more than independent draws,
    and it errs less where neighbours in the list are alike.
    """
    sizes = (
        (neurons[:, :outputs].double().norm(dim=1) * neurons[:, outputs:].double().norm(dim=1)).cpu().numpy()
    )
    if not 0 < sizes.sum() < np.inf:
        sizes = np.ones_like(sizes)
    # Each stratum has its own u. A shared one would pick the same place in every period of a periodic order.
    uniforms = stream.random(width)
    points = uniforms if independently else (np.arange(width) + uniforms) / width
    ends = sizes.cumsum()
    chosen = np.searchsorted(ends, points * ends[-1], "right").clip(max=np.flatnonzero(sizes)[-1])
    factors = torch.from_numpy(np.sqrt(ends[-1] / (width * sizes[chosen]))).to(neurons)
    return neurons[chosen] * factors[:, None]


def barycentre(networks: Tensor, shares: Tensor) -> Tensor:
    """A local minimum of Σp_k·W₂²(·, μ_k): match each one's neurons to the last mean, average, and repeat.

    It starts from the network with the largest share, and keeps that one's order.
    """
    from scipy.optimize import linear_sum_assignment  # It is slow to import.

    centre, matchings = networks[shares.argmax()], None
    for _ in range(MAX_MATCHINGS):
        # Each neuron's own length is paid whatever its partner, so only the inner products count.
        fresh = np.stack(
            [
                linear_sum_assignment((centre.double() @ each.double().T).cpu(), maximize=True)[1]
                for each in networks
            ]
        )
        if matchings is not None and (fresh == matchings).all():
            break
        matchings = fresh
        centre = torch.tensordot(
            shares, torch.stack([each[order] for each, order in zip(networks, fresh, strict=True)]), 1
        )
    return centre


@dataclass(frozen=True)
class TwoLayers:
    """Flat weights that hold [m, d], perhaps [m], then [outputs, m], and perhaps [outputs]."""

    width: int
    inputs: int
    outputs: int
    has_bias: bool

    @classmethod
    def of(cls, shapes: Sequence[Sequence[int]]) -> Self | None:
        matrices = [shape for shape in shapes if len(shape) == 2]
        if len(matrices) != 2:
            return None
        (width, inputs), (outputs, _) = matrices
        listed = [tuple(shape) for shape in shapes]
        for has_bias in (True, False):
            expected = [(width, inputs), *([(width,)] if has_bias else []), (outputs, width)]
            if listed in (expected, [*expected, (outputs,)]):
                return cls(width, inputs, outputs, has_bias)
        return None

    def split(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        """From [..., weights] to the neurons, and the output's bias, which may be empty."""
        sizes = [self.width * count for count in (self.inputs, self.has_bias, self.outputs)]
        incoming, bias, outgoing, rest = weights.split([*sizes, weights.shape[-1] - sum(sizes)], -1)
        lead = (*weights.shape[:-1], self.width)
        columns = [
            outgoing.unflatten(-1, (self.outputs, self.width)).mT,
            incoming.reshape(*lead, self.inputs),
            bias.reshape(*lead, int(self.has_bias)),
        ]
        return torch.cat(columns, -1), rest

    def join(self, neurons: Tensor, rest: Tensor) -> Tensor:
        outgoing, incoming, bias = neurons.split([self.outputs, self.inputs, int(self.has_bias)], -1)
        return torch.cat([incoming.flatten(), bias.flatten(), outgoing.T.flatten(), rest])


@dataclass(frozen=True)
class ByNeurons(Aggregator):
    needs_homogeneity: ClassVar[bool] = False

    def combine(self, networks: Tensor, shares: Tensor, outputs: int, stream: np.random.Generator) -> Tensor:
        """From [K, m, ·] to [m, ·]."""
        raise NotImplementedError

    def requirements(self) -> Iterator[Requirement]:
        yield from super().requirements()
        yield Breaks(Property.NEURON_ORDER, f"{self.name} reorders the neurons")

    def accumulator(self, like: Tensor, context: AggregationContext) -> Accumulator:
        return _Networks(self, context)

    def buffer_accumulator(self, like: Tensor) -> Accumulator:
        return WeightedMean(like)


class _Networks:
    """It combines the networks that the updates lead to, and returns the result as an update."""

    def __init__(self, rule: ByNeurons, context: AggregationContext) -> None:
        self._rule, self._context = rule, context
        self._clients: dict[int, tuple[Tensor, Tensor]] = {}

    def add(self, stack: Tensor, shares: Tensor, clients: Sequence[int]) -> None:
        self._clients.update(
            zip(clients, zip(stack + self._context.weights, shares, strict=True), strict=True)
        )

    def result(self) -> Tensor:
        weights, shares = (
            torch.stack(each) for each in zip(*(self._clients[k] for k in sorted(self._clients)), strict=True)
        )
        layers, shares = TwoLayers.of(self._context.shapes), shares / shares.sum()
        assert layers is not None
        networks, rests = layers.split(weights)
        rng = stream(self._context.seed, Purpose.RESAMPLING, self._context.round_number)
        neurons = self._rule.combine(networks, shares, layers.outputs, rng)
        return layers.join(neurons, shares @ rests) - self._context.weights


@dataclass(frozen=True)
class Mixture(ByNeurons):
    """The mean of the clients' functions, resampled to the width."""

    name = "mixture"
    needs_homogeneity = True
    draws: Literal["even", "independent"] = "even"

    def combine(self, networks: Tensor, shares: Tensor, outputs: int, stream: np.random.Generator) -> Tensor:
        return resampled(
            mixture(networks, shares), outputs, networks.shape[1], stream, self.draws == "independent"
        )


@dataclass(frozen=True)
class Barycentre(ByNeurons):
    name = "barycentre"

    def combine(self, networks: Tensor, shares: Tensor, outputs: int, stream: np.random.Generator) -> Tensor:
        return barycentre(networks, shares)
