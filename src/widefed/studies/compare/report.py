"""A comparison's files: its record, its tables and its page."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from widefed.io import folder as files
from widefed.io.tables import to_csv
from widefed.report import figures as common
from widefed.report import run_text as run_words
from widefed.report.labels import name_label
from widefed.report.page import Section, write_page
from widefed.report.run_report import data_section, settings_table
from widefed.report.style import COLOURS, GREY, new_axes, percent
from widefed.studies.compare import conclusions
from widefed.studies.compare.conclusions import GAIN, METRIC_NAMES, ROW_NAMES, WAY_NAMES, Figures
from widefed.studies.compare.result import SCORES_TABLE, WAYS, CompareResult

MOST_CLIENTS_DRAWN = 20
MARKERS = {"federated": "o", "pooled": "s", "local": "^"}


def write_comparison_files(comparison: CompareResult, folder: Path) -> None:
    tables = [
        conclusions.overall_table(comparison),
        *(conclusions.client_table(comparison, rows) for rows in ROW_NAMES),
    ]
    files.write_whole(folder / SCORES_TABLE, to_csv(comparison.scores))
    files.write_whole(folder / "table.md", "\n".join(table.markdown() for table in tables))
    files.write_whole(folder / "table.tex", "\n".join(table.latex() for table in tables))
    write_comparison_page(comparison, folder / files.REPORT)


def write_comparison_page(comparison: CompareResult, path: Path) -> None:
    title = f"Is federating worth it? {run_words.title(comparison.results[0])}"
    write_page(
        path,
        title,
        conclusions.verdict(comparison),
        _sections(comparison),
        comparison.summary["cautions"],
        {},
    )


def _sections(comparison: CompareResult) -> Iterator[Section]:
    summary, figures, first = comparison.summary, Figures(comparison), comparison.results[0]
    overall = conclusions.overall_table(comparison)
    yield Section(
        "Over all clients",
        f"{overall.caption} On everyone's rows, the figure for training alone is the mean of the clients' "
        "models. On own rows, each client's test rows are scored by the model that it would use.",
        table=replace(overall, caption=""),
    )
    for metric in figures.metrics:
        for rows in ROW_NAMES:
            table = conclusions.client_table(comparison, rows, metric)
            yield Section(
                table.caption.rstrip("."),
                "The change is federated minus alone on the same rows, with an interval of its own."
                * (metric == figures.metrics[0] and rows == "own"),
                {
                    f"{metric}_{rows}": ("The three ways", _ways(figures, rows, metric)),
                    f"{metric}_{rows}_change": ("What joining changes", _changes(figures, rows, metric)),
                }
                if metric == figures.metrics[0]
                else {},
                replace(table, caption=""),
                wide=True,
            )
    runs = {"federated": [result.metrics for result in comparison.results]}
    curves = {
        column: (run_words.heading(column), common.seed_bands(runs, column, run_words.heading(column), None))
        for column in ("train_loss", "test_loss")
    }
    yield Section(
        "Did the federated run converge?", "If both losses still fall, give it more rounds.", curves
    )
    yield from data_section(summary["data_notes"])
    yield Section(
        "Method",
        f"Federated: {run_words.method(first)} Pooled: {summary['pooled_work']}, which is as many steps "
        "as a client takes and as many examples as a cohort sees. Alone: each client does its local work in "
        "every round. "
        "For each seed, all three have the same split, scaling, first weights, rate and rounds, and are "
        "scored after the last round. Intervals allow for both the seeds and the number of test rows.",
        table=settings_table({**summary["settings"], "seeds": len(summary["seeds"])}),
    )


def _axes_by_client(names: list[str], label: str) -> tuple[Figure, Any]:
    figure, axes = new_axes(label[0].upper() + label[1:], "", height=min(7.0, 1.6 + 0.42 * len(names)))
    named = names if len(names) <= MOST_CLIENTS_DRAWN else []
    axes.set_yticks(range(len(named)), [name_label(name) for name in named])
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.grid(visible=False, axis="y")
    return figure, axes


def _points(axes: Any, found: list[Any], offset: float, scale: float, **style: Any) -> None:
    places = [place for place, each in enumerate(found) if each]
    values, margins = ([scale * (found[place][key] or 0) for place in places] for key in ("value", "margin"))
    axes.errorbar(
        values, [place + offset for place in places], xerr=margins, linestyle="", elinewidth=1.2, **style
    )


def _ways(figures: Figures, rows: str, metric: str) -> Figure | None:
    names = list(figures.clients)
    if len(names) > MOST_CLIENTS_DRAWN:
        return None
    figure, axes = _axes_by_client(names, f"{METRIC_NAMES[metric]} on {ROW_NAMES[rows]}")
    for position, way in enumerate(WAYS):
        found = [figures.get(name, way, rows, metric) for name in names]
        style = {"color": COLOURS[(0, 2, 1)[position]], "marker": MARKERS[way], "markersize": 5}
        _points(axes, found, 0.22 * (position - 1), 1, label=WAY_NAMES[way], **style)
    if metric == "accuracy":
        axes.set_xlim(max(0.0, axes.get_xlim()[0]), min(1.005, axes.get_xlim()[1]))
        axes.xaxis.set_major_formatter(percent)
    figure.legend(loc="outside lower center", ncols=len(WAYS))
    return figure


def _changes(figures: Figures, rows: str, metric: str) -> Figure:
    gains = {name: figures.get(name, GAIN, rows, metric) for name in figures.clients}
    if len(gains) > MOST_CLIENTS_DRAWN:
        gains = dict(sorted(gains.items(), key=lambda pair: -pair[1]["value"] if pair[1] else 0))
    unit, scale = (", in points", 100) if metric == "accuracy" else ("", 1)
    figure, axes = _axes_by_client(list(gains), f"{METRIC_NAMES[metric]}, federated minus alone{unit}")
    axes.axvline(0, color=GREY, linewidth=1)
    for verdict, colour in (
        ("better", COLOURS[0]),
        ("worse", COLOURS[1]),
        ("within noise", GREY),
        ("too few rows", "#b8bfc7"),
    ):
        found = [gain if gain and gain["verdict"] == verdict else None for gain in gains.values()]
        if any(found):
            _points(axes, found, 0, scale, label=verdict, color=colour, marker="o", markersize=4)
    if any(gains.values()):
        figure.legend(loc="outside lower center", ncols=4)
    return figure
