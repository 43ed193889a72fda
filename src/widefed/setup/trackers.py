"""Checking the setting `log`, and importing the libraries that it names."""

import os
from typing import Any

from widefed.config.settings import Settings
from widefed.errors import import_optional, unknown
from widefed.federated.metrics import entries_of

# The libraries that `log` can name, with the variables that stop them reporting their use to their makers.
TRACKER_VARIABLES = {
    "tensorboard": {},
    "mlflow": {"MLFLOW_DISABLE_TELEMETRY": "true"},
    "wandb": {"WANDB_ERROR_REPORTING": "false"},
}


def check_trackers(settings: Settings) -> None:
    for name in entries_of(settings.log):
        if name not in TRACKER_VARIABLES:
            raise unknown("log", name, TRACKER_VARIABLES)
        import_tracker(name)


def import_tracker(name: str) -> Any:
    for variable, value in TRACKER_VARIABLES[name].items():
        os.environ.setdefault(variable, value)
    library = import_optional(name, f"log={name}", name)
    if name == "mlflow" and not library.is_tracking_uri_set():
        import_optional("alembic", "MLflow's local database", "mlflow")
    return library
