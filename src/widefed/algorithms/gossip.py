"""Decentralised SGD, in which clients average with their neighbours and there is no server."""

from dataclasses import dataclass

from torch import Tensor

from widefed.algorithms.fedavg import FedAvg


@dataclass(frozen=True)
class Gossip(FedAvg):
    """Decentralised SGD, in which clients average with their neighbours and there is no server.

    Client i takes local steps from its own weights x_i to y_i. Then, for the graph's mixing matrix W,

        x_i ← Σ_j W_ij y_j.

    With `tracking` it steps along g + c_i, and also sends z_i. For its effective number of steps a_i,

        z_i = (x_i − y_i)/(ηa_i),   c_i ← c_i − z_i + Σ_j W_ij z_j.

    That is K-GT of Liu et al. 2024, with c_i = 0 at first and a communication step of 1.

    Args:
        topology: "ring", "torus", "exponential", "complete", or a file of edges.
        tracking: Whether to correct client drift by gradient tracking, which doubles the bytes.
    """

    name = "gossip"
    topology: str = "ring"
    tracking: bool = False


def mean_directions(updates: Tensor, lr: float, effective_steps: Tensor) -> Tensor:
    """z = −Δ/(ηa): the mean of the corrected gradients that a client stepped along."""
    return updates / (-lr * effective_steps)


def consensus_distance(weights: Tensor, mean: Tensor) -> float:
    """(1/K) Σ ‖x_i − x̄‖², a row at a time, which needs no copy of the stack."""
    return float(sum((row - mean).double().square().sum() for row in weights) / len(weights))
