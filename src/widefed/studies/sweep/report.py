"""A sweep's files: its tables and its page."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from widefed.io import folder as files
from widefed.io.tables import to_csv
from widefed.report import figures, run_text
from widefed.report.intervals import CONFIDENCE
from widefed.report.page import Section, write_page
from widefed.report.paper import Table
from widefed.report.run_report import costs_section, shared_settings
from widefed.studies.sweep import conclusions as sweep_words
from widefed.studies.sweep.folder import RUNS_TABLE
from widefed.studies.sweep.result import SweepResult

MOST_CURVES = 14
MOST_FIGURES = 8
MOST_RUNS_LISTED = 200


def write_sweep_files(sweep: SweepResult, folder: Path) -> None:
    paper = sweep_words.paper_table(sweep)
    files.write_whole(folder / RUNS_TABLE, to_csv(sweep.runs))
    files.write_whole(folder / "table.csv", to_csv(sweep.table))
    files.write_whole(folder / "table.md", paper.markdown())
    files.write_whole(folder / "table.tex", paper.latex())
    write_sweep_page(sweep, folder / files.REPORT)


def write_sweep_page(sweep: SweepResult, path: Path) -> None:
    subtitle = f"{len(sweep.runs):,} runs. {sweep_words.verdict(sweep)}"
    write_page(
        path,
        f"Sweep over {', '.join(sweep.vary)}",
        subtitle,
        _sections(sweep),
        sweep_words.cautions(sweep),
        {},
    )


def _sections(sweep: SweepResult) -> Iterator[Section]:
    paper = sweep_words.paper_table(sweep)
    yield Section("Results", paper.caption, table=replace(paper, caption=""))
    yield from _curves(sweep)

    listed = sweep.runs.head(MOST_RUNS_LISTED)
    numbers = [
        name
        for name in ("rounds_done", "test_accuracy", "test_loss", "train_loss")
        if listed[name].notna().any()
    ]
    settings = dict.fromkeys([*sweep.vary, *sweep.compared])
    texts = ["run", *settings, "status"]
    rows = [
        [
            *(run_text.setting(key, row[key]) for key in texts),
            *(run_text.number(name, row[name]) for name in numbers),
        ]
        for row in listed.to_dict("records")
    ]
    header = ["Run", *settings, "Status", *map(run_text.heading, numbers)]
    yield Section(
        "Every run" if len(listed) == len(sweep.runs) else f"The first {len(listed)} runs",
        f"{RUNS_TABLE} has them all, and each has a folder of its own under runs/.",
        table=Table("", header, rows, len(texts)),
    )
    if started := [result for result in sweep.results if result]:
        yield shared_settings(started)


def _curves(sweep: SweepResult) -> Iterator[Section]:
    groups = {
        sweep_words.legend(sweep, row): [
            result.metrics
            for position in members
            if (result := sweep.results[position]) and sweep.runs["status"][position] == "finished"
        ]
        for row, members in zip(sweep.table.to_dict("records"), sweep.members(), strict=True)
    }
    labels = [name for name, runs in groups.items() if runs]
    pictures = {}
    # A large grid gets several figures for its main score, rather than one that nobody could read.
    pages = [labels[first : first + MOST_CURVES] for first in range(0, len(labels), MOST_CURVES)]
    measured = [name for name in run_text.SHOWN_SCORES if sweep.table[name].notna().any()]
    personal = [name for name in run_text.SHOWN_PERSONAL_SCORES if sweep.table[name].notna().any()]
    for column in (*measured[: 4 if len(pages) == 1 else 1], *personal[:1]):
        caption = run_text.heading(column)
        target = sweep.target_accuracy if column == "test_accuracy" else None
        for number, page in enumerate(pages[:MOST_FIGURES], 1):
            figure = figures.seed_bands({name: groups[name] for name in page}, column, caption, target)
            pictures[column if len(pages) == 1 else f"{column}_{number}"] = caption, figure
    text = f"The mean over the seeds that finished, with its {CONFIDENCE:.0%} confidence band."
    text += " The dotted line is the target accuracy." * bool(sweep.target_accuracy)
    text += f" Only the first {MOST_FIGURES * MOST_CURVES} settings are drawn." * (len(pages) > MOST_FIGURES)
    yield Section("Learning curves", text, pictures)
    if len(pages) == 1:
        drawn = {name: groups[name] for name in labels}
        yield from costs_section(
            [metrics for runs in drawn.values() for metrics in runs],
            lambda column, label, against: figures.seed_bands(drawn, column, label, None, against),
        )
