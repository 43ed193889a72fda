"""Why the advisor recommends what it does, in a few sentences."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from widefed.algorithms.optimizers import SGD
from widefed.convergence.measurement import Measurement
from widefed.convergence.verdict import BOUND_TITLES, VACUOUS, Verdict
from widefed.report.bounds import vacuous_sentence
from widefed.report.digits import significant
from widefed.studies.advise.bounds import steps_where_drift_leads
from widefed.studies.advise.trial import CLEAR_CHANGE, Trial
from widefed.text import count
from widefed.theory import participation_limit

NO_CORRECTION = "At this many steps the clients' differences add little drift, so fedavg needs no correction."


def _score(trial: Trial) -> str:
    if trial.diverged:
        return "diverged"
    loss, accuracy = trial.recent
    return f"loss {loss:.3g}, accuracy {accuracy:.1%}" if math.isfinite(accuracy) else f"loss {loss:.3g}"


def _score_and_rounds(trial: Trial) -> str:
    return "diverged" if trial.diverged else f"{_score(trial)} after {count(trial.rounds, 'round')}"


def _is_nearly_as_good(trial: Trial, best: Trial) -> bool:
    return trial.loss <= best.loss + CLEAR_CHANGE * abs(best.loss)


def on_tuned_lr(chosen: Trial, trials: Sequence[Trial], curvature: float | None, theorem_lr: float) -> str:
    centre = "the default"
    if not curvature:
        reason = "The loss has no curvature"
    elif isinstance(chosen.experiment.config.work.optimizer, SGD):
        reason = f"The curvature at the start is L = {significant(curvature)}"
        centre = f"1/L = {1 / curvature:.2g}"
    else:
        reason = "The curvature sets no scale for this optimiser"
    lrs = [trial.lr for trial in trials]
    text = f"{reason}, so the pilot tried learning rates around {centre}, from {min(lrs):g} to {max(lrs):g}."
    text += f" Of those, {chosen.lr:g} did best ({_score(chosen)})"
    if diverged := [trial.lr for trial in trials if trial.diverged and trial.lr > chosen.lr]:
        text += f", and {min(diverged):g} diverged"
    return f"{text}. Theorem 4.2.5 would use {theorem_lr:.2g}." if 0 < theorem_lr < math.inf else f"{text}."


def _limit(start: Measurement) -> str:
    return f" At the start, gradient descent is stable below 2/L = {2 / start.L:.2g}." if start.L else ""


def on_given_lr(given: Trial, start: Measurement) -> str:
    return f"The learning rate stays at {given.lr:g}, as given ({_score(given)} in the pilot).{_limit(start)}"


def on_lr_too_high(given: Trial, better: Trial, start: Measurement) -> str:
    symptom = f"diverged in round {given.rounds}" if given.diverged else "ended above its initial loss"
    remedy = f"Try {better.lr:g} ({_score(better)})."
    return f"The learning rate {given.lr:g} is too high: the pilot {symptom}.{_limit(start)} {remedy}"


def on_earlier_lr(earlier: Trial, chosen: Trial) -> str:
    """`earlier` is the trial at the learning rate of the run that advice was asked on."""
    subject = f"The run's learning rate {earlier.lr:g}"
    if earlier.lr == chosen.lr:
        return f"{subject} stays, because no other did better."
    scores = f"{_score_and_rounds(earlier)}, against {_score_and_rounds(chosen)} at {chosen.lr:g}"
    if _is_nearly_as_good(earlier, chosen):
        return f"{subject} is nearly as good as the best: {scores}."
    return f"{subject} is too {'low' if earlier.lr < chosen.lr else 'high'}: {scores}."


def on_steps(
    chosen: Trial, default: Trial, trials: Sequence[Trial], round_cost: float, fixed_rounds: bool
) -> str:
    """`default` is the best trial with the default number of steps."""
    counts = ", ".join(map(str, sorted({trial.steps for trial in trials})))
    text = f"The pilot tried {counts} local steps at equal cost, with round_cost={round_cost:g}"
    if chosen.steps == default.steps:
        return f"{text}, and none beat the default of {default.steps}."
    text += f". Of those, {chosen.steps} did best ({_score_and_rounds(chosen)}),"
    text += f" against the default of {default.steps} ({_score_and_rounds(default)})."
    if fixed_rounds and chosen.steps > default.steps:
        text += " The number of rounds is fixed, so the run will cost more."
    return text


def on_algorithm(chosen: Trial, fedavg: Trial, others: Sequence[Trial]) -> str:
    """`fedavg` is the best trial without a correction."""
    if chosen.algorithm == fedavg.algorithm:
        names = " or ".join(dict.fromkeys(trial.algorithm for trial in others))
        return f"The clients differ, but at equal cost fedavg was not beaten by {names}."
    winner, loser = (f"{each.algorithm} ({_score_and_rounds(each)})" for each in (chosen, fedavg))
    if _is_nearly_as_good(fedavg, chosen):
        return (
            f"The clients differ, and {winner} did only a little better than {loser}. The pilot has one "
            "seed, so fedavg may do as well."
        )
    return f"The clients differ, and {winner} beat {loser}."


def on_missing_bounds(clause: str) -> str:
    return f"No bounds are given. They are about clients that start from one model, but {clause}."


def on_theory(verdict: Verdict, rounds: int, crossover: float, bounds: Mapping[str, Any]) -> Iterator[str]:
    """Where the drift comes from, and what the bounds say."""
    if crossover < 1.5:
        yield "Clients drift apart mostly because their data differ, from the first local step on."
    elif crossover < math.inf:
        yield (
            f"Clients drift apart mostly through minibatch noise up to {crossover:,.0f} local steps, and "
            "beyond that because their data differ."
        )
    steps = steps_where_drift_leads(verdict, rounds)
    # Beyond its limit on the learning rate, the bound is all drift, whatever the problem.
    applies = verdict.convex(1).applies and bounds["convex"]["kind"] != VACUOUS
    if math.isfinite(steps + verdict.constants.zeta) and applies and verdict.clients > 1:
        kind = "only an estimate" if verdict.unmet("convex") else "a guarantee"
        limit = count(int(steps), "local step")
        yield f"In the convex bound, which is {kind} here, drift is most of the error beyond {limit}."
    nonconvex = bounds["nonconvex"]
    if nonconvex["kind"] != VACUOUS and (sampling := nonconvex["terms"].get("sampling")):
        kind = "only an estimate" if verdict.unmet("nonconvex") else "a guarantee"
        yield (
            f"In the non-convex bound, which is {kind} here, {sampling / nonconvex['value']:.0%} of the "
            "error comes from sampling the clients. A larger per_round lessens that."
        )
    if (published := bounds.get("participation")) and published["kind"] != VACUOUS:
        kind = "a guarantee" if published["kind"] == "guarantee" else "only an estimate"
        yield (
            "widefed's own bound for sampled cohorts allows a mean ‖∇F‖² of "
            f"{significant(nonconvex['value'])}. Theorem 1 of Jhunjhunwala et al. (2022), which is {kind} "
            f"here and needs a learning rate of at most {significant(verdict.apply(participation_limit))}, "
            f"allows {significant(published['value'])}."
        )
    if stable := bounds.get("stability_limit"):
        ending = ""
        if point := bounds.get("fixed_point"):
            place = f"{significant(point['value'], 3)} from" if point["value"] else "at"
            ending = f", and without noise ends {place} the optimum"
        yield (
            "On this quadratic, plain FedAvg with every client in every round is stable below a learning "
            f"rate of {stable['value']:.4g}{ending}."
        )
    for theorem in BOUND_TITLES:
        if bounds[theorem]["kind"] == VACUOUS:
            yield vacuous_sentence(theorem, bounds[theorem]["value"], bounds[theorem]["start"])
