"""The thesis' figures 4.2 to 4.5, and the tables around them."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import pandas as pd
from matplotlib.figure import Figure

from widefed.io.result import Result
from widefed.report import figures, run_text
from widefed.report.page import Section
from widefed.report.paper import Table
from widefed.research.reproduce.folder import ReproductionFolder
from widefed.research.reproduce.jobs import CLIENT_CURVES
from widefed.research.reproduce.verdicts import ROUNDS_FACTOR, Claim, claims_table

ACCURACY, LOSS, SPEED = "test accuracy", "test loss", "rounds to a good accuracy"
# The thesis does not say what a good accuracy is.
GOOD = 0.9
NEAR = 10
SPLITS = {"iid": "IID", "shards": "skewed"}
OPTIMIZERS = {"sgd": "SGD", "adam": "Adam"}
FIGURES = {"test_accuracy": "4.2", "train_loss": "4.3", "test_loss": "4.4"}


class Cell(NamedTuple):
    model: str
    optimizer: str
    partition: str


def sections(
    shelf: ReproductionFolder, runs: Mapping[Cell, Result], claims: list[Claim], at: int
) -> Iterator[Section]:
    yield Section(
        f"Test accuracy at round {at}",
        [
            "The thesis gives one figure for each kind of model, and does not say for which split or "
            "optimiser, so it stands beside each. It is met if ours is at least as high.",
            "The thesis gives no batch size, and calls its E = 5 epochs in one place and steps in another. "
            "We take batches of 10, epochs, and two single-label shards for each skewed client. With "
            "steps, it would need more rounds.",
            "Every run has one seed, and so the same cohorts. On skewed data one lopsided cohort can cost "
            f"ten points for a round, so the median within {NEAR} rounds is given as nearby. It has no say "
            "in the verdict.",
        ],
        table=claims_table(claims, ACCURACY),
    )
    yield Section(f"Test loss at round {at}", "Met if ours is no higher.", table=claims_table(claims, LOSS))
    yield Section(
        "Rounds to a good accuracy",
        f"The thesis does not say what is good. We take {GOOD:.0%}, and a count is met within a factor of "
        f"{ROUNDS_FACTOR}, either way.",
        table=claims_table(claims, SPEED),
    )
    models = list(dict.fromkeys(job.settings["model"] for job in shelf.jobs))
    for optimizer in OPTIMIZERS:
        if any(cell.optimizer == optimizer for cell in runs):
            yield _curves(runs, models, optimizer)
    yield from _followed_clients(shelf)
    if runs:
        yield _client_tests(runs)
        yield _optimizers_and_time(runs)


def _curves(runs: Mapping[Cell, Result], models: list[str], optimizer: str) -> Section:
    drawn = {}
    for column, number in FIGURES.items():
        for split, label in SPLITS.items():
            # A model that was not run keeps its place, so that the others keep their colours.
            cells = (Cell(model, optimizer, split) for model in models)
            metrics = {
                cell.model: runs[cell].metrics
                if cell in runs
                else pd.DataFrame(columns=["round", column], dtype=float)
                for cell in cells
            }
            drawn[f"{column}_{optimizer}_{split}"] = (
                f"Figure {number}: {run_text.heading(column).lower()}, {label}",
                figures.learning_curves(metrics, [column], run_text.heading(column)),
            )
    return Section(
        f"Learning curves with {OPTIMIZERS[optimizer]}",
        "Train loss is the mean over the cohort's local steps. A skewed client soon fits its own two labels, "
        "so that loss lies far below the global model's." * (optimizer == "sgd"),
        drawn,
    )


def _followed_clients(shelf: ReproductionFolder) -> Iterator[Section]:
    drawn: dict[str, tuple[str, Figure | None]] = {}
    for column in ("accuracy", "loss"):
        for job in shelf.jobs:
            if job.follows_clients and shelf.has(job.name):
                split, by_client = (
                    job.settings["partition"],
                    shelf.table(job.name, CLIENT_CURVES).groupby("client"),
                )
                curves = {f"client {client}": rows for client, rows in by_client}
                drawn[f"clients_{column}_{split}"] = (
                    f"Figure 4.5: {column}, {SPLITS[split]}",
                    figures.learning_curves(curves, [column], f"{column.capitalize()} on own rows"),
                )
    if drawn:
        yield Section(
            "Ten clients' own curves", "The global mlp1 on each one's rows, after every round.", drawn
        )


def _client_tests(runs: Mapping[Cell, Result]) -> Section:
    rows = [
        [*cell, *(f"{value:.1%}" for value in result.clients["accuracy"].quantile([0, 0.1, 0.5, 1]))]
        for cell, result in runs.items()
        if result.clients is not None
    ]
    return Section(
        "Each client's test",
        "The final model's accuracy on each client's own training rows.",
        table=Table(
            "", ["Model", "Optimiser", "Split", "Worst", "10th percentile", "Median", "Best"], rows, 3
        ),
    )


def _optimizers_and_time(runs: Mapping[Cell, Result]) -> Section:
    rows = []
    for model, split in dict.fromkeys((cell.model, cell.partition) for cell in runs):
        pair = [runs.get(Cell(model, optimizer, split)) for optimizer in OPTIMIZERS]
        ends = [_last_accuracy(each) if each else run_text.MISSING for each in pair]
        times = [
            run_text.duration(each.summary["train_seconds"]) if each else run_text.MISSING for each in pair
        ]
        rows.append([model, split, f"{next(filter(None, pair)).summary['parameters']:,}", *ends, *times])
    places = {
        f"{each.summary['threads']} CPU threads"
        if each.summary["device"] == "cpu"
        else each.summary["device"]
        for each in runs.values()
    }
    header = [f"{name}: {what}" for what in ("last accuracy", "time") for name in OPTIMIZERS.values()]
    return Section(
        "SGD beside Adam, and compute time",
        "Both take the thesis' rate of 0.01, which is ten times Adam's usual one. Time is that of all rounds "
        f"without evaluation, on {' and '.join(sorted(places))}. The thesis gives no times.",
        table=Table("", ["Model", "Split", "Parameters", *header], rows, 2),
    )


def _last_accuracy(result: Result) -> str:
    diverged = result.summary["status"] == "diverged"
    return "diverged" if diverged else run_text.number("accuracy", result.summary["test_accuracy"])
