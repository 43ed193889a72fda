"""At equal bytes, when do mixing or the barycentre beat averaging?"""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

import pandas as pd

from widefed.report import figures
from widefed.report.digits import with_margin
from widefed.report.page import Section
from widefed.report.table import Table
from widefed.research.flow import theorems
from widefed.research.flow.experiment import Findings, Outcome
from widefed.research.flow.federated.training import FederatedSetup, SeedStack, result_rows
from widefed.research.flow.settings import Federated
from widefed.research.flow.statistics import mean_with_margin

ALTERNATIVES = ("mixture", "barycentre")
AGGREGATES = ("mean", *ALTERNATIVES)
STARTS = ("shared", "independent")
LOCAL_WORK: dict[str, Any] = {"local_steps": 100, "batch_size": 10, "lr": 0.02}


def answer(setup: FederatedSetup) -> Findings:
    rounds = setup.settings.rounds
    cases = list(itertools.product(setup.real_problems, STARTS, AGGREGATES))
    setup.context.start_progress("Averaging, mixing and the barycentre", len(cases) * rounds, "Round")
    results = pd.DataFrame([row for case in cases for row in _train(setup, *case)])
    table = _gains(results, rounds)
    sentences = []
    for name in ALTERNATIVES:
        significant = table[table[name].abs() > table[f"{name}_margin"]]
        wins = [
            f"{row['problem']} from {row['start']} starts after round {row['round']} "
            f"({with_margin(row[name], row[f'{name}_margin'], signed=True)} points)"
            for row in significant[significant[name] > 0].to_dict("records")
        ]
        sentences.append(
            f"At equal bytes, {name} clearly loses to averaging in {len(significant) - len(wins)} of "
            f"{len(table)} cases, and the difference is within noise in {len(table) - len(significant)}."
        )
        if wins:
            sentences[-1] += f" It clearly wins on {'; '.join(wins)}."
    summary = {"against_mean": table.to_dict("records")}
    return Findings(results, sentences, summary)


def _train(setup: FederatedSetup, problem: str, start: str, aggregate: str) -> Iterator[dict[str, Any]]:
    width, method = setup.settings.width, {"start": start, "aggregate": aggregate}
    settings = LOCAL_WORK | method | setup.real_problems[problem]
    stack = SeedStack(setup.experiments({}, model=f"wide:width={width}", **settings), setup.context)
    for number, models in enumerate(stack.rounds(), 1):
        accuracy = stack.test_scores(models)["accuracy"]
        yield from result_rows(
            accuracy, "test_accuracy", problem=problem, width=width, round=number, **method
        )


def _gains(results: pd.DataFrame, rounds: int) -> pd.DataFrame:
    """After the first round and the last."""
    groups = results[results["round"].isin([1, rounds])].groupby(["problem", "start", "round"], sort=False)
    return pd.DataFrame([_gains_over_mean(group) for _, group in groups])


def _gains_over_mean(table: pd.DataFrame) -> dict[str, Any]:
    """The gains are in points of accuracy, and are paired by seed."""
    points = 100 * table.pivot(index="repeat", columns="aggregate", values="value")
    row = {key: table[key].iloc[0] for key in ("problem", "start", "round")}
    row["mean"], row["mean_margin"] = mean_with_margin(points["mean"])
    for name in ALTERNATIVES:
        row[name], row[f"{name}_margin"] = mean_with_margin(points[name] - points["mean"])
    return row


def sections(outcome: Outcome, settings: Federated) -> Iterator[Section]:
    results, width = outcome.results, settings.width
    curves = {}
    groups = results.rename(columns={"value": "test_accuracy"}).groupby(["problem", "start"], sort=False)
    for number, ((problem, start), group) in enumerate(groups, 1):
        runs = {
            name: [each.reset_index() for _, each in group[group["aggregate"] == name].groupby("repeat")]
            for name in AGGREGATES
        }
        figure = partial(figures.seed_bands, runs, "test_accuracy", "Test accuracy", None)
        curves[f"aggregation_{number}"] = f"On {problem}, from {start} starts", figure
    header = ["Problem", "Starts", "Round", "Averaging", "Mixture", "Barycentre"]
    rows = [
        [row["problem"], row["start"], row["round"], with_margin(row["mean"], row["mean_margin"]) + "%"]
        + [with_margin(row[name], row[f"{name}_margin"], signed=True) for name in ALTERNATIVES]
        for row in _gains(results, settings.rounds).to_dict("records")
    ]
    yield Section(
        "When do mixing or the barycentre beat averaging?",
        f"Ten clients take {LOCAL_WORK['local_steps']} steps a round on a mean-field network of width "
        f"{width:,}. The mixture is resampled to that width, so a round sends the same bytes under all "
        "three. Where each neuron is matched with its own copies, the barycentre is the mean and hides its "
        "curve. Bands and margins are 95% intervals over seeds."
        + (f" {figures.TWO_SEEDS}" if settings.repeats == 2 else ""),
        curves,
        Table("Test accuracy under averaging, and the others' gain in points", header, rows, 2),
        wide=True,
        statements=[theorems.MIXING],
    )
