"""The sentence with which a sweep's report opens. Only validation data may name a best setting."""

import pandas as pd

from widefed.report.findings import Score, commonest_score, main_columns, range_sentence, score_name
from widefed.report.intervals import mean_and_margin
from widefed.studies.sweep.conclusions import legend, score_text
from widefed.studies.sweep.record import PROBLEM_SETTINGS, SweepRecord, validation_scores
from widefed.text import count


def finding(sweep: SweepRecord) -> str:
    rows, columns = sweep.table.to_dict("records"), _main_columns(sweep)
    if not (score := commonest_score(columns)):
        return "No run has finished with a score."

    def first_score(position: int) -> str:
        column = next(iter(columns[position].values()))
        return f"{score_name(column)} is {score_text(rows[position], column)}"

    if len(rows) == 1:
        return f"Over {count(rows[0]['finished'], 'seed')}, {first_score(0)}."
    if names_one_best(sweep) and columns[best := sweep.best.index[0]]:
        sentence = (
            f"Of {len(rows):,} settings, {legend(sweep, rows[best])} is best on validation data, and with it "
            f"{first_score(best)}"
        )
        if rivals := _within_noise(sweep, best):
            sentence += f", but its lead over {rivals:,} of the others is within the seeds' noise"
        return f"{sentence}."
    scores = [
        Score(row[column], score_text(row, column), column, legend(sweep, row))
        for row, own in zip(rows, columns, strict=True)
        if (column := own.get(score))
    ]
    return range_sentence(score, scores, len(rows), "settings")


def names_one_best(sweep: SweepRecord) -> bool:
    """Whether one setting is best of all. Each problem has a best of its own."""
    problem = [key for key in sweep.compared if key.partition(".")[0] in PROBLEM_SETTINGS]
    return len(sweep.best) == 1 and all(sweep.table[key].nunique() == 1 for key in problem)


def _main_columns(sweep: SweepRecord) -> list[dict[str, str]]:
    """For each setting, those of its finished runs' `main_columns` that have a mean."""
    found = []
    for row, runs in zip(sweep.table.to_dict("records"), sweep.members(), strict=True):
        first = next((sweep.results[run] for run in runs if sweep.runs["status"][run] == "finished"), None)
        own = main_columns(first) if first else {}
        found.append({name: column for name, column in own.items() if pd.notna(row[column])})
    return found


def _within_noise(sweep: SweepRecord, best: int) -> int:
    """How many others the best does not beat by a paired 95% interval of the validation score."""
    scores = validation_scores(sweep.runs).dropna(axis="columns", how="all").iloc[:, 0].to_numpy()
    by_seed = pd.DataFrame([scores[runs] for runs in sweep.members()])
    leads, margins = mean_and_margin(by_seed.drop(index=best) - by_seed.iloc[best])
    return int((leads.abs() <= margins).sum())
