"""The order in which a run's metrics, trackers and early stopping are checked."""

from collections.abc import Mapping
from typing import Any

from widefed.config.settings import Settings
from widefed.federated.experiment import Experiment
from widefed.setup.early_stopping import check_early_stopping, validate_early_stopping
from widefed.setup.metrics import check_metric_names, with_metrics
from widefed.setup.trackers import check_trackers, import_tracker

__all__ = ["check_monitoring", "import_tracker", "monitored"]


def check_monitoring(settings: Settings, objects: Mapping[str, Any]) -> None:
    check_metric_names(settings, objects)
    check_trackers(settings)
    check_early_stopping(settings)


def monitored(experiment: Experiment, objects: Mapping[str, Any]) -> Experiment:
    validate_early_stopping(experiment)
    return with_metrics(experiment, objects)
