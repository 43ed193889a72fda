"""A sweep's files: its tables and its page."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import pandas as pd

from widefed.io import folder as files
from widefed.io.tables import to_csv
from widefed.report import figures, run_text
from widefed.report.figures import MAX_CURVES
from widefed.report.intervals import CONFIDENCE
from widefed.report.page import Report, Section, write_page
from widefed.report.run_report import costs_section, shared_settings
from widefed.report.table import Table
from widefed.studies.folder import write_paper_tables
from widefed.studies.sweep.conclusions import cautions, further_scores, legend, measured, paper_table, verdict
from widefed.studies.sweep.finding import finding, names_one_best
from widefed.studies.sweep.privacy_curves import privacy_section
from widefed.studies.sweep.record import SweepRecord
from widefed.text import count

RUNS_TABLE = "runs.csv"
MAX_FIGURES = 8
MAX_RUNS_LISTED = 200


def write_sweep_files(sweep: SweepRecord, folder: Path) -> None:
    files.write_whole(folder / RUNS_TABLE, to_csv(sweep.runs))
    files.write_whole(folder / "table.csv", to_csv(sweep.table))
    write_paper_tables(folder, paper_table(sweep))
    write_sweep_page(sweep, folder / files.REPORT)


def write_sweep_page(sweep: SweepRecord, path: Path) -> None:
    write_page(path, sweep_report(sweep))


def sweep_report(sweep: SweepRecord) -> Report:
    subtitle = f"{count(len(sweep.runs), 'run')}."
    if not names_one_best(sweep):
        subtitle += f" {verdict(sweep)}"
    return Report(_title(sweep), finding(sweep), subtitle, partial(_sections, sweep), cautions(sweep))


def _title(sweep: SweepRecord) -> str:
    subjects = {run_text.title(result) for result in sweep.results if result}
    subject = subjects.pop() if len(subjects) == 1 else "Runs"
    if varied := [key for key in sweep.vary if key != "seed"]:
        return f"{subject}, by {', '.join(varied)}"
    return f"{subject}, over {count(len(sweep.runs), 'seed')}"


def _sections(sweep: SweepRecord) -> Iterator[Section]:
    table = paper_table(sweep)
    yield Section("Results", table.caption, table=replace(table, caption=""))
    yield from privacy_section(sweep)
    yield from _curves(sweep)
    yield _runs(sweep)
    if started := [result for result in sweep.results if result]:
        yield shared_settings(started)


def _runs(sweep: SweepRecord) -> Section:
    listed = sweep.runs.head(MAX_RUNS_LISTED)
    numbers = measured(
        listed,
        ("rounds_done", "best_round", "test_accuracy", "test_loss", *further_scores(sweep), "train_loss"),
    )
    settings = dict.fromkeys([*sweep.vary, *sweep.compared])
    texts = ["run", *settings, "status"]
    rows = [
        [run_text.setting(key, row[key]) for key in texts]
        + [run_text.number(key, row[key]) for key in numbers]
        for row in listed.to_dict("records")
    ]
    return Section(
        "Every run" if len(listed) == len(sweep.runs) else f"The first {len(listed)} runs",
        f"{RUNS_TABLE} lists every run, and each has its own folder under runs/.",
        table=Table("", ["Run", *settings, "Status", *map(run_text.heading, numbers)], rows, len(texts)),
    )


def _curves(sweep: SweepRecord) -> Iterator[Section]:
    # The runs of one stack advance together, so an interrupt often leaves none finished.
    finished = _metrics_by_setting(sweep, "finished")
    curves = finished or _metrics_by_setting(sweep, "unfinished")
    if not curves:
        return
    scores = sweep.table if finished else pd.concat(metrics for runs in curves.values() for metrics in runs)
    # A large grid gets several figures for its main score, rather than one that nobody could read.
    pages = [
        dict(list(curves.items())[first : first + MAX_CURVES]) for first in range(0, len(curves), MAX_CURVES)
    ]
    columns = measured(scores, run_text.SHOWN_SCORES)[: 4 if len(pages) == 1 else 1]
    if len(pages) == 1:
        columns += further_scores(sweep)
        if any(result and not run_text.is_tested_on_unseen(result) for result in sweep.results):
            columns += measured(scores, ("unseen_accuracy", "unseen_loss"))[:1]
    pictures = {}
    for column in columns + measured(scores, run_text.SHOWN_PERSONAL_SCORES)[:1]:
        label = run_text.heading(column)
        target = sweep.target_accuracy if column == "test_accuracy" else None
        for number, page in enumerate(pages[:MAX_FIGURES], 1):
            name = column if len(pages) == 1 else f"{column}_{number}"
            caption = f"{label} by round{'' if finished else ' so far'}{_over_seeds(page)}"
            pictures[name] = caption, partial(figures.seed_bands, page, column, label, target)
    seeds = "finished" if finished else "have started"
    text = f"Each curve is the mean over the seeds that {seeds}, with its {CONFIDENCE:.0%} confidence band."
    if any(len(runs) == 2 for runs in curves.values()):
        text += f" {figures.TWO_SEEDS}"
    if any(result and result.summary.get("stopped_early") for result in sweep.results):
        text += " It ends where the first of those seeds stopped."
    if len(pages) > MAX_FIGURES:
        text += f" Only the first {MAX_FIGURES * MAX_CURVES} settings are drawn."
    yield Section("Learning curves", text, pictures)
    if len(pages) == 1:
        yield from costs_section(
            [metrics for runs in curves.values() for metrics in runs],
            lambda column, label, against: figures.seed_bands(curves, column, label, None, against),
        )


def _metrics_by_setting(sweep: SweepRecord, status: str) -> dict[str, list[pd.DataFrame]]:
    """By its name in a legend, each setting's runs that have this status and at least one round."""
    found = {}
    for row, positions in zip(sweep.table.to_dict("records"), sweep.members(), strict=True):
        results = [sweep.results[each] for each in positions if sweep.runs["status"][each] == status]
        if runs := [result.metrics for result in results if result and len(result.metrics)]:
            found[legend(sweep, row)] = runs
    return found


def _over_seeds(curves: Mapping[str, Sequence[pd.DataFrame]]) -> str:
    """The end of a caption, which says what the lines are where a figure stands alone."""
    fewest, most = min(map(len, curves.values())), max(map(len, curves.values()))
    if most == 1:
        return ""
    if most == 2:
        return ": each seed, and their mean"
    return f": the mean of {'up to ' if fewest < most else ''}{most:,} seeds, with its {CONFIDENCE:.0%} band"
