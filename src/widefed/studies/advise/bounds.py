"""Every result of the theory, for one experiment."""

import math
from typing import Any

import numpy as np

from widefed import theory
from widefed.convergence.assumptions import EVERYONE, PLAIN, Theorem
from widefed.convergence.verdict import VACUOUS, Verdict, generated_problem, is_vacuous
from widefed.data.problems import Quadratic
from widefed.federated.experiment import Experiment

# The rounds needed are counted to this share of the first gap, or of the first squared gradient.
TARGET_SHARE = 0.1
# The quantity that each result bounds, and the bound that each count of rounds is solved from.
BOUNDED = {
    "convex": "convex",
    "drift": "drift",
    "tuned": "convex",
    "synchronous": "convex",
    "nonconvex": "nonconvex",
    "nonconvex_tuned": "nonconvex",
}
ROUNDS_FROM = {"convex_rounds": "tuned", "nonconvex_rounds": "nonconvex_tuned"}


def evaluate_bounds(
    experiment: Experiment, verdict: Verdict, first_gradient: float, epsilon: float | None
) -> dict[str, Any]:
    convex, nonconvex, rounds = verdict.for_convex(), verdict.for_nonconvex(), experiment.settings.rounds
    constants, steps = verdict.constants, verdict.local_steps
    synchronous = {key: value for key, value in convex.items() if key not in ("zeta", "local_steps")}
    gap, square = (
        epsilon or TARGET_SHARE * first or TARGET_SHARE for first in (constants.gap, first_gradient**2)
    )

    def result(theorem: Theorem, value: float, at_own_rate: bool = False, **more: float) -> dict[str, Any]:
        unmet = [each.name for each in verdict.unmet(theorem, at_own_rate)]
        terms = {"terms": value.terms} if isinstance(value, theory.Bound) else {}
        return {
            "value": float(value),
            **terms,
            **more,
            "kind": "estimate" if unmet else "guarantee",
            "unmet_assumptions": unmet,
        }

    rate = theory.nonconvex_rate(clients=verdict.clients, local_steps=steps, rounds=rounds)
    limit = theory.nonconvex_limit(L=constants.L, beta=constants.beta, local_steps=steps)
    results = {
        "convex": result("convex", verdict.convex(rounds)),
        "drift": result("convex", verdict.drift()),
        "tuned": result(
            "convex",
            theory.tuned_bound(**convex, rounds=rounds),
            True,
            lr=theory.convex_rate(**convex, rounds=rounds),
        ),
        "synchronous": result(
            "convex",
            theory.synchronous_bound(**synchronous, steps=steps * rounds),
            True,
            rounds=steps * rounds,
        ),
        "free_local_steps": result("convex", free_steps(verdict, rounds), True) | {"kind": "estimate"},
        "convex_rounds": result("convex", theory.convex_rounds(**convex, epsilon=gap), True, epsilon=gap),
        "nonconvex": result("nonconvex", verdict.nonconvex(rounds)),
        "nonconvex_tuned": result(
            "nonconvex",
            theory.nonconvex_bound(**nonconvex, rounds=rounds, lr=min(rate, limit)),
            True,
            lr=min(rate, limit),
        ),
        "nonconvex_rounds": result(
            "nonconvex", theory.nonconvex_rounds(**nonconvex, epsilon=square), True, epsilon=square
        ),
    }
    _mark_vacuous(results, verdict.starts(first_gradient))
    return results | _on_quadratics(experiment, verdict)


def _mark_vacuous(results: dict[str, dict[str, Any]], starts: dict[str, float]) -> None:
    for key, quantity in BOUNDED.items():
        results[key]["start"] = starts[quantity]
        if is_vacuous(results[key]["value"], starts[quantity]):
            results[key]["kind"] = VACUOUS
    # A proved count of rounds is of use however large it is. One that is not proved is as good as its bound.
    for key, source in ROUNDS_FROM.items():
        rests_on_nothing = results[key]["unmet_assumptions"] and results[source]["kind"] == VACUOUS
        if rests_on_nothing or math.isinf(results[key]["value"]):
            results[key]["kind"] = VACUOUS


def free_steps(verdict: Verdict, rounds: int) -> float:
    known = {key: value for key, value in verdict.for_convex().items() if key != "local_steps"}
    return theory.free_local_steps(**known, gradients=verdict.clients * verdict.local_steps * rounds)


def steps_where_drift_leads(verdict: Verdict, rounds: int) -> float:
    """The most local steps at which the drift terms are under half of Theorem 4.2.5, or ∞."""

    def excess(steps: int) -> float:
        terms = verdict.model_copy(update={"local_steps": steps}).convex(rounds).terms
        return terms["start"] + terms["noise"] - terms["drift from noise"] - terms["drift from heterogeneity"]

    return (
        max(1, theory.bound.fewest_rounds(excess, 0) - 1)
        if verdict.constants.sigma + verdict.constants.zeta
        else math.inf
    )


def _on_quadratics(experiment: Experiment, verdict: Verdict) -> dict[str, Any]:
    instance = generated_problem(experiment.settings)
    if instance is None or not isinstance(instance.problem, Quadratic):
        return {}
    clients, rate = (instance.hessians, experiment.population.weights), experiment.settings.server_lr or 0
    work = {"local_steps": experiment.population.steps}
    unmet = [each.name for each in verdict.assumptions if each.name in (PLAIN, EVERYONE) and not each.holds]
    kind = {"kind": "estimate" if unmet else "guarantee", "unmet_assumptions": unmet}
    limit = theory.stability_limit(*clients, **work, server_lr=rate)
    results = {"stability_limit": {"value": limit, **kind}}
    if verdict.lr < limit:
        point = theory.fixed_point(
            instance.hessians, instance.centres, experiment.population.weights, lr=verdict.lr, **work
        )
        results["fixed_point"] = {
            "value": float(np.linalg.norm(point - instance.optimum)),
            "weights": point.tolist(),
            **kind,
        }
    return results
