"""Why the advisor recommends what it does, in a few sentences."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from widefed.algorithms.optimizers import SGD
from widefed.convergence.measurement import Point
from widefed.convergence.verdict import NAMES, VACUOUS, Verdict, says_nothing
from widefed.federated.experiment import Experiment
from widefed.studies.advise.bounds import steps_where_drift_leads
from widefed.studies.advise.pilot import Trial

NO_CORRECTION = (
    "At this many steps the clients' differences add little to their drift, so fedavg needs no correction."
)


def _score(trial: Trial) -> str:
    loss, accuracy = trial.recent
    return (
        "diverged"
        if trial.diverged
        else f"loss {loss:.3g}" + f", accuracy {accuracy:.1%}" * math.isfinite(accuracy)
    )


def _score_with_rounds(trial: Trial) -> str:
    if trial.diverged:
        return _score(trial)
    return f"{_score(trial)} after {trial.rounds:,} {'round' if trial.rounds == 1 else 'rounds'}"


def on_rate(chosen: Trial, trials: Sequence[Trial], first: Point, theorem_rate: float) -> str:
    rates, curvature = sorted(trial.lr for trial in trials), first.L or 0
    if isinstance(chosen.experiment.config.work.optimizer, SGD) and curvature:
        bracket = (
            f"Curvature at the start is L = {curvature:.3g}, so rates around 1/L = {1 / curvature:.2g} were "
            "tried"
        )
    else:
        reason = (
            "The curvature sets no scale for this optimiser" if curvature else "The loss has no curvature"
        )
        bracket = f"{reason}, so rates around the usual one were tried"
    text = (
        f"{bracket}, from {rates[0]:g} to {rates[-1]:g}. In the pilot {chosen.lr:g} did best "
        f"({_score(chosen)})"
    )
    if diverged := [trial.lr for trial in trials if trial.diverged and trial.lr > chosen.lr]:
        text += f", and {min(diverged):g} diverged"
    return text + "." + f" Theorem 4.2.5 would take {theorem_rate:.2g}." * (0 < theorem_rate < math.inf)


def _limit(first: Point) -> str:
    return f" At the start, gradient descent is stable below 2/L = {2 / first.L:.2g}." if first.L else ""


def on_given_rate(given: Trial, first: Point) -> str:
    return f"The rate stays at {given.lr:g}, as given ({_score(given)} in the pilot).{_limit(first)}"


def on_too_high_a_rate(given: Trial, better: Trial, first: Point) -> str:
    fate = (
        f"diverged in round {given.rounds}"
        if given.diverged
        else "ended with a higher loss than it started with"
    )
    return (
        f"The rate {given.lr:g} is too high: the pilot {fate}.{_limit(first)} Try {better.lr:g} "
        f"({_score(better)})."
    )


def on_steps(
    chosen: Trial, default: Trial, trials: Sequence[Trial], round_cost: float, rounds_are_fixed: bool
) -> str:
    """`default` is the best trial with the usual steps."""
    counts = ", ".join(map(str, sorted({trial.steps for trial in trials})))
    tried = (
        f"Local steps of {counts} were tried at equal cost, where a round of communication costs "
        f"{round_cost:g}"
    )
    if chosen.steps == default.steps:
        return f"{tried}, and none beat the usual {default.steps}."
    dearer = " The number of rounds is fixed, so the run will cost more." * (
        rounds_are_fixed and chosen.steps > default.steps
    )
    return (
        f"{tried}: {chosen.steps} did best ({_score_with_rounds(chosen)}), against the usual {default.steps} "
        f"({_score_with_rounds(default)}).{dearer}"
    )


def on_algorithm(chosen: Trial, fedavg: Trial, rivals: Sequence[Trial]) -> str:
    """`fedavg` is the best trial without a correction."""
    if chosen.algorithm == fedavg.algorithm:
        names = " or ".join(dict.fromkeys(trial.algorithm for trial in rivals))
        return f"The clients differ, but at equal cost fedavg was not beaten by {names}."
    return (
        f"The clients differ, and {chosen.algorithm} ({_score_with_rounds(chosen)}) beat fedavg "
        f"({_score_with_rounds(fedavg)})."
    )


def on_vacuous(bounds: Mapping[str, Any]) -> list[str]:
    return [
        says_nothing(theorem, float(bounds[theorem]["value"]), float(bounds[theorem]["start"]))
        for theorem in NAMES
        if bounds[theorem]["kind"] == VACUOUS
    ]


def on_drift(
    experiment: Experiment, verdict: Verdict, crossing: float, bounds: Mapping[str, Any]
) -> list[str]:
    sentences = []
    if crossing < 1.5:
        sentences.append(
            "Clients drift apart mostly because their data differ, from the first local step on."
        )
    elif crossing < math.inf:
        sentences.append(
            f"Clients drift apart mostly through minibatch noise up to {crossing:,.0f} local steps, and "
            "beyond that because their data differ."
        )
    steps = steps_where_drift_leads(verdict, experiment.settings.rounds)
    # Beyond its limit on the rate, the bound is all drift, whatever the problem.
    applies = verdict.convex(1).applies and bounds["convex"]["kind"] != VACUOUS
    if math.isfinite(steps + verdict.constants.zeta) and applies and verdict.clients > 1:
        kind = "a guarantee" if verdict.status_of("convex") == "guarantee" else "only an estimate"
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
