"""The sentence with which the report on one run, or on several, opens."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from widefed.io.result import RunRecord
from widefed.io.summary import final_scores, spent_epsilon
from widefed.report import run_text
from widefed.report.constant import beside_constant, shortfall
from widefed.text import count

PERSONAL = "personal_"


def main_columns(result: RunRecord) -> dict[str, str]:
    """The column of each score that a run has. Clients use their personal models, so those come first.

    A global model that never trains some of its layers does not count.
    """
    scores, columns = final_scores(result), {}
    for name in run_text.SHOWN_SCORES:
        if math.isfinite(scores.get(PERSONAL + name, math.nan)):
            columns[name] = PERSONAL + name
        elif math.isfinite(scores[name]) and (name == "train_loss" or not result.summary["kept_local"]):
            columns[name] = name
    return columns


def commonest_score(columns: Sequence[Mapping[str, str]]) -> str | None:
    """The first score that the most runs have, given their `main_columns`."""
    totals = {name: sum(name in each for each in columns) for name in run_text.SHOWN_SCORES}
    return max(totals, key=totals.__getitem__) if any(columns) else None


def score_name(column: str) -> str:
    return run_text.spelled(column).replace("personal", "the personal models'")


def run_finding(result: RunRecord) -> str:
    summary, done = result.summary, len(result.metrics)
    if summary["status"] == "diverged":
        return f"The run diverged after {count(done, 'round')}."
    when = f"After {count(done, 'round')}"
    if summary["status"] == "unfinished":
        when = f"After {done:,} of {count(result.settings['rounds'], 'round')}"
        if best := summary.get("best_round"):
            when += f", in round {best:,}, which was best on the validation rows"
    elif best := summary.get("best_round"):
        when = f"In round {best:,} of {done:,}, which was best on the validation rows"
    if not (columns := list(main_columns(result).values())):
        return f"{when}, the run has no scores."
    column, value = columns[0], final_scores(result)[columns[0]]
    sentence = f"{when}, {score_name(column)} is {run_text.number(column, value)}"
    if column in ("test_accuracy", "test_loss") and (scores := beside_constant(summary)):
        return (
            f"{when}, {scores.score} is {scores.own}, against {scores.constant} for always predicting "
            f"{scores.prediction}. {shortfall(summary, is_named=True)}"
        ).rstrip()
    if summary.get("private") and not column.startswith(PERSONAL):  # ε covers the global model.
        sentence += f", at ε = {run_text.epsilon(spent_epsilon(result))} and δ = {summary['delta']:g}"
    return f"{sentence}."


class Score(NamedTuple):
    value: float
    text: str
    column: str
    owner: str  # The name of a run or of a setting.

    def __str__(self) -> str:
        models = ", by personal models" if self.column.startswith(PERSONAL) else ""
        return f"{self.text} ({self.owner}{models})"


def runs_finding(runs: Mapping[str, RunRecord]) -> str:
    columns = {name: main_columns(run) for name, run in runs.items() if run.summary["status"] == "finished"}
    if not (score := commonest_score(list(columns.values()))):
        return f"None of the {len(runs):,} runs has finished with a score."
    scores = []
    for name, own in columns.items():
        if column := own.get(score):
            value = final_scores(runs[name])[column]
            scores.append(Score(value, run_text.number(column, value), column, name))
    return range_sentence(score, scores, len(runs), "runs")


def range_sentence(name: str, scores: Sequence[Score], total: int, noun: str) -> str:
    """`scores` has one for each of the `total` that finished with the score of this name."""
    low, high, name = min(scores), max(scores), run_text.spelled(name)
    if len(scores) == 1:
        return f"Only one of {total:,} {noun} finished with a {name}, which is {low}."
    scope = f"Across {total:,} {noun}"
    if len(scores) < total:
        scope = f"Across the {len(scores):,} of {total:,} {noun} that finished with this score"
    if low.text == high.text:
        return f"{scope}, {name} is the same, at {low.text}."
    return f"{scope}, {name} ranges from {low} to {high}."
