"""A report's figures. Each is None where the runs hold nothing for it to show."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import (
    EngFormatter,
    MaxNLocator,
    NullFormatter,
    PercentFormatter,
)
from rich.cells import cell_len

from widefed.report.intervals import mean_and_margin
from widefed.report.labels import name_label
from widefed.report.style import COLOURS, GREY, line_style, log_axis, new_axes, percent

MOST_CLIENTS_NAMED = 20
MOST_CLIENTS_DRAWN = 400
MOST_LABELS_DRAWN = 100
# A diverging run's last losses are too large to put on an axis.
LARGEST_DRAWN = 1e30
# What curves can be drawn against.
PROGRESS = {
    "round": "Round",
    "bytes": "Bytes sent, up and down",
    "bytes_up": "Bytes sent by clients",
    "simulated_seconds": "Simulated seconds",
}
# Each keeps its colour. The last is for a figure that has no legend.
ROWS_SCORED = ("test", "train", "validation", "personal test", "personal validation", "")


def learning_curves(
    runs: Mapping[str, pd.DataFrame], columns: list[str], ylabel: str, against: str = "round"
) -> Figure | None:
    """A line for each run and column that has values. `against` is one of `PROGRESS`."""
    curves = {}
    for position, (name, metrics) in enumerate(runs.items()):
        for column in columns:
            progress = _progress(metrics, against)
            shown = (metrics[column].abs() < LARGEST_DRAWN) & progress.notna()
            if shown.any():
                label = name if len(runs) > 1 else column.rpartition("_")[0].replace("_", " ")
                style = position if len(runs) > 1 else ROWS_SCORED.index(label)
                curves[label] = progress[shown], metrics.loc[shown, column], line_style(style)
    if not curves:
        return None
    abreast = _legend_columns(curves)
    figure, axes = new_axes(PROGRESS[against], ylabel, height=3.1 + 0.21 * -(-len(curves) // abreast))
    lines = [
        axes.plot(rounds, values, marker="o" if len(rounds) <= 20 else None, markersize=3.5, **style)[0]
        for rounds, values, style in curves.values()
    ]
    _uncover(lines)
    _scale_for_curves(axes, columns[0], [values for _, values, _ in curves.values()], cap=len(runs) > 1)
    _scale_progress(axes, against)
    if (against == "round" and any(curves)) or len(runs) > 1:
        labels = [name_label(label, 64) for label in curves]
        figure.legend(lines, labels, loc="outside lower center", ncols=abreast)
    return figure


def seed_bands(
    groups: Mapping[str, Sequence[pd.DataFrame]],
    column: str,
    ylabel: str,
    target: float | None,
    against: str = "round",
) -> Figure | None:
    """For each group of runs' metrics, the mean by round and its confidence band, at the mean `against`."""
    columns = _legend_columns(groups)
    figure, axes = new_axes(PROGRESS[against], ylabel, height=3.1 + 0.21 * -(-len(groups) // columns))
    bands = {}
    for position, (name, runs) in enumerate(groups.items()):
        progress = pd.concat([_progress(metrics, against) for metrics in runs], axis=1).mean(axis=1)
        samples = pd.concat([metrics[column] for metrics in runs], axis=1).set_axis(progress)
        samples = samples[samples.index.notna()]
        mean, margin = mean_and_margin(samples.where(samples.abs() < LARGEST_DRAWN).dropna())
        if len(mean):
            (line,) = axes.plot(
                mean.index, mean, marker="o" if len(mean) <= 3 else None, **line_style(position)
            )
            bands[name] = line, mean, margin.fillna(0)
    if not bands:
        return None
    _scale_for_curves(axes, column, [mean for _, mean, _ in bands.values()])
    _scale_progress(axes, against)
    axes.set_ylim(axes.get_ylim())  # A wide early band must not squash the curves.
    for line, mean, margin in bands.values():
        band = mean.index, mean - margin, mean + margin
        in_view = mean.between(
            *axes.get_ylim()
        ).tolist()  # The band of a curve off the axis is a stray stripe.
        axes.fill_between(*band, where=in_view, color=line.get_color(), alpha=0.16, linewidth=0)
    if target:
        axes.axhline(target, color=GREY, linestyle=":", linewidth=1)
    lines = [line for line, _, _ in bands.values()]
    _uncover(lines)
    figure.legend(lines, [name_label(name, 64) for name in bands], loc="outside lower center", ncols=columns)
    return figure


def label_shares(labels: pd.DataFrame) -> Figure:
    """Each client's mix of labels, with clients ordered by their commonest label."""
    clients = labels["client"].drop_duplicates()
    drawn = _evenly(clients, MOST_CLIENTS_DRAWN)
    commonest = labels.groupby("label")["examples"].sum().nlargest(MOST_LABELS_DRAWN).index
    order = [label for label in labels["label"].unique() if label in commonest]
    chosen = labels[labels["client"].isin(drawn)]
    counts = chosen[chosen["label"].isin(order)].pivot_table("examples", "label", "client", aggfunc="sum")
    shares = (counts / chosen.groupby("client")["examples"].sum()).reindex(order, columns=drawn).fillna(0)
    values = shares.to_numpy()
    shares = shares.iloc[:, np.lexsort((-values.max(0), values.argmax(0)))]

    sample = f"{len(drawn):,} of {len(clients):,} clients" if len(drawn) < len(clients) else "Clients"
    rarer = labels["label"].nunique() - len(order)
    figure, axes = new_axes(
        f"{sample}, by commonest label", f"Label ({rarer:,} rarer left out)" if rarer else "Label"
    )
    image = axes.imshow(shares, aspect="auto", cmap=colormaps["Blues"], vmin=0, interpolation="nearest")
    axes.grid(visible=False)
    _name_clients(axes, list(shares.columns))
    every = -(-len(order) // 12)
    axes.set_yticks(range(0, len(order), every), [name_label(label) for label in order[::every]])
    figure.colorbar(image, label="Share of the client's examples", format=PercentFormatter(1, decimals=0))
    return figure


def client_sizes(sizes: "pd.Series[int]") -> Figure:
    """`sizes` is indexed by client."""
    figure, axes = new_axes("Clients, largest first", "Training examples")
    _bars(axes, sizes.sort_values(ascending=False, kind="stable"))
    held = sizes[sizes > 0]
    if held.max() > 50 * held.min():
        log_axis(axes, "y")
    return figure


def client_scores(clients: pd.DataFrame, column: str) -> Figure | None:
    """The final model's score on each client, worst first, beside any personal model's."""
    clients = clients.set_index("client")
    scores = clients[column]
    scores = scores[scores.abs() < LARGEST_DRAWN].sort_values(ascending=column.endswith("accuracy"))
    if scores.empty:
        return None
    figure, axes = new_axes("Clients, worst first", _describe(column))
    drawn = _evenly(scores, MOST_CLIENTS_DRAWN)
    size, personal = 6 if len(drawn) <= 40 else 3, clients.get(f"personal_{column}")
    (dots,) = axes.plot(range(len(drawn)), drawn, "o", color=COLOURS[0], markersize=size)
    if personal is not None:
        dots.set_label("global")
        personal = personal[drawn.index].where(lambda values: values.abs() < LARGEST_DRAWN)
        axes.plot(range(len(drawn)), personal, "D", color=COLOURS[3], markersize=0.8 * size, label="personal")
    axes.axhline(
        scores.median(),
        color=GREY,
        linestyle="--",
        linewidth=1,
        label="global median" if personal is not None else "median",
    )
    figure.legend(loc="outside lower center", ncols=3)
    _name_clients(axes, list(drawn.index))
    _scale_for(axes, column, pd.concat([scores, personal]))
    return figure


def client_spread(runs: Mapping[str, pd.DataFrame | None], column: str) -> Figure | None:
    """For several runs, the score that each share of the clients falls below."""
    rows = -(-len(runs) // _legend_columns(runs))
    figure, axes = new_axes("Percentile of clients", _describe(column), height=3.1 + 0.21 * rows)
    names, everything = [], []
    for position, (name, clients) in enumerate(runs.items()):
        if clients is not None and len(scores := clients.loc[clients[column].abs() < LARGEST_DRAWN, column]):
            shares = np.linspace(0, 1, 101)
            axes.plot(100 * shares, scores.quantile(shares), **line_style(position))
            names.append(name_label(name, 64))
            everything.append(scores)
    if not names:
        return None
    _scale_for(axes, column, pd.concat(everything))
    _uncover(axes.lines)
    figure.legend(axes.lines, names, loc="outside lower center", ncols=_legend_columns(names))
    return figure


def _legend_columns(names: Collection[str]) -> int:
    """As many as fit, where a line's sample is as wide as eight letters."""
    return max(1, min(4, len(names), 66 // (8 + max(map(cell_len, names), default=0))))


def _uncover(lines: Sequence[Line2D]) -> None:
    """A curve that lies on earlier ones gets gaps, through which they show."""
    points = [np.asarray(line.get_xydata(), float) for line in lines]
    for position, (line, own) in enumerate(zip(lines, points, strict=True)):
        if hidden := sum(
            each.shape == own.shape and np.allclose(each, own, 2e-3) for each in points[:position]
        ):
            line.set_linestyle((0, (4 / hidden, 6 - 4 / hidden)))


def _describe(column: str) -> str:
    rows = column.rpartition("_")[0] or "training"
    return f"{column.rpartition('_')[2].capitalize()} on own {rows} rows"


def _evenly(values: "pd.Series[Any]", most: int) -> "pd.Series[Any]":
    return values.iloc[np.linspace(0, len(values) - 1, min(most, len(values))).round().astype(int)]


def _bars(axes: Axes, values: "pd.Series[int]") -> None:
    drawn = _evenly(values, MOST_CLIENTS_DRAWN)
    if len(drawn) <= MOST_CLIENTS_NAMED:
        axes.bar(range(len(drawn)), drawn, color=COLOURS[0])
    else:
        axes.stairs(drawn, np.arange(len(drawn) + 1) - 0.5, fill=True, color=COLOURS[0])
    _name_clients(axes, list(drawn.index))


def _name_clients(axes: Axes, names: list[str]) -> None:
    axes.grid(visible=False, axis="x")
    if len(names) > MOST_CLIENTS_NAMED:
        axes.set_xticks([])
    elif max(map(cell_len, names)) <= 2:
        axes.set_xticks(range(len(names)), [name_label(name) for name in names])
    else:
        axes.set_xticks(range(len(names)), [name_label(name) for name in names], rotation=45, ha="right")


def _progress(metrics: pd.DataFrame, against: str) -> "pd.Series[Any]":
    if against == "bytes":
        return (metrics["bytes_up"] + metrics["bytes_down"]).cumsum()
    return metrics[against].cumsum() if against == "bytes_up" else metrics[against]


def _scale_progress(axes: Axes, against: str) -> None:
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


def _scale_for_curves(axes: Axes, column: str, curves: "list[pd.Series[float]]", cap: bool = True) -> None:
    """With `cap`, an exploding loss runs off the top of the others."""
    values = pd.concat(curves)
    ceiling = 100 * min(curve.max() for curve in curves)
    if not cap or column.endswith("accuracy") or not 0 < values.min() < ceiling < values.max():
        _scale_for(axes, column, values)
        return
    shown = values[values <= ceiling]
    axes.set_ylim(shown.min() / 1.2, shown.max() * 1.5)
    log_axis(axes, "y")


def _scale_for(axes: Axes, column: str, values: "pd.Series[float]") -> None:
    if column.endswith("accuracy"):
        low, high = axes.get_ylim()
        margin = 0.02 * (high - low)
        axes.set_ylim(max(low, -margin), min(high, 1 + margin))
        axes.yaxis.set_major_locator(MaxNLocator(7, steps=[1, 2, 5, 10]))
        axes.yaxis.set_major_formatter(percent)
    elif values.min() > 0 and values.max() > 10 * values.min():
        log_axis(axes, "y")
