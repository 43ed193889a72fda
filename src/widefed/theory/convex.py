"""FedAvg on convex losses, with every client in every round, equal weights and a server_lr of 1.

ζ (`zeta`) bounds ‖∇F_k − ∇F‖ everywhere, and D (`distance`) is ‖w₀ − w*‖. The shadow sequence w̄ is the mean
of the clients' iterates after each local step. Bounds hold in expectation over independent minibatches.
"""

import math
from functools import partial

from widefed.theory.bound import Bound, at_most, divide, fewest_rounds, square, validated


def _lr_condition(L: float, lr: float) -> dict[str, bool]:
    return {"lr ≤ 1/(4L)": at_most(4 * L * lr, 1)}


@validated
def convex_bound(
    *,
    L: float,
    sigma: float,
    zeta: float,
    distance: float,
    clients: float,
    local_steps: float,
    rounds: float,
    lr: float,
) -> Bound:
    """Bound FedAvg's optimality gap on convex losses.

    By Theorem 4.2.5, F(w̄) − F*, averaged over all τT steps, is at most

        D²/(2ητT) + ησ²/K + 4τη²Lσ² + 18τ²η²Lζ².

    This is not the last iterate's gap.

    Args:
        L: A bound on the curvature of every client's loss.
        sigma: σ, where σ² bounds the variance of a minibatch's gradient.
        zeta: ζ, which bounds ‖∇F_k − ∇F‖ everywhere.
        distance: D, the distance from the first weights to a minimiser.
        clients: K, the number of clients.
        local_steps: τ, the steps that a client takes in a round.
        rounds: T, the number of rounds.
        lr: η, the clients' learning rate. The theorem needs η ≤ 1/(4L).

    Example:
        >>> from widefed import theory
        >>> problem = {"L": 1, "sigma": 1, "zeta": 0.1, "distance": 1, "clients": 10}
        >>> bound = theory.convex_bound(**problem, local_steps=5, rounds=100, lr=0.02)
        >>> round(bound, 4), max(bound.terms, key=bound.terms.get)
        (0.0618, 'start')
    """
    drift = drift_bound(L=L, sigma=sigma, zeta=zeta, local_steps=local_steps, lr=lr)
    start = square(distance) / (2 * lr * local_steps * rounds)
    drifts = {f"drift from {name}": L * term for name, term in drift.terms.items()}
    return Bound({"start": start, "noise": lr * square(sigma) / clients, **drifts}, drift.conditions)


@validated
def drift_bound(*, L: float, sigma: float, zeta: float, local_steps: float, lr: float) -> Bound:
    """Bound how far a client drifts from the clients' mean.

    By Lemma 4.2.4, at every step ‖w_k − w̄‖² is at most

        4τη²σ² + 18τ²η²ζ².
    """
    noise = 4 * local_steps * square(lr * sigma)
    heterogeneity = 18 * square(local_steps * lr * zeta)
    return Bound({"noise": noise, "heterogeneity": heterogeneity}, _lr_condition(L, lr))


@validated
def round_bound(
    *,
    L: float,
    sigma: float,
    clients: float,
    local_steps: float,
    lr: float,
    start_distance: float,
    end_distance: float,
    drift: float,
) -> Bound:
    """Bound the optimality gap within one round.

    By Lemma 4.2.3, F(w̄) − F*, averaged over the round's τ steps, is at most

        (‖w̄_{start} − w*‖² − ‖w̄_{end} − w*‖²)/(2ητ) + ησ²/K + L·drift.

    The two norms are `start_distance` and `end_distance`. `drift` is ‖w_k − w̄‖², averaged over the clients
    and the τ points at which they take gradients.
    """
    progress = (square(start_distance) - square(end_distance)) / (2 * lr * local_steps)
    noise = lr * square(sigma) / clients
    return Bound({"progress": progress, "noise": noise, "drift": L * drift}, _lr_condition(L, lr))


