"""The metrics that a run records after each round."""

from collections.abc import Mapping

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


def metrics_columns(watch: bool) -> tuple[str, ...]:
    return METRICS_COLUMNS + WATCHED if watch else METRICS_COLUMNS
