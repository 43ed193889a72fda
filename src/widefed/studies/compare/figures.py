"""A comparison's figures."""

from collections.abc import Sequence
from typing import Any

from matplotlib.figure import Figure

from widefed.report.figures import MAX_CLIENTS_NAMED, axes_by_name
from widefed.report.legend import add_legend
from widefed.report.run_text import heading
from widefed.report.style import COLOURS, GREY, new_axes, percent
from widefed.studies.compare.record import ComparisonSummary, Importance, Score
from widefed.studies.compare.tables import ROW_NAMES, WAY_NAMES
from widefed.studies.compare.verdict import noun

WAY_STYLES = {"federated": (COLOURS[0], "o"), "pooled": (COLOURS[2], "s"), "local": (COLOURS[1], "^")}
VERDICT_STYLES = {
    "better": (COLOURS[0], "o"),
    "worse": (COLOURS[1], "s"),
    "within noise": (GREY, "o"),
    "too few rows": (GREY, "x"),
}


def _error_bars(
    axes: Any, scores: Sequence[Score | Importance | None], offset: float, scale: float, **style: Any
) -> None:
    drawn = {position + offset: score for position, score in enumerate(scores) if score}
    values = [scale * score.value for score in drawn.values()]
    margins = [scale * (score.margin or 0) for score in drawn.values()]
    bars = axes.errorbar(values, list(drawn), xerr=margins, linestyle="", elinewidth=1.2, **style)
    if len(scores) > MAX_CLIENTS_NAMED:  # So many intervals would hide the values.
        bars.lines[2][0].set_alpha(0.25)


def ways_by_client(comparison: ComparisonSummary, rows: str, metric: str) -> Figure | None:
    names = [each.client for each in comparison.record.clients]
    if len(names) > MAX_CLIENTS_NAMED:
        return None
    figure, axes = axes_by_name(
        names, f"{heading(metric)} on {ROW_NAMES[rows]}", noun(comparison), inches_per_name=0.4
    )
    for position, (way, (colour, marker)) in enumerate(WAY_STYLES.items()):
        scores = [comparison.score(name, way, rows, metric) for name in names]
        offset = 0.22 * (position - 1)
        _error_bars(axes, scores, offset, 1, label=WAY_NAMES[way], color=colour, marker=marker, markersize=5)
    if metric in ("accuracy", "auroc"):
        axes.set_xlim(max(0.0, axes.get_xlim()[0]), min(1.005, axes.get_xlim()[1]))
    if metric == "accuracy":
        axes.xaxis.set_major_formatter(percent)
    add_legend(figure)
    return figure


def gains_by_client(comparison: ComparisonSummary, rows: str, metric: str) -> Figure:
    gains = comparison.gains(rows, metric)
    if len(gains) > MAX_CLIENTS_NAMED:
        gains = dict(sorted(gains.items(), key=lambda pair: -pair[1].value if pair[1] else 0))
    order = f"{len(gains):,} {noun(comparison)}s, highest first"
    unit, scale = (", in points", 100) if metric == "accuracy" else ("", 1)
    figure, axes = axes_by_name(
        list(gains), f"{heading(metric)}, federated minus alone{unit}", noun(comparison), order
    )
    axes.axvline(0, color=GREY, linewidth=1)
    for verdict, (colour, marker) in VERDICT_STYLES.items():
        scores = [gain if gain and gain.verdict == verdict else None for gain in gains.values()]
        if any(scores):
            _error_bars(axes, scores, 0, scale, label=verdict, color=colour, marker=marker, markersize=4)
    if len(known := [gain for gain in gains.values() if gain]) > MAX_CLIENTS_NAMED:
        # Among many intervals some are very wide. They run off the axes, so as not to squash the values.
        values = [0, *(scale * gain.value for gain in known)]
        low, high = axes.get_xlim()
        if reach := max(values) - min(values):
            axes.set_xlim(max(low, min(values) - reach), min(high, max(values) + reach))
    add_legend(figure)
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
    handles, labels = axes.get_legend_handles_labels()
    add_legend(figure, handles[::-1], labels[::-1])
    return figure


def importance(comparison: ComparisonSummary) -> Figure:
    columns = sorted(comparison.record.importance, key=lambda each: -each.value)[:MAX_CLIENTS_NAMED]
    figure, axes = axes_by_name(
        [each.column for each in columns], "Rise in the test loss, in percent", "column"
    )
    axes.axvline(0, color=GREY, linewidth=1)
    _error_bars(axes, columns, 0, 100, color=COLOURS[0], marker="o", markersize=4)
    return figure
