"""Why the advisor recommends what it does, in a few sentences."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from widefed.algorithms.optimizers import SGD
from widefed.runs.constants.measuring import Point
from widefed.runs.constants.verdict import Verdict
from widefed.runs.experiment import Experiment
from widefed.studies.advise.bounds import steps_where_drift_leads
from widefed.studies.advise.pilot import Trial


def _score(trial: Trial) -> str:
    loss, accuracy = trial.recent
    return (
        "diverged"
        if trial.diverged
        else f"loss {loss:.3g}" + f", accuracy {accuracy:.1%}" * math.isfinite(accuracy)
    )


def on_rate(chosen: Trial, trials: Sequence[Trial], first: Point, theorem_rate: float) -> str:
    rates, curvature = sorted(trial.lr for trial in trials), first.L or 0
    if isinstance(chosen.experiment.recipe.work.optimizer, SGD) and curvature:
        bracket = (
            f"Curvature at the start is L = {curvature:.3g}, so rates around 1/L = {1 / curvature:.2g} were "
            "tried"
        )
    else:
        bracket = "The curvature sets no scale for this optimiser, so rates around its usual one were tried"
    text = (
        f"{bracket}, from {rates[0]:g} to {rates[-1]:g}. In the pilot {chosen.lr:g} did best "
        f"({_score(chosen)})"
    )
    if diverged := [trial.lr for trial in trials if trial.diverged]:
        text += f", and {min(diverged):g} diverged"
    return text + "." + f" Theorem 4.2.5 would take {theorem_rate:.2g}." * (0 < theorem_rate < math.inf)


def on_given_rate(given: Trial, better: Trial | None, first: Point) -> str:
    limit = f" At the start, gradient descent is stable below 2/L = {2 / first.L:.2g}." if first.L else ""
    if better is None:
        return f"The rate stays at {given.lr:g}, as given ({_score(given)} in the pilot).{limit}"
    fate = (
        f"diverged in round {given.rounds}"
        if given.diverged
        else "ended with a higher loss than it started with"
    )
    return (
        f"The rate stays at {given.lr:g}, as given, but it is too high: the pilot {fate}.{limit} Try "
        f"{better.lr:g} ({_score(better)})."
    )


def on_steps(chosen: Trial, trials: Sequence[Trial], round_cost: float) -> str:
    default, counts = trials[0], sorted({trial.steps for trial in trials})
    tried = (
        f"With a round of communication costing {round_cost:g} steps, {', '.join(map(str, counts))} local "
        "steps were tried at equal cost"
    )
    if chosen is default:
        return f"{tried}, and none clearly beat the usual {default.steps}."
    return (
        f"{tried}: {chosen.steps} did best ({_score(chosen)}), against the usual {default.steps} "
        f"({_score(default)})."
    )


def on_algorithm(chosen: Trial | None, trials: Sequence[Trial]) -> str:
    if chosen is None:
        return (
            "At this many steps the clients' differences add little to their drift, so fedavg needs no "
            "correction."
        )
    default, name = trials[0], chosen.experiment.recipe.algorithm_name
    rivals = ", ".join(dict.fromkeys(trial.experiment.recipe.algorithm_name for trial in trials[1:]))
    if chosen is default:
        return f"The clients differ, but at equal cost none of {rivals} clearly beat fedavg."
    return f"The clients differ, and at equal cost {name} ({_score(chosen)}) beat fedavg ({_score(default)})."


def on_drift(
    experiment: Experiment, verdict: Verdict, crossing: float, bounds: Mapping[str, Any]
) -> list[str]:
    """`crossing` is σ²/ζ²: drift grows as τη²σ² + τ²η²ζ²."""
    sentences = []
    if crossing < 1:
        sentences.append(
            "Clients drift apart mostly because their data differ, from the first local step on."
        )
    elif crossing < math.inf:
        sentences.append(
            f"Clients drift apart mostly through minibatch noise up to {crossing:,.0f} local steps, and "
            "beyond that because their data differ."
        )
    steps = steps_where_drift_leads(verdict, experiment.settings.rounds)
    if math.isfinite(steps + verdict.constants.zeta):
        kind = "a guarantee" if verdict.standing_of("convex") == "guarantee" else "only an estimate"
        sentences.append(
            f"In the convex bound, which is {kind} here, drift is most of the error beyond {steps:,.0f} "
            f"local step{'s' * (steps > 1)}."
        )
    if "stability_limit" in bounds:
        point = bounds.get("fixed_point")
        ending = f", and without noise ends {point['value']:.3g} from the optimum" if point else ""
        sentences.append(
            "On this quadratic, FedAvg is stable below a rate of "
            f"{bounds['stability_limit']['value']:.4g}{ending}."
        )
    return sentences
