"""Federating networks as measures: three ways to aggregate, and two limits that can be solved exactly.

Clients are a list of (x, y). Each takes `local_steps` full-batch steps on the loss ½(f − y)², and all take
part in every round, weighted by their rows unless `weights` are given.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from widefed import memory
from widefed.algorithms import neurons
from widefed.errors import InputError, unknown
from widefed.randomness import Purpose, stream
from widefed.wide.arrays import as_count, as_reals, require_non_negative
from widefed.wide.kernels import tangent_kernel
from widefed.wide.network import Network, require_homogeneous

Clients = Sequence[tuple[Any, Any]]


def _shares(weights: Any, count: int, like: Tensor) -> Tensor:
    shares = like.new_ones(count) if weights is None else as_reals(weights, "weights", like)
    if shares.shape != (count,) or not ((shares >= 0).all() and 0 < shares.sum() < math.inf):
        raise InputError(f"weights should be {count} numbers that are at least 0, and not all 0.")
    return shares / shares.sum()


def _stack(networks: Sequence[Network], weights: Any) -> tuple[Network, Tensor, Tensor]:
    """The first network, all their particles, and their shares."""
    listed = () if isinstance(networks, Network) else networks
    kinds = {(each.w.shape, each.scaling, each.activation, each.bias) for each in listed}
    if len(kinds) != 1 or networks[0].repeats:
        raise InputError("Give a list of networks of one width and kind, without axes for repeats.")
    particles = torch.stack([each.particles for each in networks])
    return networks[0], particles, _shares(weights, len(networks), particles)


def _from_sum(like: Network, particles: Tensor) -> Network:
    """The network of this kind that computes the plain sum of these neurons."""
    require_homogeneous(like, "Mixing or resampling")
    network = like.with_particles(particles)
    return network.with_particles(particles / math.sqrt(network.scale))


def average(networks: Sequence[Network], weights: Any = None) -> Network:
    """FedAvg: each particle's mean over the networks. This does not average their functions."""
    first, particles, shares = _stack(networks, weights)
    return first.with_particles(torch.tensordot(shares, particles, 1))


def mixture(networks: Sequence[Network], weights: Any = None) -> Network:
    """The union of their neurons, which computes exactly the weighted mean of their functions.

    Example:
        >>> from widefed import wide
        >>> networks = [wide.Network([1], [[1]]), wide.Network([1], [[-1]])]
        >>> round(float(wide.mixture(networks)([[2]])), 6), float(wide.average(networks)([[2]]))
        (1.0, 0.0)
    """
    first, particles, shares = _stack(networks, weights)
    return _from_sum(first, neurons.mixture(particles, shares) * math.sqrt(first.scale))


def resample(network: Network, width: int, *, seed: int = 0, independently: bool = False) -> Network:
    """An unbiased network of `width` neurons, drawn in proportion to their masses ‖a‖‖w‖.

    Drawn `independently`, its mean squared error under Gaussian inputs is

        (V²/2 − ‖f‖²)/width,   V = scale·Σ‖a‖‖w‖.

    Otherwise the draws are stratified, and the error is at most that in any order of the neurons.
    """
    first, particles, _ = _stack([network], None)
    if width < 1:
        raise InputError(f"width should be at least 1 (got {width}).")
    rng = stream(seed, Purpose.RESAMPLING)
    drawn = neurons.resampled(particles[0] * math.sqrt(first.scale), 1, width, rng, independently)
    return _from_sum(first, drawn)


def barycentre(networks: Sequence[Network], weights: Any = None) -> Network:
    """Match the neurons by optimal transport, and then average them."""
    first, particles, shares = _stack(networks, weights)
    return first.with_particles(neurons.barycentre(particles, shares))


def _read_clients(clients: Clients, weights: Any) -> tuple[list[Tensor], list[Tensor], Tensor]:
    """Their inputs, their targets and their shares."""
    if not all(isinstance(each, tuple | list) and len(each) == 2 for each in clients):
        raise InputError("clients should be a list with a pair (x, y) for each client.")
    inputs = [as_reals(x, "x").double() for x, _ in clients]
    inputs = [x.reshape(len(x), -1) if x.numel() else x for x in inputs]
    targets = [as_reals(y, "y").double() for _, y in clients]
    shapes = {(x.shape[1:], y.shape[1:]) for x, y in zip(inputs, targets, strict=True)}
    if len(shapes) != 1 or not all(0 < len(x) == len(y) for x, y in zip(inputs, targets, strict=True)):
        raise InputError("Each client needs rows x of one shape, and a target y for each of them.")
    weights = [len(x) for x in inputs] if weights is None else weights
    return inputs, targets, _shares(weights, len(inputs), inputs[0])


@dataclass(frozen=True)
class LinearLimit:
    """What `linear_limit` returns.

    Attributes:
        covariances: C at the start and after each round, of the shape [rounds + 1, 1 + d, 1 + d].
    """

    covariances: Tensor

    @property
    def predictors(self) -> Tensor:
        """The β for which f(x) = β·x, as [rounds + 1, d]."""
        return self.covariances[:, 1:, 0]


