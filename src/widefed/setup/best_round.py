"""Whether a run on a table holds out validation rows unasked, and ends with its best round on them.

No amount of training suits both a noisy table and a clean one of the same size, so the rows must choose.
Only `run` and `sweep` call this, when they start. The other studies make their own choices, and a resumed
run has its stored settings.
"""

from collections.abc import Mapping
from typing import Any

from widefed.config.settings import Settings
from widefed.errors import InputError
from widefed.models.pretrained import is_pretrained
from widefed.setup.data_defaults import table_columns
from widefed.setup.data_provider import DataProvider
from widefed.setup.file_data import from_files, scalings
from widefed.setup.prepare import check_settings

BEST_ROUND_DEFAULTS: Mapping[str, Any] = {"validation": 0.15, "keep": "lowest-loss"}
# Whoever gives one of these has decided how long to train, or what to hold out.
DECIDING_SETTINGS = frozenset({"rounds", "keep", "patience", "validation"})
MIN_VALIDATION_ROWS = 5
# Whole groups, and rounding at small clients, can hold out far more than was meant.
MAX_VALIDATION_SHARE = 1 / 3


def keeps_best_round(settings: Settings, objects: Mapping[str, Any], sources: DataProvider) -> bool:
    """Whether these settings should get `BEST_ROUND_DEFAULTS`."""
    if DECIDING_SETTINGS & settings.model_fields_set or settings.test_share == 0:
        return False
    # ε would not cover the choice, and the bounds that watch draws are for a whole run.
    if settings.rows_are_secret or settings.watch:
        return False
    if not from_files(settings, objects) or is_pretrained(settings.model):
        return False
    _, config, _, _ = check_settings(settings, objects, sources)  # A wrong name must not wait for the file.
    if config.personalises:
        return False
    records, outline, _, _ = sources.files.read(settings)
    if not table_columns(records.features.fit(outline.train.rows[:1], scalings(settings)[0])):
        return False
    try:
        _, federation, _, _ = sources.files.split(settings.changed(**BEST_ROUND_DEFAULTS), False)
    except InputError:  # If the validation rows are not the cause, `prepare` raises it again.
        return False
    held = len(federation.validation or ())
    return MIN_VALIDATION_ROWS <= held <= MAX_VALIDATION_SHARE * (held + len(federation.train))
