"""A report's figures. A function returns None if the runs have nothing for it to show."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator, NullFormatter, PercentFormatter
from rich.cells import cell_len

from widefed.report.intervals import mean_and_margin
from widefed.report.labels import name_labels
from widefed.report.legend import add_legend
from widefed.report.style import COLOURS, GREY, line_style, log_axis, new_axes, percent

MAX_CURVES = 14
MAX_CLIENTS_NAMED = 20
INCHES_PER_NAME = 0.24
MAX_CLIENTS_DRAWN = 400
MAX_LABELS_DRAWN = 100
MAX_LABELS_NAMED = 12
# The letters that fit side by side below axes that have names on their left.
MAX_UPRIGHT_LETTERS = 24
# A diverging run's last losses are too large to put on an axis.
MAX_VALUE_DRAWN = 1e30
TWO_SEEDS = "Two seeds are drawn as thin lines, in place of a band."
# The x axes that curves can be drawn against.
X_LABELS = {
    "round": "Round",
    "bytes": "Bytes sent, up and down",
    "bytes_up": "Bytes sent by clients",
    "simulated_seconds": "Simulated seconds",
}
# A label's position fixes its colour. The last is for a figure that has no legend.
CURVE_LABELS = ("test", "train", "validation", "personal test", "personal validation", "unseen", "")


def learning_curves(
    runs: Mapping[str, pd.DataFrame],
    columns: list[str],
    ylabel: str,
    against: str = "round",
    kept_round: int | None = None,
) -> Figure | None:
    """A line for each run and column that has values. `against` is one of `X_LABELS`."""
    curves = {}
    for position, (name, metrics) in enumerate(runs.items()):
        progress = _x_values(metrics, against)
        for column in filter(metrics.__contains__, columns):
            shown = (metrics[column].abs() < MAX_VALUE_DRAWN) & progress.notna()
            if shown.any():
                label = name if len(runs) > 1 else _rows_of(column)
                slot = position if len(runs) > 1 else CURVE_LABELS.index(label)
                curves[label] = progress[shown], metrics.loc[shown, column], line_style(slot)
    if not curves:
        return None
    figure, axes = new_axes(X_LABELS[against], ylabel)
    for x, values, style in curves.values():
        axes.plot(x, values, marker="o" if len(x) <= 20 else None, markersize=3.5, **style)
    _scale_y_to_curves(axes, columns[0], [values for _, values, _ in curves.values()], cap=len(runs) > 1)
    _scale_x(axes, against)
    if (against == "round" and any(curves)) or len(runs) > 1:
        _add_legend(figure, axes.lines, curves)
    if kept_round:
        axes.axvline(kept_round, color=GREY, linestyle=":", linewidth=1)
    return figure


def has_values(metrics: pd.DataFrame, columns: list[str]) -> bool:
    """Whether any of these columns has a value that can be drawn."""
    return bool((metrics.filter(columns).abs() < MAX_VALUE_DRAWN).any(axis=None))


def _rows_of(column: str) -> str:
    """Which of `CURVE_LABELS` a column of metrics.csv belongs to."""
    return next(label for label in CURVE_LABELS if column.replace("_", " ").startswith(label))


def seed_bands(
    groups: Mapping[str, Sequence[pd.DataFrame]],
    column: str,
    ylabel: str,
    target: float | None,
    against: str = "round",
) -> Figure | None:
    """For each group of runs' metrics, the mean by round and its confidence band, at the mean `against`.

    Two runs are drawn themselves, because their band would be 12.7 times as wide as the gap between them.
    """
    figure, axes = new_axes(X_LABELS[against], ylabel)
    lines, kept = {}, {}
    for position, (name, runs) in enumerate(groups.items()):
        progress = pd.concat([_x_values(metrics, against) for metrics in runs], axis=1).mean(axis=1)
        values = [metrics.get(column, metrics["round"] * math.nan) for metrics in runs]
        samples = pd.concat(values, axis=1).set_axis(progress)
        samples = samples[samples.index.notna()]
        if len(samples := samples.where(samples.abs() < MAX_VALUE_DRAWN).dropna()):
            kept[name], marker = samples, "o" if len(samples) <= 3 else None
            (lines[name],) = axes.plot(samples.mean(axis=1), marker=marker, **line_style(position))
    if not kept:
        return None
    for name, samples in kept.items():
        if samples.shape[1] == 2:
            marker = "." if len(samples) == 1 else None
            axes.plot(samples, color=lines[name].get_color(), marker=marker, alpha=0.45, linewidth=0.7)
    _scale_y_to_curves(axes, column, [samples.mean(axis=1) for samples in kept.values()])
    _scale_x(axes, against)
    axes.set_ylim(axes.get_ylim())  # A wide early band must not squash the curves.
    low, high = axes.get_ylim()
    for name, samples in kept.items():
        if samples.shape[1] > 2:
            mean, margin = mean_and_margin(samples)
            in_view = mean.between(low, high).tolist()  # Elsewhere the band would be a stray stripe.
            band = mean.index, mean - margin, mean + margin
            axes.fill_between(*band, where=in_view, color=lines[name].get_color(), alpha=0.16, linewidth=0)
    if target and low <= target <= high:
        lines["target accuracy"] = axes.axhline(target, color=GREY, linestyle=":", linewidth=1)
    _add_legend(figure, list(lines.values()), lines)
    return figure


def score_by_epsilon(curves: Mapping[str, pd.DataFrame], column: str, ylabel: str) -> Figure | None:
    """Each curve has rows of a sweep's table, in the order of ε. One whose ε is infinite is a level line."""
    figure, axes = new_axes("ε", ylabel)
    lines, means = {}, []
    for position, (name, rows) in enumerate(curves.items()):
        if len(rows := rows[rows[column].abs() < MAX_VALUE_DRAWN]) == 0:
            continue
        mean, margin, style = rows[column], rows[f"{column}_margin"].fillna(0), line_style(position)
        means.append(mean)
        if math.isinf(rows["epsilon"].iloc[0]):
            level, width = mean.iloc[0], margin.iloc[0]
            lines[name] = axes.axhline(level, color=style["color"], linestyle="--", linewidth=1.2)
            axes.axhspan(level - width, level + width, color=style["color"], alpha=0.12, linewidth=0)
        else:
            bars = axes.errorbar(
                rows["epsilon"], mean, margin, marker="o", markersize=4, capsize=3, elinewidth=1, **style
            )
            lines[name] = bars.lines[0]
    if not lines:
        return None
    spent = pd.concat(curves.values())["epsilon"].loc[np.isfinite]
    if 0 < 4 * spent.min() <= spent.max():
        log_axis(axes, "x")
        ticks = sorted({float(f"{each:.2g}") for each in spent})
        if np.diff(np.log(ticks)).min() > np.log(ticks[-1] / ticks[0]) / 12:  # Their labels have room.
            axes.set_xticks(ticks)
    _scale_scores(axes, column, pd.concat(means))
    _add_legend(figure, list(lines.values()), lines)
    return figure


