"""A comparison's files: its tables and its page."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from widefed.io import folder as files
from widefed.io.tables import to_csv
from widefed.report import figures, run_text
from widefed.report.labels import name_label
from widefed.report.page import Section, write_page
from widefed.report.run_report import data_section, settings_table
from widefed.report.run_text import capitalised, spelled
from widefed.report.style import COLOURS, GREY, new_axes, percent
from widefed.studies.compare import conclusions
from widefed.studies.compare.conclusions import ROW_NAMES, WAY_NAMES
from widefed.studies.compare.result import CompareResult
from widefed.studies.compare.summary import Score
from widefed.studies.folder import write_paper_tables

MAX_CLIENTS_DRAWN = 20
WAY_STYLES = {"federated": (COLOURS[0], "o"), "pooled": (COLOURS[2], "s"), "local": (COLOURS[1], "^")}
VERDICT_COLOURS = {"better": COLOURS[0], "worse": COLOURS[1], "within noise": GREY, "too few rows": "#b8bfc7"}


def write_comparison_files(comparison: CompareResult, folder: Path) -> None:
    files.write_whole(folder / "scores.csv", to_csv(comparison.scores))
    by_client = (conclusions.client_table(comparison, rows) for rows in ROW_NAMES)
    write_paper_tables(folder, conclusions.overall_table(comparison), *by_client)
    write_comparison_page(comparison, folder / files.REPORT)


def write_comparison_page(comparison: CompareResult, path: Path) -> None:
    title = f"Is federating worth it? {run_text.title(comparison.results[0])}"
    verdict = conclusions.verdict(comparison)
    write_page(path, title, verdict, _sections(comparison), comparison.summary["cautions"], {})


def _sections(comparison: CompareResult) -> Iterator[Section]:
    summary = comparison.summary
    overall = conclusions.overall_table(comparison)
    yield Section(
        "Over all clients",
        f"{overall.caption} On everyone's rows, the score for training alone is the mean over the clients' "
        "models. On own rows, each client's test rows are scored by the model that it would use.",
        table=replace(overall, caption=""),
    )
    text = "The change is federated minus alone on the same rows, and has its own interval."
    for metric in comparison.shown_metrics:
        for rows in ROW_NAMES:
            table = conclusions.client_table(comparison, rows, metric)
            pictures = {}
            if metric == comparison.shown_metrics[0]:
                pictures[f"{metric}_{rows}"] = "The three ways", _ways(comparison, rows, metric)
                pictures[f"{metric}_{rows}_change"] = "What joining changes", _gains(comparison, rows, metric)
            yield Section(table.caption.rstrip("."), text, pictures, replace(table, caption=""), wide=True)
            text = ""
    runs = {"federated": [result.metrics for result in comparison.results]}
    curves = {
        column: (run_text.heading(column), figures.seed_bands(runs, column, run_text.heading(column), None))
        for column in ("train_loss", "test_loss")
    }
    yield Section("Did the federated run converge?", "If both losses still fall, add more rounds.", curves)
    yield from data_section(summary["data_notes"])
    yield Section(
        "Method",
        f"Federated: {run_text.method(comparison.results[0])} Pooled: {summary['pooled_work']}, which is as "
        "many steps as a client takes and as many examples as a cohort sees. Alone: each client does its "
        "local work in every round. For each seed, all three have the same split, scaling, initial weights, "
        "learning rate and rounds, and are scored after the last round. Intervals allow for both the seeds "
        "and the number of test rows.",
        table=settings_table({**summary["settings"], "seeds": len(summary["seeds"])}),
    )


def _axes_by_client(names: list[str], label: str) -> tuple[Figure, Any]:
    figure, axes = new_axes(capitalised(label), "", height=min(7.0, 1.6 + 0.42 * len(names)))
    named = names if len(names) <= MAX_CLIENTS_DRAWN else []
    axes.set_yticks(range(len(named)), [name_label(name) for name in named])
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.grid(visible=False, axis="y")
    return figure, axes


def _error_bars(axes: Any, scores: Sequence[Score | None], offset: float, scale: float, **style: Any) -> None:
    drawn = {position + offset: score for position, score in enumerate(scores) if score}
    values = [scale * score.value for score in drawn.values()]
    margins = [scale * (score.margin or 0) for score in drawn.values()]
    axes.errorbar(values, list(drawn), xerr=margins, linestyle="", elinewidth=1.2, **style)


def _ways(comparison: CompareResult, rows: str, metric: str) -> Figure | None:
    names = [each["client"] for each in comparison.summary["clients"]]
    if len(names) > MAX_CLIENTS_DRAWN:
        return None
    figure, axes = _axes_by_client(names, f"{spelled(metric)} on {ROW_NAMES[rows]}")
    for position, (way, (colour, marker)) in enumerate(WAY_STYLES.items()):
        scores = [comparison.score(name, way, rows, metric) for name in names]
        offset = 0.22 * (position - 1)
        _error_bars(axes, scores, offset, 1, label=WAY_NAMES[way], color=colour, marker=marker, markersize=5)
    if metric == "accuracy":
        axes.set_xlim(max(0.0, axes.get_xlim()[0]), min(1.005, axes.get_xlim()[1]))
        axes.xaxis.set_major_formatter(percent)
    figure.legend(loc="outside lower center", ncols=len(WAY_STYLES))
    return figure


def _gains(comparison: CompareResult, rows: str, metric: str) -> Figure:
    gains = comparison.gains(rows, metric)
    if len(gains) > MAX_CLIENTS_DRAWN:
        gains = dict(sorted(gains.items(), key=lambda pair: -pair[1].value if pair[1] else 0))
    unit, scale = (", in points", 100) if metric == "accuracy" else ("", 1)
    figure, axes = _axes_by_client(list(gains), f"{spelled(metric)}, federated minus alone{unit}")
    axes.axvline(0, color=GREY, linewidth=1)
    for verdict, colour in VERDICT_COLOURS.items():
        scores = [gain if gain and gain.verdict == verdict else None for gain in gains.values()]
        if any(scores):
            _error_bars(axes, scores, 0, scale, label=verdict, color=colour, marker="o", markersize=4)
    if any(gains.values()):
        figure.legend(loc="outside lower center", ncols=4)
    return figure
