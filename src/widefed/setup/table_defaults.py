"""The default cohort, batch size, local steps and learning rate, with which an ordinary table converges.

They depend only on the numbers of rows and columns, so held-out values do not affect them.
"""

import math

from widefed.algorithms.optimizers import SGD
from widefed.config.settings import Settings
from widefed.data.federation import Federation
from widefed.data.preprocessing import ArrayInputs, TableInputs
from widefed.federated.resolved_config import ResolvedConfig

MAX_COHORT = 100
BATCH_SIZE = 32


def with_table_defaults(settings: Settings, config: ResolvedConfig, federation: Federation) -> Settings:
    fitted = federation.source.preprocessing
    if fitted is None or not (columns := _columns(fitted.inputs)):
        return settings
    classifies = fitted.target.labels
    defaults: dict[str, float] = {"per_round": min(len(federation.names), MAX_COHORT)}
    if isinstance(config.work.optimizer, SGD):
        lr = _learning_rate(columns, classifies, settings.model)
        defaults["lr"] = round(lr * (1 - config.work.optimizer.momentum), 12)
    if not config.algorithm.single_gradient:
        defaults["batch_size"] = BATCH_SIZE
        # The number of secret rows is secret too, so the model must not depend on it.
        if settings.local_epochs is None and not settings.rows_are_secret:
            defaults["local_steps"] = _local_steps(len(federation.source.train), classifies)
    missing = {key: value for key, value in defaults.items() if getattr(settings, key) is None}
    return settings.changed(**missing)


def _columns(inputs: TableInputs | ArrayInputs) -> int:
    """Flat rows that were standardised are a table, whatever file they came from. Other arrays get 0."""
    if isinstance(inputs, TableInputs):
        return len(inputs.columns)
    return inputs.shape[0] if len(inputs.shape) == 1 and inputs.mean else 0


def _learning_rate(columns: int, classifies: bool, model: str) -> float:
    """A column's variance is at most 1, so the curvature that d columns bring is at most of order d."""
    # A hidden layer adds curvature of its own, which a squared error does not damp.
    highest = 0.1 if classifies or model == "linear" else 0.01
    return float(f"{min(highest, (10 if classifies else 0.5) / columns):.1g}")


def _local_steps(rows: int, classifies: bool) -> int:
    """A network soon overfits few rows. Regression needs more steps, as its learning rate is lower."""
    return min(300, max(5, math.ceil(rows / (150 if classifies else 25))))
