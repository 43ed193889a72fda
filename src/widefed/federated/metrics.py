"""The metrics that a run records after each round."""

import math
from collections.abc import Mapping
from typing import Any

from widefed.config.settings import FROM_PYTHON

Row = Mapping[str, float]

COUNTS = ("round", "bytes_up", "bytes_down", "accepted", "rejected", "dropped", "late")
HELD_OUT_SCORES = ("test_loss", "test_accuracy", "validation_loss", "validation_accuracy")
PERSONAL_SCORES = tuple(f"personal_{name}" for name in HELD_OUT_SCORES)
METRICS_COLUMNS = (
    *("round", "train_loss", "test_loss", "test_accuracy", "train_seconds", "bytes_up", "bytes_down"),
    *("validation_loss", "validation_accuracy", "lr", "accepted", "rejected"),
    *("dropped", "late", "simulated_seconds", "staleness", "epsilon", *PERSONAL_SCORES),
)
WATCHED = ("drift", "largest_drift", "shadow_loss", "gradient_norm", "distance")


def entries_of(setting: str | None) -> list[str]:
    """The entries of `metrics` or `log`, which hold no commas."""
    return [entry for each in (setting or "").split(",") if (entry := each.strip())]


def metric_names(settings: Mapping[str, Any]) -> list[str]:
    """The names in the setting `metrics`, of built-in metrics and of a user's functions."""
    return [entry.removeprefix(FROM_PYTHON) for entry in entries_of(settings.get("metrics"))]


def score_columns(settings: Mapping[str, Any]) -> tuple[str, ...]:
    """Every score on held-out rows, of the global model and of personal ones."""
    names, sets = metric_names(settings), ("test", "validation", "personal_test", "personal_validation")
    further = [f"{rows}_{name}" for rows in sets for name in names]
    if settings.get("test_clients"):
        further += [f"unseen_{name}" for name in ("loss", "accuracy", *names)]
    return *HELD_OUT_SCORES, *PERSONAL_SCORES, *further


def metrics_columns(settings: Mapping[str, Any]) -> tuple[str, ...]:
    """The columns of metrics.csv, from a run's table of settings."""
    watched = WATCHED if settings.get("watch") else ()
    return tuple(dict.fromkeys((*METRICS_COLUMNS, *score_columns(settings), *watched)))


def is_better(row: Row, other: Row, prefix: str, by_accuracy: bool) -> bool:
    """On the validation rows: a higher accuracy, or else a lower loss. Any finite loss beats an empty row."""

    def rank(scores: Row) -> tuple[float, float]:
        accuracy, loss = (scores.get(f"{prefix}validation_{name}", math.nan) for name in ("accuracy", "loss"))
        if not math.isfinite(loss):
            return -1.0, 0.0
        return accuracy if by_accuracy and not math.isnan(accuracy) else 0.0, -loss

    return rank(row) > rank(other)
