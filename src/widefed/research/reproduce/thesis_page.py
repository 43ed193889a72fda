"""The thesis' figures 4.2 to 4.5, and the tables around them."""

from collections.abc import Iterator, Mapping
from functools import partial
from itertools import product
from typing import NamedTuple

import pandas as pd

from widefed.io.result import RunRecord
from widefed.report import figures, run_text
from widefed.report.page import Section
from widefed.report.run_text import MISSING
from widefed.report.table import Table
from widefed.research.reproduce.folder import ReproductionFolder
from widefed.research.reproduce.jobs import CLIENT_CURVES
from widefed.research.reproduce.verdicts import ROUNDS_FACTOR, Claim, claims_table
from widefed.text import count

ACCURACY, LOSS, SPEED = "test accuracy", "test loss", "rounds to a good accuracy"
# The thesis does not say what a good accuracy is.
GOOD_ACCURACY, OTHER_GOOD_ACCURACIES = 0.9, (0.8, 0.95)
NEARBY_ROUNDS = 10
PARTITIONS = {"iid": "IID", "shards": "skewed"}
OPTIMIZERS = {"sgd": "SGD", "adam": "Adam"}
FIGURES = {"test_accuracy": "4.2", "train_loss": "4.3", "test_loss": "4.4"}


class Variant(NamedTuple):
    model: str
    optimizer: str
    partition: str


def sections(
    folder: ReproductionFolder, runs: Mapping[Variant, RunRecord], claims: list[Claim], at: int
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
            f"ten points for a round, so the median within {NEARBY_ROUNDS} rounds is given as nearby. It "
            "plays no part in the verdict.",
        ],
        table=claims_table(claims, ACCURACY),
    )
    yield Section(f"Test loss at round {at}", "Met if ours is no higher.", table=claims_table(claims, LOSS))
    yield Section(
        "Rounds to a good accuracy",
        f"The thesis does not say what is good. We take {GOOD_ACCURACY:.0%}, and a count is met within a "
        f"factor of {ROUNDS_FACTOR}, either way. The range of a missed count also has "
        f"{' and '.join(f'{each:.0%}' for each in OTHER_GOOD_ACCURACIES)}.",
        table=claims_table(claims, SPEED),
    )
    models = list(dict.fromkeys(job.settings["model"] for job in folder.jobs))
    for optimizer in OPTIMIZERS:
        if any(variant.optimizer == optimizer for variant in runs):
            yield _learning_curves(runs, models, optimizer)
    yield from _client_curves(folder)
    if runs:
        yield _client_tests(runs)
        yield _optimizers_and_time(runs)


def _learning_curves(runs: Mapping[Variant, RunRecord], models: list[str], optimizer: str) -> Section:
    plots = {}
    for (column, number), (partition, label) in product(FIGURES.items(), PARTITIONS.items()):
        # A model that was not run has an empty curve, so that the others keep their colours.
        metrics = dict.fromkeys(models, pd.DataFrame(columns=["round", column], dtype=float))
        for model in models:
            if result := runs.get(Variant(model, optimizer, partition)):
                metrics[model] = result.metrics
        heading = run_text.heading(column)
        figure = partial(figures.learning_curves, metrics, [column], heading)
        plots[f"{column}_{optimizer}_{partition}"] = f"Figure {number}: {heading.lower()}, {label}", figure
    text = (
        "Train loss is the mean over the cohort's local steps. A skewed client soon fits its own two labels, "
        "so that loss lies far below the global model's."
    )
    return Section(f"Learning curves with {OPTIMIZERS[optimizer]}", text if optimizer == "sgd" else "", plots)


def _client_curves(folder: ReproductionFolder) -> Iterator[Section]:
    plots = {}
    jobs = [job for job in folder.jobs if job.scores_clients and job.name in folder.done]
    for column, job in product(("accuracy", "loss"), jobs):
        by_client = folder.read_table(job.name, CLIENT_CURVES).groupby("client", sort=False)
        curves = {f"client {client}": rows for client, rows in by_client}
        figure = partial(figures.learning_curves, curves, [column], f"{column.capitalize()} on own rows")
        partition = job.settings["partition"]
        plots[f"clients_{column}_{partition}"] = f"Figure 4.5: {column}, {PARTITIONS[partition]}", figure
    if plots:
        text = "The global mlp1 is scored on each client's own rows after every round."
        yield Section("Ten clients' own curves", text, plots)


def _client_tests(runs: Mapping[Variant, RunRecord]) -> Section:
    rows = [
        [*variant, *(f"{value:.1%}" for value in result.clients["accuracy"].quantile([0, 0.1, 0.5, 1]))]
        for variant, result in runs.items()
        if result.clients is not None
    ]
    header = ["Model", "Optimiser", "Split", "Worst", "10th percentile", "Median", "Best"]
    text = "This is the final model's accuracy on each client's own training rows."
    return Section("Each client's test", text, table=Table("", header, rows, 3))


def _optimizers_and_time(runs: Mapping[Variant, RunRecord]) -> Section:
    rows = []
    for model, partition in dict.fromkeys((variant.model, variant.partition) for variant in runs):
        pair = [runs.get(Variant(model, optimizer, partition)) for optimizer in OPTIMIZERS]
        parameters = next(filter(None, pair)).summary["parameters"]
        accuracies = [_last_accuracy(each) if each else MISSING for each in pair]
        times = [run_text.duration(each.summary["train_seconds"]) if each else MISSING for each in pair]
        rows.append([model, partition, f"{parameters:,}", *accuracies, *times])
    summaries = [result.summary for result in runs.values()]
    devices = {
        count(each["threads"], "CPU thread") if each["device"] == "cpu" else each["device"]
        for each in summaries
    }
    header = [f"{name}: {what}" for what in ("last accuracy", "time") for name in OPTIMIZERS.values()]
    return Section(
        "SGD beside Adam, and compute time",
        "Both take the thesis' learning rate of 0.01, which is ten times Adam's usual one. Time is that of "
        f"all rounds without evaluation, on {' and '.join(sorted(devices))}. The thesis gives no times.",
        table=Table("", ["Model", "Split", "Parameters", *header], rows, 2),
    )


def _last_accuracy(result: RunRecord) -> str:
    if result.summary["status"] == "diverged":
        return "diverged"
    return f"{run_text.number('accuracy', result.summary['test_accuracy'])} at round {len(result.metrics)}"
