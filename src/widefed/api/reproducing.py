"""Reproducing a published experiment, by running its jobs as the ordinary commands would."""

import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import pandas as pd
import tomli_w

from widefed.api.arguments import Progress, reporting
from widefed.api.flow_experiments import flow
from widefed.api.setting_types import PathLike
from widefed.api.training import resume_training, run, sweep
from widefed.config.choices import PublishedExperiment
from widefed.config.settings import Device, read_settings
from widefed.errors import Diverged, InputError
from widefed.io import folder as files
from widefed.io.result import read_result
from widefed.io.tables import to_csv
from widefed.ranks import require_alone
from widefed.report.run_text import duration
from widefed.reporter import Reporter, SilentReporter
from widefed.research.reproduce.callbacks import ClientScores, StopAtTarget, TargetReached, initial_kappa
from widefed.research.reproduce.catalogue import require_experiment
from widefed.research.reproduce.choices import remaining_alternatives
from widefed.research.reproduce.completeness import is_complete
from widefed.research.reproduce.folder import ReproductionFolder, ReproductionRecord, open_reproduction
from widefed.research.reproduce.jobs import CLIENT_CURVES, CURVES, CURVES_SETTINGS, KAPPA, Job
from widefed.research.reproduce.result import Reproduction
from widefed.setup.device import find_device
from widefed.studies.sweep.folder import read_sweep


def reproduce(
    experiment: PublishedExperiment,
    *,
    out: PathLike,
    quick: bool = False,
    only: str | Sequence[str] | None = None,
    brief: bool = False,
    choices: bool = False,
    device: Device | None = None,
    progress: Progress = True,
) -> Reproduction:
    """Run a published experiment, and set its figures beside ours.

    Args:
        experiment: "thesis", "lecture", "mcmahan", "wide", "rates" or "gossip".
        out: A new folder, or one with the same experiment in it, to continue it.
        quick: Whether to run a small version, whose figures are not judged.
        only: Run only the jobs whose names have these words, as in "mlp1,cnn1-sgd".
        brief: Whether the runs of "thesis" stop once their verdicts are settled. A later call trains on.
        choices: Whether to repeat each job that misses a figure under the source's unstated choices.
        device: "auto", "cpu" or "cuda".
        progress: As for `run` or `sweep`, whichever each job is.

    Returns:
        The published figures and ours, with a verdict on each.

    Raises:
        InputError: The experiment is unknown, or `out` holds something else.
        RunError: The folder could not be written.

    Example:
        >>> import widefed
        >>> lecture = widefed.reproduce("lecture", quick=True, out="runs/lecture")  # doctest: +SKIP
        >>> lecture.verdicts  # doctest: +SKIP
    """
    entries = parse_only(only)
    with reporting(progress) as reporter:
        folder = plan_reproduction(experiment, Path(out).expanduser(), quick, entries, brief, choices)
        return run_reproduction(folder, entries, device, reporter)


def parse_only(only: str | Sequence[str] | None) -> list[str]:
    return [str(each).strip().lower() for each in (only.split(",") if isinstance(only, str) else only or ())]


def plan_reproduction(
    experiment: str, path: Path, quick: bool, only: list[str], brief: bool = False, choices: bool = False
) -> ReproductionFolder:
    """Check that `path` can take this experiment, and add `only` to its jobs. Nothing is written."""
    require_experiment(experiment)
    if files.holds_a_reproduction(path):
        saved = open_reproduction(path).record
        if (saved.experiment, saved.quick) != (experiment, quick):
            version = "quick" if saved.quick else "full"
            raise InputError(
                f"{path} holds the {version} version of {saved.experiment}. Choose another folder."
            )
        only = list(dict.fromkeys([*saved.only, *only])) if saved.only and only else []
    else:
        files.require_unused(path)
    record = ReproductionRecord(experiment=experiment, quick=quick, only=only, brief=brief, choices=choices)
    return ReproductionFolder(path, record)


def report_estimate(
    folder: ReproductionFolder, only: list[str], device: str | None, reporter: Reporter
) -> None:
    jobs = folder.remaining_jobs(only)
    if not folder.record.choices:
        _report_times(folder, jobs, device, reporter)
        return
    _report_times(folder, [*jobs, *remaining_alternatives(folder, only)], device, reporter)
    if any(job.name not in folder.done for job in jobs):
        reporter.info("The alternatives of a job are added to that only once it has missed a figure.")


