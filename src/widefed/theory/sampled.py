"""FedAvg on smooth losses that need not be convex, with m of the K `clients` in each round (`per_round`).

Cohorts are drawn uniformly without replacement, and clients count equally. The other assumptions are those of
`nonconvex_bound`. This bound is widefed's own, and the manual's page on theory proves it. The published
one that it improves on is `participation_bound`.
"""

import math
from collections.abc import Mapping

from widefed.errors import InputError
from widefed.theory.bound import Bound, at_most, divide, fewest_rounds, square, validated
from widefed.theory.nonconvex import nonconvex_bound, nonconvex_limit, nonconvex_rate


@validated
def sampling_variance(*, clients: float, per_round: float) -> float:
    """The variance of a cohort's mean, as a share of the variance of one client's vector.

    For m of K clients, drawn without replacement, it is

        s = (K − m)/(m(K − 1)).

    Example:
        >>> from widefed import theory
        >>> theory.sampling_variance(clients=5, per_round=2)
        0.375
    """
    if per_round > clients:
        raise InputError(f"per_round should be at most clients, which is {clients:g} (got {per_round:g}).")
    return (clients - per_round) / (per_round * (clients - 1)) if per_round < clients else 0.0


@validated
def sampled_bound(
    *,
    L: float,
    sigma: float,
    beta: float,
    kappa: float,
    gap: float,
    clients: float,
    per_round: float,
    local_steps: float,
    rounds: float,
    lr: float,
) -> Bound:
    """Bound the gradient's norm under sampled cohorts.

    ‖∇F‖² at the start of a round, averaged over the T rounds, is in expectation at most

        4·gap/(ητT) + 4ηLσ²/m + 6η²L²σ²(τ−1) + 12η²L²κ²τ(τ−1) + 8ητLκ²s,

    where s is `sampling_variance`. With m = K, it is `nonconvex_bound`.
    """
    known = {"L": L, "sigma": sigma, "beta": beta, "kappa": kappa, "gap": gap, "local_steps": local_steps}
    whole = nonconvex_bound(**known, clients=per_round, rounds=rounds, lr=lr)
    if not (variance := sampling_variance(clients=clients, per_round=per_round)):
        return whole
    limit = sampled_limit(L=L, beta=beta, clients=clients, per_round=per_round, local_steps=local_steps)
    return Bound(
        whole.terms | {"sampling": 8 * lr * local_steps * L * square(kappa) * variance},
        {"lr ≤ 1/(2Lτ·max{√(2β²+1), 2s(4β²−3)})": at_most(lr, limit)},
    )


@validated
def sampled_limit(*, L: float, beta: float, clients: float, per_round: float, local_steps: float) -> float:
    """The largest learning rate at which `sampled_bound` holds.

    η = 1/(2Lτ·max{√(2β²+1), 2s(4β²−3)})
    """
    variance = sampling_variance(clients=clients, per_round=per_round)
    return min(
        nonconvex_limit(L=L, beta=beta, local_steps=local_steps),
        divide(1, 4 * L * local_steps * variance * (4 * beta**2 - 3)),
    )


def balanced_rate(
    terms: Mapping[str, float], limit: float, per_round: float, local_steps: float, rounds: float
) -> float:
    """min{limit, √(A/B), (A/C)^⅓}, for a bound A/η + Bη + Cη² that has these `terms` at η = 1.

    Where nothing can be balanced, as with no gap or an infinite term, `nonconvex_rate` replaces the roots.
    """
    linear = terms["noise"] + terms.get("sampling", 0)
    quadratic = terms["drift from noise"] + terms["drift from heterogeneity"]
    rate = min(limit, math.sqrt(divide(terms["start"], linear)), math.cbrt(divide(terms["start"], quadratic)))
    if 0 < rate < math.inf:
        return rate
    return min(limit, nonconvex_rate(clients=per_round, local_steps=local_steps, rounds=rounds))


@validated
def sampled_rate(
    *,
    L: float,
    sigma: float,
    beta: float,
    kappa: float,
    gap: float,
    clients: float,
    per_round: float,
    local_steps: float,
    rounds: float,
) -> float:
    """The learning rate that balances the terms of `sampled_bound`, up to `sampled_limit`.

    There the bound is O(σ/√(mτT) + κ√(s/T)) for large T, so local steps do not lessen what sampling adds.
    """
    shape = {"L": L, "beta": beta, "clients": clients, "per_round": per_round, "local_steps": local_steps}
    terms = sampled_bound(**shape, sigma=sigma, kappa=kappa, gap=gap, rounds=rounds, lr=1).terms
    return balanced_rate(terms, sampled_limit(**shape), per_round, local_steps, rounds)


@validated
def nonconvex_rounds(
    *,
    epsilon: float,
    L: float,
    sigma: float,
    beta: float,
    kappa: float,
    gap: float,
    clients: float,
    local_steps: float,
    per_round: float | None = None,
    lr: float | None = None,
) -> float:
    """The fewest rounds after which `sampled_bound` is at most `epsilon`, or ∞.

    Without `per_round`, every client takes part. Without `lr`, the learning rate is `sampled_rate`.
    `nonconvex_rounds` and `sampled_rounds` are the same function.
    """
    known = {"L": L, "sigma": sigma, "beta": beta, "kappa": kappa, "gap": gap, "local_steps": local_steps}
    known |= {"clients": clients, "per_round": per_round or clients}

    def bound(rounds: int) -> float:
        return sampled_bound(**known, rounds=rounds, lr=lr or sampled_rate(**known, rounds=rounds))

    return fewest_rounds(bound, epsilon)
