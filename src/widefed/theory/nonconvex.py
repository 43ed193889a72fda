"""FedAvg on smooth losses that need not be convex, with every client in every round.

Clients have weights p_k, and Σp_k‖∇F_k‖² ≤ β²‖∇F‖² + κ² everywhere. `gap` is F(w₀) − inf F. The form of the
bound is from Baranwal's lectures, and its constants follow Wang et al. 2020.
"""

import math
from typing import Any

from widefed.errors import InputError
from widefed.theory.bound import Bound, at_most, divide, square, validated
from widefed.theory.quadratics import as_shares


@validated
def nonconvex_bound(
    *,
    L: float,
    sigma: float,
    beta: float,
    kappa: float,
    gap: float,
    local_steps: float,
    rounds: float,
    lr: float,
    clients: float | None = None,
    weights: Any = None,
) -> Bound:
    """Bound the gradient's norm under FedAvg on smooth losses that need not be convex.

    ‖∇F‖² at the start of a round, averaged over the T rounds, is in expectation at most

        4·gap/(ητT) + 4ηLσ²Σp_k² + 6η²L²σ²(τ−1) + 12η²L²κ²τ(τ−1).

    Args:
        L: A bound on the curvature of every client's loss.
        sigma: σ, where σ² bounds the variance of a minibatch's gradient.
        beta: β, for which Σp_k‖∇F_k‖² ≤ β²‖∇F‖² + κ² everywhere. It is at least 1.
        kappa: κ, in the same inequality.
        gap: The loss at the first weights, less its infimum.
        local_steps: τ, the steps that a client takes in a round.
        rounds: T, the number of rounds.
        lr: η, the clients' learning rate. The bound holds up to `nonconvex_limit`.
        clients: The number of clients, if their weights are equal.
        weights: Otherwise the clients' weights p_k, in any unit.

    Example:
        >>> from widefed import theory
        >>> problem = {"L": 1, "sigma": 1, "beta": 1, "kappa": 1, "gap": 1, "clients": 10}
        >>> bound = theory.nonconvex_bound(**problem, local_steps=5, rounds=1000, lr=0.01)
        >>> round(bound, 4), bound.applies
        (0.1104, True)
    """
    if (clients is None) == (weights is None):
        raise InputError("Give either clients or weights.")
    concentration = 1 / clients if clients else float((as_shares(weights) ** 2).sum())
    if local_steps == 1:  # Without drift, even an infinite κ does no harm.
        kappa = 0.0
    terms = {
        "start": 4 * gap / (lr * local_steps * rounds),
        "noise": 4 * lr * L * square(sigma) * concentration,
        "drift from noise": 6 * square(lr * L * sigma) * (local_steps - 1),
        "drift from heterogeneity": 12 * square(lr * L * kappa) * local_steps * (local_steps - 1),
    }
    limit = nonconvex_limit(L=L, beta=beta, local_steps=local_steps)
    return Bound(terms, {"lr ≤ 1/(2Lτ√(2β²+1))": at_most(lr, limit)})


@validated
def nonconvex_limit(*, L: float, beta: float, local_steps: float) -> float:
    """The largest learning rate at which `nonconvex_bound` holds.

    η = 1/(2Lτ√(2β²+1))
    """
    return divide(1, 2 * L * local_steps * math.sqrt(2 * beta**2 + 1))


@validated
def nonconvex_rate(*, clients: float, local_steps: float, rounds: float) -> float:
    """The learning rate at which more clients give a linear speed-up.

    At η = √(K/(τT)), `nonconvex_bound` is

        O((1+σ²)/√(KτT)) + O(K(σ²+τκ²)(τ−1)/(τT)).

    That rate is within `nonconvex_limit` only once T is large.
    """
    return math.sqrt(clients / (local_steps * rounds))
