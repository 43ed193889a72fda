"""Training: one run or a sweep, and going on with either."""

from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any, Unpack

from widefed.api.arguments import (
    Progress,
    anchored_grid,
    claiming,
    reporting,
    settings_file,
    split_algorithms,
    split_objects,
    unused_folder,
)
from widefed.api.interrupted import PartialResult, keeping_partial_result
from widefed.api.keywords import RunSettings
from widefed.api.setting_types import PathLike
from widefed.api.signatures import run_keywords, showing_settings
from widefed.callbacks.user import Callbacks, read_callbacks
from widefed.config.settings import read_settings
from widefed.config.toml import one_run_settings, overlay
from widefed.engine.weight_memory import borrowing_model
from widefed.errors import Diverged, InputError
from widefed.federated.callback import Callback
from widefed.federated.run import Run
from widefed.io import folder as files
from widefed.io.checkpoint import read_checkpoint
from widefed.io.paths import require_code_outside
from widefed.io.resume import require_were_objects, resumed, settings_to_resume
from widefed.ranks import shared_job
from widefed.report.result import Result
from widefed.reporter import Reporter
from widefed.setup.best_round import BEST_ROUND_DEFAULTS, keeps_best_round
from widefed.setup.data_provider import DataProvider
from widefed.setup.device import find_device, repeatable
from widefed.setup.prepare import prepare, require_same_on
from widefed.setup.stacking import engine_for
from widefed.setup.user_algorithms import require_given_again
from widefed.studies.sweep.folder import plan_to_resume, split_plan, with_columns_as_started, write_plan
from widefed.studies.sweep.grid import Grid
from widefed.studies.sweep.record import read_target, summarise_sweep
from widefed.studies.sweep.result import SweepResult
from widefed.studies.sweep.study import Sweep
from widefed.trainer import Results, describe, fit


@showing_settings(run_keywords())
@borrowing_model
def run(
    config: PathLike | None = None,
    *,
    out: PathLike | None = None,
    progress: Progress = True,
    callbacks: Callbacks = (),
    **settings: Unpack[RunSettings],
) -> Result:
    """Train one model by federated learning.

    A setting that is left out, or is None, is not given. Its value then comes from `config`, or is its
    default, which the data or the model may replace with one of their own.

    Args:
        config: A TOML file of settings. Keywords override it.
        out: A new folder for the results. Without it, nothing is written.
        progress: Whether to show a live bar on a terminal, or a live curve in a notebook. Or a function,
            which is called after each round with that round's row of `metrics`, as a dict.
        callbacks: `widefed.Callback` objects, or functions that are called with the run after each round.
        **settings: Any setting of `widefed run`. `widefed.RunSettings` has their types.

    Returns:
        The trained model, with the metrics of each round and the scores of each client.

    Raises:
        InputError: A setting or object cannot be used. Nothing has been trained or written.
        Diverged: The weights or the loss became NaN or infinite, or the loss exploded. Its `result` has
            the last finite model.
        RunError: The folder could not be written.
        KeyboardInterrupt: Its `result` has the finished rounds, and `interrupted_result` returns that too.

    Example:
        >>> import widefed
        >>> result = widefed.run(data="digits", clients=10, rounds=5, progress=False)
        >>> len(result.metrics)
        5
    """
    with keeping_partial_result() as partial, shared_job() as ranks:
        hooks = read_callbacks(callbacks)
        given, objects = split_objects(settings)
        checked = one_run_settings(settings_file(config, settings), given, config)
        folder = unused_folder(out, ranks)
        with reporting(progress, ranks) as reporter, repeatable(find_device(checked)):
            sources = DataProvider(objects, reporter)
            if keeps_best_round(checked, objects, sources):
                checked = checked.changed(**BEST_ROUND_DEFAULTS)
            experiment = prepare(checked, objects, sources, ranks)
            require_same_on(ranks, experiment)
            engine = engine_for([experiment], reporter)
            with claiming(folder, ranks):
                return _train(Run(experiment, engine, folder), reporter, hooks, partial)


