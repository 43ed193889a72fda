"""The functions that `import widefed` offers. The commands call the same ones."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from widefed.engine.choice import Engine
from widefed.errors import Diverged, InputError, one_line
from widefed.models.builtin import architecture
from widefed.progress import ProgressDisplay
from widefed.runs import folder as files
from widefed.runs.checkpoint import Checkpoint, read_checkpoint
from widefed.runs.config import overlay, read_config
from widefed.runs.experiment import Experiment, engine_for, find_device, prepare, repeatable
from widefed.runs.loop import train_together
from widefed.runs.observer import Observer
from widefed.runs.result import Result, read_result
from widefed.runs.resuming import require_were_objects, settings_to_resume
from widefed.runs.settings import FROM_PYTHON, OBJECT_SETTINGS, read_settings
from widefed.runs.sources import Sources, copy_model
from widefed.runs.training import Training
from widefed.studies.grid import Grid
from widefed.studies.sweep import Sweep
from widefed.studies.sweep_folder import plan_to_resume, read_sweep, read_sweep_file, write_plan
from widefed.studies.sweep_result import SweepResult, conclude, read_target

PathLike = str | os.PathLike[str]


def run(
    config: PathLike | None = None,
    *,
    out: PathLike | None = None,
    progress: bool | Observer = True,
    **settings: Any,
) -> Result:
    """Train one model by federated learning.

    Args:
        config: A TOML file of settings. Keywords override it.
        out: A new folder for the results. Without it, nothing is written.
        progress: Whether to show a live bar, where there is a terminal or a notebook.
        **settings: Any setting of `widefed run`. Four may also be objects. `model` is an
            `nn.Module`, which is left untouched. `data` is a list or dict with an (inputs, targets)
            pair or a Dataset for each client, or one such entry to be partitioned. `test` is one
            such entry. `loss` maps (output, target) to the mean loss.

    Raises:
        InputError: A setting or object cannot be used. Nothing has been trained or written.
        Diverged: Training left the finite numbers. Its `result` has the last finite model.
        RunError: The folder could not be written.

    Example:
        >>> result = run(data="digits", clients=10, rounds=5, progress=False)
        >>> len(result.metrics)
        5
    """
    objects = _objects_among(settings)
    values = settings | dict.fromkeys(objects, FROM_PYTHON)
    checked = read_settings(values) if config is None else read_config(_as_path(config), values)
    folder = _unused(out)
    with _watching(progress) as observer, repeatable(find_device(checked)):
        experiment = prepare(checked, objects, Sources(objects, observer))
        engine = engine_for([experiment], observer)
        if folder is None:
            return _train(experiment, engine, observer, None, None)
        with files.sole_writer(folder):
            files.require_unused(folder)  # Another process may have taken it in the meantime.
            return _train(experiment, engine, observer, folder, None)


def sweep(
    config: PathLike | None = None,
    *,
    vary: Mapping[str, Any] | None = None,
    target_accuracy: float | None = None,
    out: PathLike | None = None,
    progress: bool | Observer = True,
    **settings: Any,
) -> SweepResult:
    """Train every combination of `vary`. Runs whose steps have the same shape train as one stack.

    Args:
        config: A TOML file of settings, perhaps with a [vary] table. Keywords override it.
        vary: For each setting to vary, its values. `"optimizer.momentum"` reaches into a part.
        target_accuracy: The test accuracy, from 0 to 1, to count the rounds to.
        out: A new folder for the results. Without it, nothing is written.
        progress: As for `run`.
        **settings: As for `run`.

    Raises as `run` does, except that a run which diverges is only marked so.

    Example:
        >>> len(sweep(vary={"lr": [0.01, 0.1], "seed": range(3)}, rounds=2, progress=False).runs)
        6
    """
    objects = _objects_among(settings)
    given = settings | dict.fromkeys(objects, FROM_PYTHON)
    base, file_vary, target = ({}, {}, None) if config is None else read_sweep_file(_as_path(config))
    if isinstance(vary, Mapping | None):
        vary = {key: values for key, values in file_vary.items() if given.get(key) is None} | dict(vary or {})
    grid = Grid.read(overlay(base, given), vary)
    for key in objects.keys() & grid.vary.keys():
        raise InputError(f"{key} is given as an object, so it cannot also be varied.")
    target = read_target(target_accuracy) or target
    folder = _unused(out)
    with _watching(progress) as observer:
        study = Sweep(grid, objects, observer)
        if folder is None:
            return conclude(grid, study.train(None), target, None)
        with files.sole_writer(folder):
            files.require_unused(folder)
            return _train_sweep(study, grid, target, folder)


def resume(
    folder: PathLike,
    *,
    rounds: int | None = None,
    device: str | None = None,
    model: nn.Module | None = None,
    data: Any = None,
    test: Any = None,
    loss: Any = None,
    progress: bool | Observer = True,
) -> Result | SweepResult:
    """Continue a run or a sweep from its checkpoints, or extend it to a total of `rounds`.

    Pass again whichever of `model`, `data`, `test` and `loss` the run was given as objects. The
    model supplies only its code: all weights come from the checkpoint. Raises as `run` does.
    """
    folder = Path(folder).expanduser()
    given = {"model": model, "data": data, "test": test, "loss": loss}
    objects = {key: value for key, value in given.items() if value is not None}
    files.require_run(folder)
    with files.sole_writer(folder), _watching(progress) as observer:
        changes = {"rounds": rounds, "device": device}
        if files.holds_a_sweep(folder):
            grid, target = plan_to_resume(folder, changes)
            require_were_objects(read_settings(grid.base), objects)
            return _train_sweep(Sweep(grid, objects, observer, resuming=folder), grid, target, folder)
        checkpoint = read_checkpoint(folder / files.CHECKPOINT)
        settings = settings_to_resume(folder, checkpoint, objects, changes)
        with repeatable(find_device(settings), checkpoint.threads):
            experiment = prepare(settings, objects, Sources(objects, observer))
            return _train(experiment, engine_for([experiment], observer), observer, folder, checkpoint)


def load(folder: PathLike, *, model: nn.Module | None = None) -> Result | SweepResult:
    """Read a run's folder, or a sweep's.

    A built-in model comes back trained, on the CPU. For a model of your own, pass one to get a
    trained copy; without it `result.model` is None, as it is for an unfinished run.
    """
    folder = Path(folder).expanduser()
    if not files.holds_a_sweep(folder):
        return _with_model(read_result(folder), model)
    found = read_sweep(folder)
    return replace(found, results=[result and _with_model(result, model) for result in found.results])


def _with_model(result: Result, model: nn.Module | None) -> Result:
    assert result.folder is not None
    folder = result.folder
    name = result.settings["model"]
    if result.summary["status"] == "unfinished" or (model is None and name == FROM_PYTHON):
        return result
    if model is None:
        with torch.random.fork_rng(devices=[]):
            trained = architecture(name)(result.summary["input_shape"], result.summary["outputs"])
    else:
        trained = copy_model(model)
    trained.to(getattr(torch, result.settings["dtype"]))
    try:
        # A module's extra state need not be a tensor, and then the file cannot hold it.
        extras = {
            key: value for key, value in trained.state_dict().items() if not isinstance(value, torch.Tensor)
        }
        trained.load_state_dict(extras | safetensors.torch.load_file(folder / files.MODEL))
    except (OSError, safetensors.SafetensorError, RuntimeError) as error:
        raise InputError(f"Cannot load {folder / files.MODEL} into the model ({one_line(error)}).") from error
    return replace(result, model=trained)


def _as_path(config: object) -> Path:
    if not isinstance(config, str | os.PathLike):
        raise InputError("Settings are given as keywords, as in widefed.run(model=net, data=clients).")
    return Path(config).expanduser()


def _unused(out: PathLike | None) -> Path | None:
    folder = None if out is None else Path(out).expanduser()
    if folder:
        files.require_unused(folder)
    return folder


def _train_sweep(study: Sweep, grid: Grid, target: float | None, folder: Path) -> SweepResult:
    from widefed.studies.sweep_report import write_sweep_files  # Plotting is slow to import.

    with files.explaining_write_errors(folder):
        write_plan(folder, grid, target)
        result = conclude(grid, study.train(folder), target, folder)
        write_sweep_files(result, folder)
    return result


def _objects_among(settings: Mapping[str, Any]) -> dict[str, Any]:
    objects = {key: settings.get(key) for key in OBJECT_SETTINGS}
    return {key: value for key, value in objects.items() if not isinstance(value, str | None)}


@contextmanager
def _watching(progress: bool | Observer) -> Iterator[Observer]:
    if isinstance(progress, Observer):
        yield progress
    elif progress:
        with ProgressDisplay(log=False) as display:
            yield display
    else:
        yield Observer()


def _train(
    experiment: Experiment,
    engine: Engine,
    observer: Observer,
    folder: Path | None,
    checkpoint: Checkpoint | None,
) -> Result:
    training = Training(experiment, engine, folder, checkpoint)
    observer.started(experiment.describe(engine), training.rounds_done, experiment.settings.rounds)
    with files.explaining_write_errors(folder) if folder else nullcontext():
        (result,) = train_together([training], engine, observer)
        if folder:
            from widefed.report.run_report import write_report  # Plotting is slow to import.

            write_report([result], folder / files.REPORT)
    if training.failure:
        error = Diverged(training.failure)
        error.result = result
        raise error
    return result
