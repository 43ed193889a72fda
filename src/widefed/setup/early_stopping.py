"""Checking `keep` and `patience`, the settings that judge a model on validation rows."""

from widefed.config.settings import Settings
from widefed.errors import InputError
from widefed.federated.experiment import Experiment
from widefed.federated.resolved_config import ResolvedConfig


def with_possible_keep(settings: Settings, config: ResolvedConfig) -> Settings:
    """A table's run has lowest-loss unasked, and its file must serve other runs, so that gives way."""
    cannot = settings.rows_are_secret or config.clients_keep_models
    has_no_rows = "validation" in settings.model_fields_set and not settings.validation
    return (
        settings.changed(keep=None)
        if settings.keep == "lowest-loss" and (cannot or has_no_rows)
        else settings
    )


def check_early_stopping(settings: Settings) -> None:
    """Refuse what is wrong whatever the data are."""
    if (setting := _judging_setting(settings)) and settings.rows_are_secret:
        raise InputError(
            f"{setting} lets the clients' validation rows choose the published model, and ε does not cover "
            "that choice. Leave it out, or train without privacy."
        )


def validate_early_stopping(experiment: Experiment) -> None:
    settings = experiment.settings
    if (setting := _judging_setting(settings)) and not experiment.federation.validation:
        remedy = "Raise validation" if settings.validation else "Set validation, such as 0.1"
        raise InputError(
            f"{setting} judges the model on validation rows, never on test rows, and this run has none. "
            f"{remedy}."
        )
    if settings.keep != "last" and experiment.config.clients_keep_models:
        raise InputError(
            f"keep={settings.keep} cannot go with {experiment.config.algorithm_name}, because the clients' "
            "personal models would be from other rounds than the global one. Set keep to last, and use "
            "patience alone to stop early."
        )


def _judging_setting(settings: Settings) -> str | None:
    if settings.keep != "last":
        return f"keep={settings.keep}"
    return "patience" if settings.patience else None