def _report_times(
    folder: ReproductionFolder, jobs: list[Job], device: str | None, reporter: Reporter
) -> None:
    from widefed.research.reproduce.estimate import TimeEstimator  # The experiments are slow to import.

    device_type = find_device(read_settings({"device": device})).type
    if not jobs:
        reporter.info("No job is left to run.")
        return
    reporter.info(f"Timing a little of each job, on {device_type}:")
    estimator = TimeEstimator(device, reporter)
    width = max(len(job.name) for job in jobs)
    total = 0.0
    for job in jobs:
        total += (seconds := estimator.seconds(job, _rounds_done(job, folder.job_folder(job.name))))
        reporter.info(f"  {job.name:<{width}}  {duration(seconds, roughly=True):>7}")
    message = f"That is about {duration(total, roughly=True)} in all. It can be interrupted and resumed."
    if any(job.stop_when for job in jobs):
        message += " Jobs that stop at a target can take a third of that, or three times as long."
    if total > 3600:
        message += " Use --only to choose among the jobs."
    reporter.info(message)


def run_reproduction(
    folder: ReproductionFolder, only: list[str], device: str | None, reporter: Reporter
) -> Reproduction:
    from widefed.research.reproduce.report import write_reproduction_files  # Plotting is slow to import.

    require_alone("reproduce")
    folder.require_unedited(folder.jobs)
    report_estimate(folder, only, device, reporter)
    with files.sole_writer(folder.path), files.explaining_write_errors(folder.path):
        # Another process may have used the folder while this one was timing.
        record = folder.record
        folder = plan_reproduction(
            record.experiment, folder.path, record.quick, record.only, record.brief, record.choices
        )
        folder.write_record()
        folder.write_settings(folder.jobs)
        _run_jobs(folder, jobs := folder.remaining_jobs(only), device, reporter)
        if record.choices:
            folder = open_reproduction(folder.path)
            alternatives = remaining_alternatives(folder, only)
            folder.require_unedited(alternatives)
            if jobs and alternatives:
                _report_times(folder, alternatives, device, reporter)
            folder.write_settings(alternatives)
            _run_jobs(folder, alternatives, device, reporter)
        return Reproduction.of(write_reproduction_files(open_reproduction(folder.path)))


def _run_jobs(folder: ReproductionFolder, jobs: list[Job], device: str | None, reporter: Reporter) -> None:
    for number, job in enumerate(jobs, 1):
        reporter.info(f"Job {number} of {len(jobs)}: {job.name}")
        out = folder.job_folder(job.name)
        try:
            with suppress(Diverged):  # That is a result too.
                _run_job(job, folder.settings_file(job), out, device, reporter)
        except InputError as error:
            if not (out.exists() and any(out.iterdir())):
                raise
            remedy = f"If that cannot be fixed, delete {out}."
            raise InputError(f"The job {job.name} cannot continue: {error} {remedy}") from error
        if not is_complete(job, out):
            raise InputError(
                f"The job {job.name} is incomplete even after resuming. Delete {out} and resume."
            )


def _rounds_done(job: Job, out: Path) -> int:
    if job.restarts or not files.holds_a_run(out):
        return 0
    with suppress(InputError):  # Resuming repairs the folder, or says what is wrong with it.
        if files.holds_a_sweep(out):
            return int(read_sweep(out).runs["rounds_done"].max())
        return len(read_result(out).metrics)
    return 0


def _run_job(job: Job, config: Path, out: Path, device: Any, reporter: Reporter) -> None:
    if job.restarts and out.exists():
        shutil.rmtree(out)
    if job.flow:
        flow(job.flow, config, out=out, device=device, progress=reporter)
    elif job.curves:
        curves = job.curves(job.settings, device, reporter)
        files.make_folder(out)
        files.write_whole(out / CURVES, to_csv(curves))
        files.write_whole(out / CURVES_SETTINGS, tomli_w.dumps(job.settings))
    elif job.scores_clients:
        scores = ClientScores()
        run(config, out=out, device=device, progress=reporter, callbacks=[scores])
        files.write_whole(out / CLIENT_CURVES, to_csv(pd.concat(scores.rounds)))
    else:
        _train(job, config, out, device, reporter)
    if job.measures_kappa:
        results = list(filter(None, read_sweep(out).results))
        files.write_whole(out / KAPPA, to_csv(initial_kappa(results, reporter)))


def _train(job: Job, config: Path, out: Path, device: Any, reporter: Reporter) -> None:
    callbacks = []
    if job.stop_when:
        callbacks.append(StopAtTarget(job))
        reporter.info(
            f"It trains until {job.stop_when} run is at {job.settings['target_accuracy']:.0%}. "
            "The rounds and the time left that follow are upper limits."
        )
    # The settings file has all the job's rounds, and a brief job takes fewer.
    rounds = max(job.settings["rounds"], _rounds_done(job, out)) if job.judged_by else None
    try:
        if files.holds_a_run(out):
            resume_training(out, {"device": device, "rounds": rounds}, {}, reporter, callbacks)
        else:
            start = sweep if job.command == "sweep" else run
            start(config, out=out, rounds=rounds, device=device, progress=reporter, callbacks=callbacks)
    except TargetReached as reached:
        # With this number of rounds as its length, it ends as an ordinary finished sweep.
        resume_training(out, {"device": device, "rounds": reached.rounds}, {}, SilentReporter())
