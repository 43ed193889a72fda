"""Comparing federated training with pooled training, and with each client alone."""

from typing import Unpack

import tomli_w

from widefed.api.arguments import (
    Progress,
    claiming,
    reporting,
    settings_file,
    split_objects,
    unused_folder,
)
from widefed.api.keywords import CompareSettings
from widefed.api.setting_types import PathLike
from widefed.api.signatures import run_keywords, showing_settings
from widefed.callbacks.user import Callbacks, read_callbacks
from widefed.config.toml import one_run_settings
from widefed.engine.weight_memory import borrowing_model
from widefed.io import folder as files
from widefed.ranks import require_alone
from widefed.setup.device import find_device, repeatable
from widefed.studies.compare.result import CompareResult
from widefed.studies.compare.study import Comparison


@showing_settings(run_keywords())
@borrowing_model
def compare(
    config: PathLike | None = None,
    *,
    seeds: int | None = None,
    tune: bool | None = None,
    out: PathLike | None = None,
    progress: Progress = True,
    callbacks: Callbacks = (),
    **settings: Unpack[CompareSettings],
) -> CompareResult:
    """Train federated, pooled, and each client alone, and say who gains from joining.

    Clients without test rows of their own hold `test_share` of theirs out. A comparison chooses when each way
    stops, so leave out `keep` and `patience`.

    Args:
        config: A TOML file of settings, perhaps with `seeds` and `tune`. Keywords override it.
        seeds: How many seeds to repeat it all for, counting up from `seed` (default 10, or 5 for large data).
        tune: Whether each way chooses, on validation rows, the settings that you leave out (default true).
        out: A new folder for the results. Without it, nothing is written.
        progress: As for `run`, but a function gets the count over all runs: `round` of `rounds`.
        callbacks: As for `run`. They are called for each seed's federated run.
        **settings: As for `run`.

    Returns:
        Each way's scores, overall and for each client, with a verdict and each seed's federated run.

    Raises:
        InputError: A setting or object cannot be used. Nothing has been trained or written.
        Diverged: The federated run diverged, or every client did when it trained alone.
        RunError: The folder could not be written.

    Example:
        >>> import widefed
        >>> comparison = widefed.compare(clients=3, rounds=2, seeds=2, tune=False, progress=False)
        >>> len(comparison.results)
        2
    """
    require_alone("compare")
    hooks = read_callbacks(callbacks)
    given, objects = split_objects(settings)
    in_file = settings_file(config, settings)
    seeds_in_file, tune_in_file = in_file.pop("seeds", None), in_file.pop("tune", True)
    seeds, tune = seeds_in_file if seeds is None else seeds, tune_in_file if tune is None else tune
    checked = one_run_settings(in_file, given, config)
    folder = unused_folder(out)
    with reporting(progress) as reporter, repeatable(find_device(checked)):
        study = Comparison(checked, seeds, tune, objects, reporter, hooks)
        if folder is None:
            return study.train(None)
        from widefed.studies.compare.folder import write_comparison_files  # Plotting is slow to import.

        with claiming(folder), files.explaining_write_errors(folder):
            result = study.train(folder)
            # Only now, so that a comparison that is stopped while it tunes leaves its folder free.
            files.write_whole(folder / files.CONFIG, tomli_w.dumps(study.plan))
            files.write_json(folder / files.COMPARISON, result.summary)
            write_comparison_files(result, folder)
        return result