def linear_limit(
    clients: Clients,
    *,
    lr: float,
    local_steps: int,
    rounds: int,
    aggregate: Literal["mean", "mixture"] = "mean",
    covariance: Any = None,
    weights: Any = None,
) -> LinearLimit:
    """Solve the federated training of a mean-field linear network exactly, at any width.

    The network f(x) = (1/m)Σ a_i w_i·x is followed through C = (1/m)Σ z_i z_iᵀ. With ξ as the risk's
    gradient in the predictor β, and γ as `lr`, a step is

        C ← ACAᵀ,   A = I − γ[[0, ξᵀ], [ξ, 0]].

    With A_k as the product of client k's steps, the `aggregate` "mean" is C ← ĀCĀᵀ for Ā = Σ p_k A_k, and
    "mixture" is C ← Σ p_k A_k C A_kᵀ. The first `covariance` defaults to I, which is infinite width from a
    standard normal start.
    """
    require_non_negative(lr, "lr")
    inputs, targets, shares = _read_clients(clients, weights)
    local_steps, rounds = as_count(local_steps, "local_steps", 1), as_count(rounds, "rounds", 0)
    identity = torch.eye(1 + inputs[0].shape[1]).to(inputs[0])
    path = [identity if covariance is None else as_reals(covariance, "covariance", identity)]
    if aggregate not in ("mean", "mixture"):
        raise unknown("aggregate", aggregate, ("mean", "mixture"))
    if path[0].shape != identity.shape or targets[0][0].numel() != 1:
        raise InputError(
            "There should be one target for each row, and covariance should have shape "
            f"{list(identity.shape)}."
        )
    second_moments = torch.stack([x.T @ x / len(x) for x in inputs])
    cross_moments = torch.stack([x.T @ y.flatten() / len(x) for x, y in zip(inputs, targets, strict=True)])
    for _ in range(rounds):
        maps = identity.repeat(len(inputs), 1, 1)
        for _ in range(local_steps):
            predictors = maps[:, 1:] @ (path[-1] @ maps[:, 0, :, None])
            slopes = second_moments @ predictors - cross_moments[..., None]
            maps = maps - lr * torch.cat([slopes.mT @ maps[:, 1:], slopes * maps[:, :1]], 1)
        if aggregate == "mean":
            mean = torch.tensordot(shares, maps, 1)
            path.append(mean @ path[-1] @ mean.T)
        else:
            path.append(torch.tensordot(shares, maps @ path[-1] @ maps.mT, 1))
    return LinearLimit(torch.stack(path))


@dataclass(frozen=True)
class LazyLimit:
    """What `lazy_limit` returns: the trained function.

    Call it with rows [n, d] for its outputs after the last round, or after each with `every_round`.

    Attributes:
        inputs: All clients' rows, in order.
        coefficients: Those for which f(x) = Θ(x, inputs)·coefficients, of the shape [rounds + 1, rows, ...].
        kernel: The function Θ.
    """

    inputs: Tensor
    coefficients: Tensor
    kernel: Callable[[Tensor, Tensor], Tensor]

    def __call__(self, x: Any, every_round: bool = False) -> Tensor:
        rows = as_reals(x, "x", self.inputs)
        kernel = self.kernel(rows.reshape(len(rows), -1), self.inputs)
        coefficients = self.coefficients if every_round else self.coefficients[-1:]
        outputs = torch.einsum("ij,tj...->ti...", kernel, coefficients)
        return outputs if every_round else outputs[0]


def lazy_limit(
    clients: Clients,
    *,
    lr: float,
    local_steps: int,
    rounds: int,
    kernel: Callable[[Tensor, Tensor], Tensor] = tangent_kernel,
    weights: Any = None,
) -> LazyLimit:
    """Solve FedAvg on an infinitely wide lazy network exactly, from f = 0.

    On the training rows, with Θ as the `kernel`, a round is

        f ← f − ΘP(f − y),   P = blockdiag(p_k(η/n_k) Σ_{j<τ} (I − ηΘ_kk/n_k)^j).

    Several targets' losses are summed.

    Example:
        >>> from widefed import wide
        >>> clients = [([[1, 0]], [1]), ([[0, 1]], [-1])]
        >>> trained = wide.lazy_limit(clients, lr=0.5, local_steps=5, rounds=50)
        >>> trained([[1, 0], [0, 1]]).round(decimals=6).tolist()
        [1.0, -1.0]
    """
    require_non_negative(lr, "lr")
    inputs, targets, shares = _read_clients(clients, weights)
    local_steps, rounds = as_count(local_steps, "local_steps", 1), as_count(rounds, "rounds", 0)
    x, y, sizes = torch.cat(inputs), torch.cat(targets), [len(each) for each in inputs]
    bytes_needed = 48 * len(x) ** 2 + 8 * rounds * y.numel()
    memory.require(bytes_needed, x.device, f"the kernel of {len(x):,} rows", "Use fewer rows.")
    gram, blocks = kernel(x, x), []
    for position, (share, size) in enumerate(zip(shares, sizes, strict=True)):
        values, axes = torch.linalg.eigh(gram.split(sizes)[position].split(sizes, 1)[position] * lr / size)
        sums = torch.ones_like(values)
        for _ in range(local_steps - 1):
            sums = 1 + (1 - values) * sums
        blocks.append(axes * (share * lr / size * sums) @ axes.T)
    flat = y.reshape(len(y), -1)
    path = [torch.zeros_like(flat)]
    for _ in range(rounds):
        residuals = (gram @ path[-1] - flat).split(sizes)
        path.append(path[-1] - torch.cat([block @ own for block, own in zip(blocks, residuals, strict=True)]))
    return LazyLimit(x, torch.stack(path).view(-1, *y.shape), kernel)


def wide_kernel(x: Any, other: Any = None, *, bias: bool = True) -> Tensor:
    """The tangent kernel of the model `wide:scaling=lazy` at infinite width."""
    left, right = (as_reals(each, "x") for each in (x, x if other is None else other))
    left, right = (F.pad(each.reshape(len(each), -1), (0, int(bias)), value=1.0) for each in (left, right))
    return tangent_kernel(left, right, variance=1 / left.shape[1])