def label_shares(labels: pd.DataFrame) -> Figure:
    """Each client's mix of labels, with clients ordered by their commonest label."""
    clients = labels["client"].drop_duplicates()
    drawn = _evenly_spaced(clients, MAX_CLIENTS_DRAWN)
    commonest = labels.groupby("label")["examples"].sum().nlargest(MAX_LABELS_DRAWN).index
    order = [label for label in labels["label"].unique() if label in commonest]
    chosen = labels[labels["client"].isin(drawn)]
    counts = chosen[chosen["label"].isin(order)].pivot_table("examples", "label", "client", aggfunc="sum")
    shares = (counts / chosen.groupby("client")["examples"].sum()).reindex(order, columns=drawn).fillna(0)
    values = shares.to_numpy()
    shares = shares.iloc[:, np.lexsort((-values.max(0), values.argmax(0)))]

    sample = f"{len(drawn):,} of {len(clients):,}" if len(drawn) < len(clients) else f"{len(clients):,}"
    rarer = labels["label"].nunique() - len(order)
    figure, axes = axes_by_name(
        list(shares.columns),
        f"Label ({rarer:,} rarer left out)" if rarer else "Label",
        "client",
        f"{sample} clients,\nby commonest label",
    )
    image = axes.imshow(shares.T, aspect="auto", cmap=colormaps["Blues"], vmin=0, interpolation="nearest")
    axes.set_ylim(len(drawn) - 0.5, -0.5)
    axes.grid(visible=False)
    bar = figure.colorbar(image, location="top", aspect=30, format=PercentFormatter(1, decimals=0))
    bar.set_label("Share of the client's examples")
    height = figure.get_figheight() + 0.7
    every = math.ceil(len(order) / MAX_LABELS_NAMED)
    names = name_labels(order[::every], 14)
    axes.set_xticks(range(0, len(order), every), names)
    longest = max(map(cell_len, names))
    if len(names) > 2 and len(names) * longest > MAX_UPRIGHT_LETTERS:
        axes.tick_params("x", labelrotation=90)
        height += 0.09 * longest
    figure.set_figheight(height)
    return figure


