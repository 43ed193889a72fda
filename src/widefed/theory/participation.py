"""Theorem 1 of Jhunjhunwala, Sharma, Nagarkatti and Joshi 2022, on FedAvg with sampled cohorts.

Each round draws m (`per_round`) of K equally weighted `clients` without replacement. Their losses are smooth
but need not be convex, and ζ (`zeta`), which the paper calls σ_g, bounds ‖∇F_k − ∇F‖ everywhere. α is the
`server_lr`. The theorem is stated in O-notation, and its constants are those of the last line of its proof,
in section 2.2 of the paper's supplement.
"""

import math

from widefed.theory.bound import Bound, at_most, divide, square, validated
from widefed.theory.sampled import balanced_rate, sampling_variance


@validated
def participation_bound(
    *,
    L: float,
    sigma: float,
    zeta: float,
    gap: float,
    clients: float,
    per_round: float,
    local_steps: float,
    rounds: float,
    lr: float,
    server_lr: float = 1.0,
) -> Bound:
    """Bound the gradient's norm under sampled cohorts and a server learning rate.

    ‖∇F‖² at the start of a round, averaged over the T rounds, is in expectation at most

        4·gap/(αητT) + 4αηLσ²/m + 8η²L²σ²(τ−1) + 32η²L²ζ²τ(τ−1) + 12αητLζ²s,

    where s is `sampling_variance`.
    """
    variance, later_steps = sampling_variance(clients=clients, per_round=per_round), local_steps - 1
    step = server_lr * lr
    # A term whose factor is 0 stays 0 for an infinite ζ.
    terms = {
        "start": 4 * gap / (step * local_steps * rounds),
        "noise": 4 * step * L * square(sigma) / per_round,
        "drift from noise": 8 * square(lr * L * sigma) * later_steps,
        "drift from heterogeneity": later_steps and 32 * square(lr * L * zeta) * local_steps * later_steps,
        "sampling": variance and 12 * step * local_steps * L * square(zeta) * variance,
    }
    limit = participation_limit(L=L, local_steps=local_steps, server_lr=server_lr)
    return Bound(terms, {"lr ≤ 1/(8Lτ·max{1, 3α})": at_most(lr, limit), "ζ is finite": zeta < math.inf})


@validated
def participation_limit(*, L: float, local_steps: float, server_lr: float = 1.0) -> float:
    """The largest learning rate at which `participation_bound` holds.

    η ≤ 1/(8Lτ)   and   αη ≤ 1/(24Lτ)
    """
    return divide(1, L * local_steps * max(8, 24 * server_lr))


@validated
def participation_rate(
    *,
    L: float,
    sigma: float,
    zeta: float,
    gap: float,
    clients: float,
    per_round: float,
    local_steps: float,
    rounds: float,
    server_lr: float = 1.0,
) -> float:
    """The learning rate that balances the terms of `participation_bound`, up to `participation_limit`."""
    shape = {"L": L, "local_steps": local_steps, "server_lr": server_lr}
    counts = {"clients": clients, "per_round": per_round, "rounds": rounds}
    terms = participation_bound(**shape, **counts, sigma=sigma, zeta=zeta, gap=gap, lr=1).terms
    return balanced_rate(terms, participation_limit(**shape), per_round, local_steps, rounds)