@showing_settings(run_keywords())
@borrowing_model
def sweep(
    config: PathLike | None = None,
    *,
    vary: Mapping[str, Any] | None = None,
    target_accuracy: float | None = None,
    out: PathLike | None = None,
    progress: Progress = True,
    callbacks: Callbacks = (),
    **settings: Unpack[RunSettings],
) -> SweepResult:
    """Train every combination of `vary`. Runs whose steps have the same shape train as one stack.

    Args:
        config: A TOML file of settings, perhaps with a [vary] table. Keywords override it.
        vary: For each setting to vary, its values. `"optimizer.momentum"` reaches into a part.
        target_accuracy: The test accuracy, from 0 to 1, to count the rounds to.
        out: A new folder for the results. Without it, nothing is written.
        progress: As for `run`, but a function gets the count over all runs: `round` of `rounds`.
        callbacks: As for `run`. They are called for every run.
        **settings: As for `run`.

    Returns:
        Each run's result, and a table that compares them. A run that diverges is only marked so.

    Raises:
        InputError: A setting or object cannot be used. Nothing has been trained or written.
        RunError: The folder could not be written.

    Example:
        >>> import widefed
        >>> grid = widefed.sweep(vary={"lr": [0.01, 0.1], "seed": range(3)}, rounds=2, progress=False)
        >>> len(grid.runs)
        6
    """
    with keeping_partial_result() as partial, shared_job() as ranks:
        hooks = read_callbacks(callbacks)
        given, objects = split_objects(settings)
        base, file_vary, target = split_plan(settings_file(config, settings), config)
        if isinstance(vary, Mapping | None):
            vary = {
                key: values for key, values in file_vary.items() if given.get(key) is None
            } | anchored_grid(split_algorithms(vary or {}, objects))
        grid = Grid.read(overlay(base, given), vary)
        for key in objects.keys() & grid.vary.keys() - {"algorithm"}:
            raise InputError(f"{key} is given as an object, so it cannot also be varied.")
        target = read_target(target_accuracy) or target
        folder = unused_folder(out, ranks)
        with reporting(progress, ranks) as reporter:
            study = Sweep(grid, objects, reporter, ranks, hooks)
            with claiming(folder, ranks):
                return _train_sweep(study, target, folder, partial)


def resume_training(
    folder: Path,
    changes: Mapping[str, Any],
    objects: Mapping[str, Any],
    progress: Progress,
    callbacks: Callbacks = (),
) -> Result | SweepResult:
    """Continue a run or a sweep."""
    with keeping_partial_result() as partial, shared_job() as ranks:
        hooks = read_callbacks(callbacks)
        files.require_run(folder)
        files.require_training(folder)
        if files.holds_a_comparison(folder):
            raise InputError(
                f"{folder} holds a finished comparison. For more rounds, compare again from its "
                f"{files.CONFIG}."
            )
        with (
            files.sole_writer(folder) if ranks.is_main else nullcontext(),
            reporting(progress, ranks) as reporter,
        ):
            ranks.gather(None)  # No rank reads the folder until the first holds its lock.
            if files.holds_a_sweep(folder):
                grid, target = plan_to_resume(folder, changes)
                require_were_objects(read_settings(grid.base), objects)
                require_given_again([grid.base.get("algorithm"), *grid.vary.get("algorithm", ())], objects)
                for point in grid.points():
                    require_code_outside(folder, grid.base | point)
                grid = with_columns_as_started(folder, grid, objects)
                study = Sweep(grid, objects, reporter, ranks, hooks, folder)
                return _train_sweep(study, target, folder, partial)
            checkpoint = read_checkpoint(folder / files.CHECKPOINT)
            settings = settings_to_resume(folder, checkpoint, objects, changes)
            require_given_again([settings.algorithm], objects)
            require_code_outside(folder, dict(settings))
            with repeatable(find_device(settings), checkpoint.threads):
                experiment = prepare(settings, objects, DataProvider(objects, reporter), ranks)
                require_same_on(ranks, experiment)
                ranks.require_same(checkpoints=len(checkpoint.history))
                engine = engine_for([experiment], reporter)
                continued = resumed(Run(experiment, engine, folder), checkpoint)
                return _train(continued, reporter, hooks, partial)


def _train_sweep(
    study: Sweep, target: float | None, folder: Path | None, partial: PartialResult
) -> SweepResult:
    def so_far() -> SweepResult | None:
        results = study.results_so_far(folder)
        return SweepResult.of(summarise_sweep(study.grid, results, target, folder)) if any(results) else None

    partial.collect = so_far
    if folder is None:
        return SweepResult.of(summarise_sweep(study.grid, study.train(None), target, None))
    from widefed.studies.sweep.report import write_sweep_files  # Plotting is slow to import.

    with files.explaining_write_errors(folder):
        if study.ranks.is_main:
            write_plan(folder, study.grid, target)
        study.ranks.gather(None)
        if not files.holds_a_sweep(folder):
            raise InputError(f"{folder} is not on a file system that all ranks share, which a sweep needs.")
        result = SweepResult.of(summarise_sweep(study.grid, study.train(folder), target, folder))
        if study.ranks.is_main:
            write_sweep_files(result, folder)
    return result


def _train(run: Run, reporter: Reporter, callbacks: list[Callback], partial: PartialResult) -> Result:
    folder, results = run.folder, Results()
    partial.collect = lambda: Result.of(record) if (record := results.so_far(run)) else None
    reporter.start(describe(run.experiment, run.engine), run.round, run.experiment.settings.rounds)
    with files.explaining_write_errors(folder) if folder else nullcontext():
        result = Result.of(*fit([run], reporter, callbacks, results=results))
        if folder and run.ranks.is_main:
            from widefed.report.run_report import write_report  # Plotting is slow to import.

            write_report([result], folder / files.REPORT)
    if run.failure:
        error = Diverged(run.failure)
        error.result = result
        raise error
    return result
