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
    """Theorem 4.2.5. F(w̄) − F*, averaged over all τT steps, is at most

        D²/(2ητT) + ησ²/K + 4τη²Lσ² + 18τ²η²Lζ².

    This is not the last iterate's gap.
    """
    drift = drift_bound(L=L, sigma=sigma, zeta=zeta, local_steps=local_steps, lr=lr)
    start = square(distance) / (2 * lr * local_steps * rounds)
    drifts = {f"drift from {name}": L * term for name, term in drift.terms.items()}
    return Bound({"start": start, "noise": lr * square(sigma) / clients, **drifts}, drift.conditions)


@validated
def drift_bound(*, L: float, sigma: float, zeta: float, local_steps: float, lr: float) -> Bound:
    """Lemma 4.2.4. At every step, ‖w_k − w̄‖² is at most 4τη²σ² + 18τ²η²ζ²."""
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
    """Lemma 4.2.3. F(w̄) − F*, averaged over one round's τ steps, is at most

        (‖w̄_start − w*‖² − ‖w̄_end − w*‖²)/(2ητ) + ησ²/K + L·drift,

    where `drift` is ‖w_k − w̄‖² averaged over the clients and the τ points at which they take gradients.
    """
    progress = (square(start_distance) - square(end_distance)) / (2 * lr * local_steps)
    noise = lr * square(sigma) / clients
    return Bound({"progress": progress, "noise": noise, "drift": L * drift}, _lr_condition(L, lr))


@validated
def convex_rate(
    *, L: float, sigma: float, zeta: float, distance: float, clients: float, local_steps: float, rounds: float
) -> float:
    """The learning rate of equation 4.2.6:

    η = min{1/(4L), √K·D/(σ√(τT)), (D²/(τ²TLσ²))^⅓, (D²/(τ³TLζ²))^⅓}.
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
    """Equation 4.2.7, which is Theorem 4.2.5 at `convex_rate`:

    2LD²/(τT) + 2σD/√(KτT) + 5(Lσ²D⁴/(τT²))^⅓ + 19(Lζ²D⁴/T²)^⅓.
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
    """SGD that averages after each of its S `steps`, and so has no drift: D²/(2ηS) + ησ²/K.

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
    """Equation 4.2.8. Up to constants, local steps cost no accuracy while τ ≤ min{A, (σ/ζ)√A}.

    A = σ√N/(DLK²), and N = KτT is the number of `gradients` that all clients take. Below 1, none are free.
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
    """The fewest rounds after which the bound is at most ε: `convex_bound` at `lr`, or else `tuned_bound`.

    It is ∞ where the terms that do not fall with T already exceed ε.
    """
    bound = partial(tuned_bound) if lr is None else partial(convex_bound, lr=lr)
    known = {"L": L, "sigma": sigma, "zeta": zeta, "distance": distance, "local_steps": local_steps}
    return fewest_rounds(lambda rounds: bound(**known, clients=clients, rounds=rounds), epsilon)
