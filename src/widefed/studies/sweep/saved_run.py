"""What a resumed sweep finds on disk for one of its runs."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import safetensors.torch

from widefed.callbacks.tracking import is_fully_logged
from widefed.config.settings import ADJUSTABLE, Settings
from widefed.config.toml import read_config
from widefed.errors import InputError
from widefed.federated.experiment import Experiment
from widefed.federated.state import best_model_in
from widefed.io import folder as files
from widefed.io.checkpoint import read_checkpoint
from widefed.io.frozen import copy_on_write
from widefed.io.result import RunRecord, read_result
from widefed.io.resume import restore, settings_to_resume
from widefed.setup.resolve import as_first_resolved
from widefed.studies.folder import run_folder


@dataclass(frozen=True)
class SavedRun:
    settings: Settings  # A cosine schedule keeps the horizon that it started with.
    rounds_done: int
    result: RunRecord | None  # Set if nothing is left to train or to write.


def with_saved_steps(grid: Sequence[Settings], sweep: Path) -> list[Settings]:
    """Runs keep the default number of local steps that they started with, which another release may change.

    All keep it or none does, so that one sweep never mixes two defaults.
    """
    try:
        saved = [read_config(run_folder(sweep, position) / files.CONFIG) for position in range(len(grid))]
    except InputError:
        return list(grid)
    return [
        each if each.local_steps or each.local_epochs else each.changed(local_steps=started.local_steps)
        for each, started in zip(grid, saved, strict=True)
    ]


def read_saved_run(experiment: Experiment, folder: Path, objects: Mapping[str, Any]) -> SavedRun | None:
    """Check that `folder` holds this experiment's run. Return None if the run has not started."""
    if not files.holds_a_run(folder):
        return None
    settings = experiment.settings
    try:
        checkpoint = read_checkpoint(folder / files.CHECKPOINT)
        changes = {key: getattr(settings, key) for key in ADJUSTABLE}
        resumed = settings_to_resume(folder, checkpoint, objects, changes)
        if resumed != as_first_resolved(settings, resumed):
            raise InputError("It holds a run with other settings than this sweep gives it.")
        model = restore(experiment, checkpoint)
    except InputError as error:
        raise InputError(f"{folder}: {error} To train this run from the start, delete that folder.") from None
    done = len(checkpoint.history)
    # Files that are missing or damaged are written again from the checkpoint.
    with suppress(InputError, OSError, safetensors.SafetensorError):
        safetensors.torch.load_file(folder / files.MODEL)
        result = read_result(folder)
        status = result.summary["status"]
        stays_stopped = result.summary.get("stopped_by") in ("patience", "budget")
        ended_at = result.settings["rounds"] if stays_stopped else done
        complete = status == "diverged" or (status == "finished" and ended_at == settings.rounds)
        personal = result.clients.get("personal_model", ()) if result.clients is not None else ()
        has_files = len(result.metrics) == done and all(
            (folder / name).is_file() for name in personal if name
        )
        if complete and has_files and is_fully_logged(folder, settings.log, done):
            if result.summary.get("best_round", done) != done:
                model = best_model_in(checkpoint.state, experiment.learner.device) or model
            module = copy_on_write(experiment.learner.export(model, share_frozen=True))
            return SavedRun(resumed, settings.rounds, replace(result, model=module))
    return SavedRun(resumed, done, None)
