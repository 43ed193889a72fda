"""A run's figures in words, for the page and the terminal alike."""

import math
import os
from collections.abc import Sequence
from typing import Any

from rich.filesize import decimal

from widefed.runs.result import Result
from widefed.runs.settings import FROM_PYTHON, short_name

MISSING = "–"
# In the order in which pages show them.
SHOWN_SCORES = ("test_accuracy", "test_loss", "validation_accuracy", "validation_loss", "train_loss")


def heading(column: str) -> str:
    return column.replace("_", " ").capitalize()


def number(column: str, value: Any) -> str:
    if value is None or math.isnan(value):
        return MISSING
    if column.endswith("accuracy"):
        return f"{value:.2%}"
    return f"{value:.4g}" if column.endswith("loss") else f"{int(value):,}"


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.3g} s"
    return f"{seconds / 60:.1f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def title(result: Result) -> str:
    settings = result.settings
    model = "Your model" if settings["model"] == FROM_PYTHON else short_name(settings["model"])
    data = "your data" if settings["data"] == FROM_PYTHON else short_name(settings["data"])
    return f"{model} on {data}"


def method(result: Result) -> str:
    settings = result.settings
    count, unit = (
        (settings["local_steps"], "step")
        if "local_steps" in settings
        else (settings.get("local_epochs"), "epoch")
    )
    split = f" ({short_name(str(settings['partition']))})" if "partition" in settings else ""
    return (
        f"{settings['algorithm']} over {result.summary['clients']:,} clients{split}, "
        f"{settings['per_round']} of them each round, with {count} "
        f"local {unit}{'' if count == 1 else 's'} "
        f"at batch size {settings['batch_size']} and rate {settings['lr']}."
    )


def headline(result: Result) -> dict[str, str]:
    """The last round's scores, and what the run cost."""
    metrics = result.metrics
    figures = {}
    for column in SHOWN_SCORES:
        if len(values := metrics[column].dropna()):
            figures[heading(column)] = number(column, values.iloc[-1])
    return figures | {
        "Rounds": f"{len(metrics):,}",
        "Training time": duration(metrics["train_seconds"].sum()),
        "Sent by clients": decimal(int(metrics["bytes_up"].sum())),
    }


def cautions(result: Result) -> list[str]:
    """What a reader must know before trusting the figures."""
    metrics, summary = result.metrics, result.summary
    notes = []
    if summary["status"] == "diverged":
        notes.append(summary["failure"])
    if summary["status"] == "unfinished":
        notes.append(
            f"The run is unfinished: {len(metrics):,} of {result.settings['rounds']:,} rounds are done."
        )
    if rejected := metrics["rejected"].sum():
        notes.append(f"Client updates rejected because they were not finite: {rejected:,}.")
    if empty := (metrics["accepted"] == 0).sum():
        notes.append(f"Rounds that changed nothing because the cohort had no examples: {empty:,}.")
    return notes


def differing_settings(results: Sequence[Result]) -> list[str]:
    keys = dict.fromkeys(key for result in results for key in result.settings)
    return [key for key in keys if len({str(result.settings.get(key)) for result in results}) > 1]


def run_names(results: Sequence[Result]) -> list[str]:
    """Folders' own names where they tell the runs apart, and otherwise their paths."""
    folders = [result.folder.resolve() for result in results if result.folder]
    names = [folder.name for folder in folders]
    if len(set(names)) == len(results):
        return names
    shared = os.path.commonpath(folders)
    return [str(folder.relative_to(shared)) for folder in folders]