@validated
def convex_rate(
    *, L: float, sigma: float, zeta: float, distance: float, clients: float, local_steps: float, rounds: float
) -> float:
    """The learning rate that balances the terms of `convex_bound`.

    It is that of equation 4.2.6:

        η = min{1/(4L), √K·D/(σ√(τT)), (D²/(τ²TLσ²))^(1/3), (D²/(τ³TLζ²))^(1/3)}.
    """
    return min(
        divide(1, 4 * L),
        divide(math.sqrt(clients) * distance, sigma * math.sqrt(local_steps * rounds)),
        math.cbrt(divide(square(distance), local_steps**2 * rounds * L * square(sigma))),
        math.cbrt(divide(square(distance), local_steps**3 * rounds * L * square(zeta))),
    )


@validated
def tuned_bound(
    *, L: float, sigma: float, zeta: float, distance: float, clients: float, local_steps: float, rounds: float
) -> Bound:
    """Bound the optimality gap at the learning rate `convex_rate`.

    This is equation 4.2.7:

        2LD²/(τT) + 2σD/√(KτT) + 5(Lσ²D⁴/(τT²))^(1/3) + 19(Lζ²D⁴/T²)^(1/3).
    """
    steps, fourth_power = local_steps * rounds, square(square(distance))
    terms = synchronous_bound(L=L, sigma=sigma, distance=distance, clients=clients, steps=steps).terms
    terms["drift from noise"] = 5 * math.cbrt(L * square(sigma) * fourth_power / (local_steps * rounds**2))
    terms["drift from heterogeneity"] = 19 * math.cbrt(L * square(zeta) * fourth_power / rounds**2)
    return Bound(terms, {})


@validated
def synchronous_bound(
    *, L: float, sigma: float, distance: float, clients: float, steps: float, lr: float | None = None
) -> Bound:
    """Bound the optimality gap of SGD that averages after every step, and so has no drift.

    After S `steps`, the bound is

        D²/(2ηS) + ησ²/K.

    Without `lr`, it is taken at η = min{1/(4L), √K·D/(σ√S)}, where it is at most 2LD²/S + 2σD/√(KS).
    """
    if lr is None:
        noise = 2 * sigma * distance / math.sqrt(clients * steps)
        return Bound({"start": 2 * L * square(distance) / steps, "noise": noise}, {})
    noise = lr * square(sigma) / clients
    return Bound({"start": square(distance) / (2 * lr * steps), "noise": noise}, _lr_condition(L, lr))


@validated
def free_local_steps(
    *, L: float, sigma: float, zeta: float, distance: float, clients: float, gradients: float
) -> float:
    """The most local steps that cost no accuracy, up to constants.

    By equation 4.2.8, those are

        τ ≤ min{A, (σ/ζ)√A},   where A = σ√N/(DLK²).

    N = KτT is the number of `gradients` that all clients take. If the result is below 1, none are free.
    """
    if not sigma or math.isinf(zeta):
        return 0.0
    iid_limit = divide(sigma * math.sqrt(gradients), distance * L * clients**2)
    return min(iid_limit, divide(sigma, zeta) * math.sqrt(iid_limit))


@validated
def convex_rounds(
    *,
    epsilon: float,
    L: float,
    sigma: float,
    zeta: float,
    distance: float,
    clients: float,
    local_steps: float,
    lr: float | None = None,
) -> float:
    """The fewest rounds after which the bound on the optimality gap is at most `epsilon`.

    The bound is `convex_bound` at `lr`, or `tuned_bound` without it. The result is ∞ where the terms that do
    not fall with T already exceed `epsilon`.

    Example:
        >>> from widefed import theory
        >>> problem = {"L": 1, "sigma": 1, "zeta": 0.1, "distance": 1, "clients": 10, "local_steps": 5}
        >>> theory.convex_rounds(epsilon=0.062, lr=0.02, **problem)
        100
        >>> theory.convex_rounds(epsilon=0.01, lr=0.02, **problem)
        inf
    """
    bound = partial(tuned_bound) if lr is None else partial(convex_bound, lr=lr)
    known = {"L": L, "sigma": sigma, "zeta": zeta, "distance": distance, "local_steps": local_steps}
    return fewest_rounds(lambda rounds: bound(**known, clients=clients, rounds=rounds), epsilon)
