"""Every result of the theory, evaluated for one run's settings."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from widefed import theory
from widefed.config.settings import Settings
from widefed.convergence.assumptions import FULL_PARTICIPATION, PLAIN_FEDAVG, Assumption, Theorem
from widefed.convergence.verdict import VACUOUS, Verdict, generated_problem, is_vacuous
from widefed.data.problems import Quadratic
from widefed.federated.population import Population

# Two solutions of linear systems are equal if they differ by less than this share of their length.
ROUNDING = 1e-12

# By default, rounds are counted until the gap or the squared gradient falls to this share of its start.
TARGET_SHARE = 0.1


def evaluate_bounds(
    settings: Settings, population: Population, verdict: Verdict, first_gradient: float, epsilon: float | None
) -> dict[str, Any]:
    """The `bounds` of advice.json."""
    rounds, steps = settings.rounds, verdict.local_steps * settings.rounds
    starts = verdict.starts(first_gradient)

    def entry(theorem: Theorem, value: float, at_own_lr: bool = True, **at: float) -> dict[str, Any]:
        terms = {"terms": value.terms} if isinstance(value, theory.Bound) else {}
        return {"value": float(value), **terms, **at, **_kind(verdict.unmet(theorem, at_own_lr))}

    def bound(
        theorem: Theorem, value: float, start: float, at_own_lr: bool = True, **at: float
    ) -> dict[str, Any]:
        result = entry(theorem, value, at_own_lr, **at) | {"start": start}
        return result | {"kind": VACUOUS} if is_vacuous(value, start) else result

    def rounds_needed(
        theorem: Theorem, formula: Callable[..., float], source: dict[str, Any]
    ) -> dict[str, Any]:
        target = epsilon or TARGET_SHARE * starts[theorem] or TARGET_SHARE
        result = entry(theorem, verdict.apply(formula, epsilon=target), epsilon=target)
        # A proved count is useful however large it is. An unproved one is only as good as its `source` bound.
        unfounded = result["unmet_assumptions"] and source["kind"] == VACUOUS
        return result | {"kind": VACUOUS} if unfounded or math.isinf(result["value"]) else result

    gap, gradient = starts["convex"], starts["nonconvex"]
    lr = verdict.apply(theory.convex_rate, rounds=rounds)
    convex = bound("convex", verdict.apply(theory.tuned_bound, rounds=rounds), gap, lr=lr)
    lr = verdict.apply(theory.sampled_rate, rounds=rounds)
    nonconvex = bound("nonconvex", verdict.nonconvex(rounds, lr=lr), gradient, lr=lr)
    return {
        "convex": bound("convex", verdict.convex(rounds), gap, at_own_lr=False),
        "drift": bound("convex", verdict.drift(), starts["drift"], at_own_lr=False),
        "tuned": convex,
        "synchronous": bound(
            "convex", verdict.apply(theory.synchronous_bound, steps=steps), gap, rounds=steps
        ),
        "free_local_steps": entry("convex", free_steps(verdict, rounds)) | {"kind": "estimate"},
        "convex_rounds": rounds_needed("convex", theory.convex_rounds, convex),
        "nonconvex": bound("nonconvex", verdict.nonconvex(rounds), gradient, at_own_lr=False),
        "nonconvex_tuned": nonconvex,
        "nonconvex_rounds": rounds_needed("nonconvex", theory.nonconvex_rounds, nonconvex),
        **_on_sampled_cohorts(verdict, rounds, gradient),
        **_on_quadratics(settings, population, verdict),
    }


def _kind(unmet: list[Assumption], conditions: Mapping[str, bool] | None = None) -> dict[str, Any]:
    names = [each.name for each in unmet] + [name for name, met in (conditions or {}).items() if not met]
    return {"kind": "estimate" if names else "guarantee", "unmet_assumptions": names}


def _on_sampled_cohorts(verdict: Verdict, rounds: int, start: float) -> dict[str, Any]:
    """The published bound. It shares the non-convex bound's assumptions, but has its own conditions."""

    def at(lr: float) -> dict[str, Any]:
        value = verdict.apply(theory.participation_bound, rounds=rounds, lr=lr)
        result = {"value": float(value), "terms": value.terms, "lr": lr, "start": start}
        result |= _kind(verdict.unmet("nonconvex", at_own_lr=True), value.conditions)
        return result | {"kind": VACUOUS} if is_vacuous(value, start) else result

    if not verdict.is_sampled:
        return {}
    tuned_lr = verdict.apply(theory.participation_rate, rounds=rounds)
    return {"participation": at(verdict.lr), "participation_tuned": at(tuned_lr)}


def free_steps(verdict: Verdict, rounds: int) -> float:
    return verdict.apply(theory.free_local_steps, gradients=verdict.clients * verdict.local_steps * rounds)


def steps_where_drift_leads(verdict: Verdict, rounds: int) -> float:
    """The most local steps at which the drift terms are under half of Theorem 4.2.5, or ∞."""

    def excess(steps: int) -> float:
        terms = verdict.convex(rounds, local_steps=steps).terms
        return terms["start"] + terms["noise"] - terms["drift from noise"] - terms["drift from heterogeneity"]

    has_drift = verdict.constants.sigma + verdict.constants.zeta
    return max(1, theory.bound.fewest_rounds(excess, 0) - 1) if has_drift else math.inf


def _on_quadratics(settings: Settings, population: Population, verdict: Verdict) -> dict[str, Any]:
    instance = generated_problem(settings)
    if instance is None or not isinstance(instance.problem, Quadratic):
        return {}
    hessians, weights, steps = instance.hessians, population.weights, population.steps
    needed = (each for each in verdict.assumptions if each.name in (PLAIN_FEDAVG, FULL_PARTICIPATION))
    kind = _kind([each for each in needed if not each.holds])
    limit = theory.stability_limit(hessians, weights, local_steps=steps, server_lr=settings.server_lr or 0)
    results = {"stability_limit": {"value": limit, **kind}}
    if verdict.lr < limit:
        point = theory.fixed_point(hessians, instance.centres, weights, lr=verdict.lr, local_steps=steps)
        distance = float(np.linalg.norm(point - instance.optimum))
        if distance < ROUNDING * np.linalg.norm(instance.optimum):
            distance = 0.0
        results["fixed_point"] = {"value": distance, "weights": point.tolist(), **kind}
    return results
