"""A comparison's figures."""

from collections.abc import Sequence
from typing import Any

from matplotlib.figure import Figure

from widefed.report.labels import name_label
from widefed.report.run_text import capitalised, spelled
from widefed.report.style import COLOURS, GREY, new_axes, percent
from widefed.studies.compare.record import ComparisonSummary, Importance, Score
from widefed.studies.compare.tables import ROW_NAMES, WAY_NAMES

MAX_NAMES_DRAWN = 20
WAY_STYLES = {"federated": (COLOURS[0], "o"), "pooled": (COLOURS[2], "s"), "local": (COLOURS[1], "^")}
VERDICT_COLOURS = {"better": COLOURS[0], "worse": COLOURS[1], "within noise": GREY, "too few rows": "#b8bfc7"}


def _axes_by_name(names: list[str], label: str) -> tuple[Figure, Any]:
    figure, axes = new_axes(capitalised(label), "", height=min(5.5, 1.6 + 0.42 * len(names)))
    named = names if len(names) <= MAX_NAMES_DRAWN else []
    axes.set_yticks(range(len(named)), [name_label(name) for name in named])
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.grid(visible=False, axis="y")
    return figure, axes


def _error_bars(
    axes: Any, scores: Sequence[Score | Importance | None], offset: float, scale: float, **style: Any
) -> None:
    drawn = {position + offset: score for position, score in enumerate(scores) if score}
    values = [scale * score.value for score in drawn.values()]
    margins = [scale * (score.margin or 0) for score in drawn.values()]
    axes.errorbar(values, list(drawn), xerr=margins, linestyle="", elinewidth=1.2, **style)


def ways_by_client(comparison: ComparisonSummary, rows: str, metric: str) -> Figure | None:
    names = [each.client for each in comparison.record.clients]
    if len(names) > MAX_NAMES_DRAWN:
        return None
    figure, axes = _axes_by_name(names, f"{spelled(metric)} on {ROW_NAMES[rows]}")
    for position, (way, (colour, marker)) in enumerate(WAY_STYLES.items()):
        scores = [comparison.score(name, way, rows, metric) for name in names]
        offset = 0.22 * (position - 1)
        _error_bars(axes, scores, offset, 1, label=WAY_NAMES[way], color=colour, marker=marker, markersize=5)
    if metric in ("accuracy", "auroc"):
        axes.set_xlim(max(0.0, axes.get_xlim()[0]), min(1.005, axes.get_xlim()[1]))
    if metric == "accuracy":
        axes.xaxis.set_major_formatter(percent)
    figure.legend(loc="outside lower center", ncols=len(WAY_STYLES))
    return figure


def gains_by_client(comparison: ComparisonSummary, rows: str, metric: str) -> Figure:
    gains = comparison.gains(rows, metric)
    if len(gains) > MAX_NAMES_DRAWN:
        gains = dict(sorted(gains.items(), key=lambda pair: -pair[1].value if pair[1] else 0))
    unit, scale = (", in points", 100) if metric == "accuracy" else ("", 1)
    figure, axes = _axes_by_name(list(gains), f"{spelled(metric)}, federated minus alone{unit}")
    axes.axvline(0, color=GREY, linewidth=1)
    for verdict, colour in VERDICT_COLOURS.items():
        scores = [gain if gain and gain.verdict == verdict else None for gain in gains.values()]
        if any(scores):
            _error_bars(axes, scores, 0, scale, label=verdict, color=colour, marker="o", markersize=4)
    if any(gains.values()):
        figure.legend(loc="outside lower center", ncols=4)
    return figure


def calibration(comparison: ComparisonSummary) -> Figure:
    figure, axes = new_axes("Predicted", "Observed", height=3.8)
    curves = comparison.record.calibration
    ends = [end(value for each in curves for value in each.predicted) for end in (min, max)]
    axes.plot(ends, ends, color=GREY, linewidth=1)
    for each in reversed(curves):  # The federated way is drawn on top, where it equals the pooled one.
        colour, marker = WAY_STYLES[each.way]
        axes.plot(
            each.predicted,
            each.observed,
            color=colour,
            marker=marker,
            markersize=4,
            label=WAY_NAMES[each.way],
        )
    figure.legend(loc="outside lower center", ncols=len(WAY_STYLES), reverse=True)
    return figure


def importance(comparison: ComparisonSummary) -> Figure:
    columns = sorted(comparison.record.importance, key=lambda each: -each.value)[:MAX_NAMES_DRAWN]
    figure, axes = _axes_by_name([each.column for each in columns], "rise in the test loss, in percent")
    axes.axvline(0, color=GREY, linewidth=1)
    _error_bars(axes, columns, 0, 100, color=COLOURS[0], marker="o", markersize=4)
    return figure
