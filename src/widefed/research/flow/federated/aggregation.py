"""At equal bytes, when do mixing or the barycentre beat averaging?"""

import itertools
from collections.abc import Iterator
from typing import Any

import pandas as pd

from widefed.report import figures
from widefed.report.page import Section
from widefed.report.paper import Table
from widefed.research.flow.common import Findings
from widefed.research.flow.federated.bench import Bench, mean_with_margin, rows_of

AGGREGATES, STARTS = ("mean", "mixture", "barycentre"), ("shared", "independent")
WORK: dict[str, Any] = {"local_steps": 100, "batch_size": 10, "lr": 0.02}


def answer(bench: Bench) -> Findings:
    cases = list(itertools.product(bench.splits(), STARTS, AGGREGATES))
    bench.lab.begin("Averaging, mixing and the barycentre", len(cases) * bench.settings.rounds, "Round")
    results = pd.DataFrame([row for case in cases for row in _case(bench, *case)])
    ends = results[results["round"].isin([1, bench.settings.rounds])]
    table = pd.DataFrame(
        [_against_mean(own) for _, own in ends.groupby(["problem", "start", "round"], sort=False)]
    )
    sentences = []
    for name in AGGREGATES[1:]:
        clear = table[table[name].abs() > table[f"{name}_margin"]]
        wins = "; ".join(
            f"{row['problem']} from {row['start']} starts after round {row['round']} ({row[name]:+.1f} "
            "points)"
            for row in clear[clear[name] > 0].to_dict("records")
        )
        losses = int((clear[name] < 0).sum())
        sentences.append(
            f"At equal bytes, {name} clearly loses to averaging in {losses} of {len(table)} cases, and the "
            f"difference is within noise in {len(table) - len(clear)}."
            + f" It clearly wins on {wins}."
            * bool(wins)
        )
    return Findings(
        results,
        sentences,
        lambda: _sections(results, table, bench.settings.width),
        {"against_mean": table.to_dict("records")},
    )


def _case(bench: Bench, problem: str, start: str, aggregate: str) -> Iterator[dict[str, Any]]:
    width = bench.settings.width
    experiments = bench.experiments(
        {}, model=f"wide:width={width}", start=start, aggregate=aggregate, **WORK, **bench.splits()[problem]
    )
    engine, test = bench.engine(experiments), experiments[0].federation.test
    assert test is not None
    for number, models in enumerate(bench.models_by_round(experiments, engine), 1):
        accuracies = [
            each.scorer(engine).score(model, test).pooled()[1]
            for each, model in zip(experiments, models, strict=True)
        ]
        yield from rows_of(
            accuracies,
            "test_accuracy",
            problem=problem,
            start=start,
            aggregate=aggregate,
            width=width,
            round=number,
        )


def _against_mean(table: pd.DataFrame) -> dict[str, Any]:
    """In points of accuracy, paired by seed."""
    points = 100 * table.pivot(index="repeat", columns="aggregate", values="value")
    row = {
        "problem": table["problem"].iloc[0],
        "start": table["start"].iloc[0],
        "round": int(table["round"].iloc[0]),
        "mean": points["mean"].mean(),
    }
    for name in AGGREGATES[1:]:
        row[name], row[f"{name}_margin"] = mean_with_margin((points[name] - points["mean"]).tolist())
    return row


def _sections(results: pd.DataFrame, table: pd.DataFrame, width: int) -> Iterator[Section]:
    pictures = {}
    for position, (_, own) in enumerate(
        results.rename(columns={"value": "test_accuracy"}).groupby(["problem", "start"], sort=False), 1
    ):
        runs = {
            name: [each.reset_index() for _, each in own[own["aggregate"] == name].groupby("repeat")]
            for name in AGGREGATES
        }
        caption = f"{own['problem'].iloc[0]}, {own['start'].iloc[0]} starts"
        pictures[f"aggregation_{position}"] = (
            caption[0].upper() + caption[1:],
            figures.seed_bands(runs, "test_accuracy", "Test accuracy", None),
        )
    rows = [
        [
            row["problem"],
            row["start"],
            row["round"],
            f"{row['mean']:.1f}%",
            *(f"{row[name]:+.1f} ± {row[f'{name}_margin']:.1f}" for name in AGGREGATES[1:]),
        ]
        for row in table.to_dict("records")
    ]
    yield Section(
        "When do mixing or the barycentre beat averaging?",
        f"Ten clients take {WORK['local_steps']} steps a round on a mean-field network of width {width:,}. "
        "The mixture is resampled to that width, so a round sends the same bytes under all three. Where "
        "each neuron is matched with its own copies, the barycentre is the mean and hides its curve. Bands "
        "and margins are 95% intervals over seeds.",
        pictures,
        Table(
            "Test accuracy under averaging, and the others' gain in points",
            ["Problem", "Starts", "Round", "Averaging", "Mixture", "Barycentre"],
            rows,
            2,
        ),
        wide=True,
    )
