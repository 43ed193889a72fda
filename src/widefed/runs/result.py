"""What a run leaves: in memory as a `Result`, and in its folder as the same thing in files."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from widefed.errors import InputError, one_line
from widefed.runs import folder as files
from widefed.runs.config import as_table, read_config
from widefed.runs.tables import METRICS_COLUMNS, REMEDY, read_csv

if TYPE_CHECKING:
    from torch import nn

SUMMARY_KEYS = ("status", "rounds", "parameters", "clients", "executor", "executor_reason", "versions")


@dataclass(frozen=True)
class Result:
    """`metrics`, `clients` and `labels` have the columns of the CSV files of those names."""

    settings: Mapping[str, Any] = field(repr=False)
    summary: Mapping[str, Any]
    metrics: pd.DataFrame = field(repr=False)
    clients: pd.DataFrame | None = field(repr=False)
    labels: pd.DataFrame | None = field(repr=False)
    model: "nn.Module | None" = field(repr=False)
    folder: Path | None


def read_result(folder: Path) -> Result:
    """A folder's tables, without its model. The run may be unfinished. Nothing in it is executed."""
    files.require_run(folder)
    summary = _read_summary(folder / files.SUMMARY)
    ended = summary["status"] != "unfinished"
    labels = folder / files.LABELS
    return Result(
        settings=as_table(read_config(folder / files.CONFIG)),
        summary=summary,
        metrics=read_csv(folder / files.METRICS, METRICS_COLUMNS),
        clients=read_csv(folder / files.CLIENTS, ["client", "examples", "loss", "accuracy"])
        if ended
        else None,
        labels=read_csv(labels, ["client", "label", "examples"]) if labels.exists() else None,
        model=None,
        folder=folder,
    )


def _read_summary(path: Path) -> dict[str, Any]:
    try:
        summary = dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"{path} is damaged or unreadable ({one_line(error)}). {REMEDY}") from None
    if "format" in summary:
        files.require_format(summary["format"], path)
    for key in ("format", *SUMMARY_KEYS):
        if key not in summary:
            raise InputError(f"{path} has no {key!r}. {REMEDY}")
    return summary