def client_sizes(sizes: "pd.Series[int]") -> Figure:
    """`sizes` is indexed by client."""
    drawn = _evenly_spaced(sizes.sort_values(ascending=False, kind="stable"), MAX_CLIENTS_DRAWN)
    order = f"{len(sizes):,} clients, largest first"
    figure, axes = axes_by_name(list(drawn.index), "Training examples", "client", order)
    if len(drawn) <= MAX_CLIENTS_NAMED:
        axes.barh(range(len(drawn)), drawn, 0.7, color=COLOURS[0])
    else:
        edges = np.arange(len(drawn) + 1) - 0.5
        axes.stairs(drawn, edges, orientation="horizontal", fill=True, color=COLOURS[0])
    held = sizes[sizes > 0]
    if held.max() > 50 * held.min():
        log_axis(axes, "x")
    else:
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    return figure


def client_scores(clients: pd.DataFrame, column: str) -> Figure | None:
    """The final model's score on each client, worst first, beside any personal model's."""
    clients = clients.set_index("client")
    scores = clients[column]
    scores = scores[scores.abs() < MAX_VALUE_DRAWN].sort_values(ascending=column.endswith("accuracy"))
    if scores.empty:
        return None
    drawn = _evenly_spaced(scores, MAX_CLIENTS_DRAWN)
    order = f"{len(scores):,} clients, worst first"
    figure, axes = axes_by_name(list(drawn.index), _score_label(column), "client", order)
    places, are_many = range(len(drawn)), len(drawn) > 2 * MAX_CLIENTS_NAMED
    personal = clients.get(f"personal_{column}")
    # The global model's marks lie on top and are the smaller, so that both show where the scores are equal.
    (marks,) = axes.plot(drawn, places, "-" if are_many else "o", color=COLOURS[0], markersize=5, zorder=3)
    if personal is not None:
        marks.set_label("global")
        personal = personal[drawn.index].where(lambda values: values.abs() < MAX_VALUE_DRAWN)
        axes.plot(personal, places, "D", color=COLOURS[3], markersize=3 if are_many else 7, label="personal")
    if len(scores) > 2:
        label = "median" if personal is None else "global median"
        axes.axvline(scores.median(), color=GREY, linestyle="--", linewidth=1, label=label)
    add_legend(figure)
    _scale_scores(axes, column, pd.concat([scores, personal]), "x")
    return figure


def axes_by_name(
    names: Sequence[str], xlabel: str, noun: str, order: str = "", inches_per_name: float = INCHES_PER_NAME
) -> tuple[Figure, Axes]:
    """Axes with a row for each name, from the top down. If they are too many to name, `order` labels them."""
    if len(names) <= MAX_CLIENTS_NAMED:
        figure, axes = new_axes(
            xlabel, noun.capitalize(), height=max(1.7, 0.8 + inches_per_name * len(names))
        )
        axes.set_yticks(range(len(names)), name_labels(names, 18))
    else:
        figure, axes = new_axes(xlabel, order)
        axes.set_yticks([])
    margin = max(0.5, len(names) / 50)
    axes.set_ylim(len(names) - 1 + margin, -margin)
    axes.grid(visible=False, axis="y")
    return figure, axes


