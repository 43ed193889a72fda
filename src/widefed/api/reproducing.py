"""Reproducing a published experiment, by running its jobs as the ordinary commands would."""

import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import pandas as pd

from widefed.api.arguments import PathLike, Progress, reporting
from widefed.api.flow_experiments import flow
from widefed.api.training import resume_training, run, sweep
from widefed.config.settings import read_settings
from widefed.errors import Diverged, InputError
from widefed.io import folder as files
from widefed.io.result import read_result
from widefed.io.tables import to_csv
from widefed.ranks import require_alone
from widefed.report.run_text import duration
from widefed.reporter import Reporter, SilentReporter
from widefed.research.reproduce.callbacks import ClientScores, StopAtTarget, TargetReached, first_kappa
from widefed.research.reproduce.catalogue import require_experiment
from widefed.research.reproduce.folder import Record, ReproductionFolder, open_reproduction
from widefed.research.reproduce.inspection import is_whole
from widefed.research.reproduce.jobs import CLIENT_CURVES, KAPPA, Job
from widefed.research.reproduce.result import Reproduction
from widefed.setup.device import find_device
from widefed.studies.sweep.folder import read_sweep


def reproduce(
    experiment: str,
    *,
    out: PathLike,
    quick: bool = False,
    only: str | Sequence[str] | None = None,
    device: str | None = None,
    progress: Progress = True,
) -> Reproduction:
    """Run a published experiment, and set its figures beside ours.

    Args:
        experiment: "thesis", "lecture", "mcmahan" or "wide".
        out: A new folder, or one with the same experiment in it, to go on there.
        quick: Whether to run a small version, whose figures are not judged.
        only: Run only the jobs whose names have these words, as in "mlp1,cnn1-sgd".
        device: "auto", "cpu" or "cuda".
        progress: As for `run` or `sweep`, whichever each job is.
    """
    folder, entries = Path(out).expanduser(), entries_of_only(only)
    with reporting(progress) as reporter:
        return run_reproduction(plan(experiment, folder, quick, entries), entries, device, reporter)


def entries_of_only(only: str | Sequence[str] | None) -> list[str]:
    return [str(each).strip().lower() for each in (only.split(",") if isinstance(only, str) else only or ())]


def plan(experiment: str, folder: Path, quick: bool, only: list[str]) -> ReproductionFolder:
    """Nothing is written."""
    require_experiment(experiment)
    if not files.holds_a_reproduction(folder):
        files.require_unused(folder)
    elif ((held := open_reproduction(folder).record).experiment, held.quick) != (experiment, quick):
        version = "quick" if held.quick else "full"
        raise InputError(f"{folder} holds the {version} version of {held.experiment}. Choose another folder.")
    else:
        only = list(dict.fromkeys([*held.only, *only])) if held.only and only else []
    return ReproductionFolder(folder, Record(experiment=experiment, quick=quick, only=only))


def announce_time(shelf: ReproductionFolder, only: list[str], device: str | None, reporter: Reporter) -> None:
    from widefed.research.reproduce.estimate import Stopwatch  # The experiments are slow to import.

    place, left = find_device(read_settings({"device": device})).type, shelf.left(only)
    if not left:
        reporter.info("No job is left to run.")
        return
    reporter.info(f"Timing a little of each job, on {place}:")
    stopwatch, total, width = Stopwatch(device, reporter), 0.0, max(len(job.name) for job in left)
    for job in left:
        total += (seconds := stopwatch.seconds(job, _rounds_done(job, shelf.folder_of(job.name))))
        reporter.info(f"  {job.name:<{width}}  {duration(seconds, roughly=True):>7}")
    reporter.info(
        f"That is about {duration(total, roughly=True)} in all. It can be interrupted and resumed."
        + " Jobs that stop at a target can take a third of that, or three times."
        * any(job.until for job in left)
        + " --only chooses among the jobs." * (total > 3600)
    )


def run_reproduction(
    shelf: ReproductionFolder, only: list[str], device: str | None, reporter: Reporter
) -> Reproduction:
    from widefed.research.reproduce.report import write_reproduction_files  # Plotting is slow to import.

    require_alone("reproduce")
    shelf.require_unedited()
    announce_time(shelf, only, device, reporter)
    with files.sole_writer(shelf.folder), files.explaining_write_errors(shelf.folder):
        # Another process may have used the folder while this one was timing.
        shelf = plan(shelf.record.experiment, shelf.folder, shelf.record.quick, shelf.record.only)
        shelf.save()
        shelf.write_settings()
        left = shelf.left(only)
        for position, job in enumerate(left, 1):
            reporter.info(f"Job {position} of {len(left)}: {job.name}")
            folder = shelf.folder_of(job.name)
            try:
                with suppress(Diverged):  # That is a result too.
                    _do(job, shelf.settings_file(job), folder, device, reporter)
            except InputError as error:
                if not (folder.exists() and any(folder.iterdir())):
                    raise
                raise InputError(
                    f"The job {job.name} cannot go on: {error} If that cannot be put right, delete {folder}."
                ) from error
            if not is_whole(job, folder):
                raise InputError(
                    f"The job {job.name} is incomplete, and resuming does not mend it. Delete {folder}, and "
                    "resume."
                )
        return write_reproduction_files(open_reproduction(shelf.folder))


def _rounds_done(job: Job, folder: Path) -> int:
    if job.restarts or not files.holds_a_run(folder):
        return 0
    with suppress(InputError):  # Resuming mends the folder, or says what is wrong with it.
        if files.holds_a_sweep(folder):
            return int(read_sweep(folder).runs["rounds_done"].max())
        return len(read_result(folder).metrics)
    return 0


def _do(job: Job, file: Path, folder: Path, device: str | None, reporter: Reporter) -> None:
    if job.restarts and folder.exists():
        shutil.rmtree(folder)
    if job.flow:
        flow(job.flow, file, out=folder, device=device, progress=reporter)
    elif job.follows_clients:
        scores = ClientScores()
        run(file, out=folder, device=device, progress=reporter, callbacks=[scores])
        files.write_whole(folder / CLIENT_CURVES, to_csv(pd.concat(scores.rounds)))
    else:
        _train(job, file, folder, device, reporter)
    if job.measures_kappa:
        results = list(filter(None, read_sweep(folder).results))
        files.write_whole(folder / KAPPA, to_csv(first_kappa(results, reporter)))


def _train(job: Job, file: Path, folder: Path, device: str | None, reporter: Reporter) -> None:
    callbacks = [StopAtTarget(job)] if job.until else []
    if job.until:
        who = "one run is" if job.until is any else "every run is"
        reporter.info(f"It trains until {who} at {job.settings['target_accuracy']:.0%}.")
    try:
        if files.holds_a_run(folder):
            resume_training(folder, {"device": device}, {}, reporter, callbacks)
        else:
            (sweep if job.command == "sweep" else run)(
                file, out=folder, device=device, progress=reporter, callbacks=callbacks
            )
    except TargetReached as reached:
        # With that as its length, it ends as an ordinary finished sweep.
        resume_training(folder, {"device": device, "rounds": reached.rounds}, {}, SilentReporter())