def client_spread(runs: Mapping[str, pd.DataFrame | None], column: str) -> Figure | None:
    """For several runs, the score that each share of the clients falls below."""
    figure, axes = new_axes("Percentile of clients", _score_label(column))
    drawn = {}
    for position, (name, clients) in enumerate(runs.items()):
        if clients is not None and len(
            scores := clients.loc[clients[column].abs() < MAX_VALUE_DRAWN, column]
        ):
            # Steps, because a slope between two clients would show scores that no client has.
            edges = np.linspace(0, 1, min(len(scores), MAX_CLIENTS_DRAWN) + 1)
            levels = _evenly_spaced(scores.sort_values(), MAX_CLIENTS_DRAWN).tolist()
            axes.plot(100 * edges, [*levels, levels[-1]], drawstyle="steps-post", **line_style(position))
            drawn[name] = scores
    if not drawn:
        return None
    _scale_scores(axes, column, pd.concat(drawn.values()))
    _add_legend(figure, axes.lines, drawn)
    return figure


def _add_legend(figure: Figure, lines: Sequence[Line2D], names: Collection[str]) -> None:
    """A curve that hides earlier ones is first given gaps, through which they show."""
    points = [np.asarray(line.get_xydata(), float) for line in lines]
    for position, (line, own) in enumerate(zip(lines, points, strict=True)):
        if hidden := sum(xy.shape == own.shape and np.allclose(xy, own, 2e-3) for xy in points[:position]):
            line.set_linestyle((0, (4 / hidden, 6 - 4 / hidden)))
    add_legend(figure, lines, name_labels(list(names), 80))


def _score_label(column: str) -> str:
    rows = column.rpartition("_")[0] or "training"
    return f"{column.rpartition('_')[2].capitalize()} on own {rows} rows"


def _evenly_spaced(values: "pd.Series[Any]", limit: int) -> "pd.Series[Any]":
    return values.iloc[np.linspace(0, len(values) - 1, min(limit, len(values))).round().astype(int)]


def _x_values(metrics: pd.DataFrame, against: str) -> "pd.Series[Any]":
    if against == "bytes":
        return (metrics["bytes_up"] + metrics["bytes_down"]).cumsum()
    return metrics[against].cumsum() if against == "bytes_up" else metrics[against]


def _scale_x(axes: Axes, against: str) -> None:
    if against == "round":
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
        return
    ends = [np.max(line.get_xdata()) for line in axes.lines]
    if max(ends) > 8 * min(ends):  # The cheaper runs would be squashed against the axis.
        axes.set_xscale("log")
        axes.xaxis.set_minor_formatter(NullFormatter())
    else:
        axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(EngFormatter("B") if against.startswith("bytes") else "{x:,.10g}")


def _scale_y_to_curves(axes: Axes, column: str, curves: "list[pd.Series[float]]", cap: bool = True) -> None:
    """With `cap`, an exploding loss leaves the top of the axes, so that it does not flatten the others."""
    values = pd.concat(curves)
    ceiling = 100 * min(curve.max() for curve in curves)
    if not cap or column.endswith("accuracy") or not 0 < values.min() < ceiling < values.max():
        _scale_scores(axes, column, values)
        return
    shown = values[values <= ceiling]
    axes.set_ylim(shown.min() / 1.2, shown.max() * 1.5)
    log_axis(axes, "y")


def _scale_scores(axes: Axes, column: str, values: "pd.Series[float]", name: Literal["x", "y"] = "y") -> None:
    if column.endswith("accuracy"):
        axis = axes.xaxis if name == "x" else axes.yaxis
        low, high = axis.get_view_interval()
        margin = 0.02 * (high - low)
        axes.set(**{f"{name}lim": (max(low, -margin), min(high, 1 + margin))})
        axis.set_major_locator(MaxNLocator(7, steps=[1, 2, 5, 10]))
        axis.set_major_formatter(percent)
    elif values.min() > 0 and values.max() > 10 * values.min():
        log_axis(axes, name)
