"""What the experiments share: their surroundings, what they hand back, and their statistics."""

import importlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import torch
from matplotlib.axes import Axes
from scipy import stats

from widefed import memory
from widefed.report.intervals import mean_and_margin
from widefed.report.page import Section
from widefed.report.style import log_axis
from widefed.reporter import Reporter
from widefed.research.flow.settings import FlowSettings

CONFIDENCE = 0.99
# A risk at or below this is a success.
SUCCESS = 1e-3
TICKS_SHOWN = 500


@dataclass
class Lab:
    device: torch.device
    reporter: Reporter
    _done: int = 0
    _total: int = 1

    def begin(self, description: str, total: int, unit: str = "Step") -> None:
        self._done, self._total = 0, total
        self.reporter.start(description, 0, total, unit)

    def tick(self, count: int = 1) -> None:
        stride = max(1, self._total // TICKS_SHOWN)
        self._done += count
        if self._done // stride > (self._done - count) // stride or self._done == self._total:
            self.reporter.progress({"round": self._done})

    def require_room(self, numbers: int) -> None:
        memory.require(8 * numbers, self.device, "this experiment", "Use fewer repeats or neurons.")


@dataclass(frozen=True)
class Findings:
    results: pd.DataFrame
    sentences: list[str]
    sections: Callable[[], Iterator[Section]]  # It draws, so it is called only for a page.
    figures: dict[str, Any] = field(default_factory=dict)  # Numbers for flow.json.
    cautions: list[str] = field(default_factory=list)


def perform(experiment: str, settings: FlowSettings, lab: Lab) -> Findings:
    module = importlib.import_module(f"widefed.research.flow.{experiment.replace('-', '_')}")
    found: Findings = module.run(settings, lab)
    return found


def share_interval(count: int, total: int) -> tuple[float, float]:
    """Clopper and Pearson's, which covers at least as often as it says."""
    interval = stats.binomtest(count, total).proportion_ci(CONFIDENCE)
    return float(interval.low), float(interval.high)


def differ_by_chance(count: int, total: int, other: int, other_total: int) -> bool:
    """Whether two counts could come from one rate, by Fisher's exact test.

    A published count has noise too.
    """
    return bool(
        stats.fisher_exact([[count, total - count], [other, other_total - other]]).pvalue >= 1 - CONFIDENCE
    )


def fitted_order(sizes: Sequence[float], errors: Sequence[float]) -> tuple[float, float]:
    """The p in error ∝ size^p, and its 95% margin, from a line through the logarithms of every run."""
    x, y = np.asarray(sizes, float), np.asarray(errors, float)
    usable = (y > 0) & np.isfinite(y)
    if len(set(x[usable])) < 2:
        return math.nan, math.nan
    line = stats.linregress(np.log(x[usable]), np.log(y[usable]))
    return float(line.slope), float(line.stderr * stats.t.ppf(0.975, usable.sum() - 2))


def order_in_words(order: float, margin: float) -> str:
    if math.isnan(order):
        return "no order that can be fitted from one width"
    return f"order {order:.2f}" + f" ± {margin:.2f}" * math.isfinite(margin) + " in the width"


def plot_means(axes: Axes, table: pd.DataFrame, x: str, y: str, **style: Any) -> None:
    """The mean of `y` over the repeats at each `x`, with its 95% interval."""
    mean, margin = mean_and_margin(table.pivot(index=x, columns="repeat", values=y))
    axes.errorbar(mean.index, mean, margin.fillna(0), marker="o", markersize=4, capsize=2, **style)


def log_axes(axes: Axes, sizes: Sequence[int]) -> None:
    log_axis(axes, "y")
    size_axis(axes, sizes)


def size_axis(axes: Axes, sizes: Sequence[int]) -> None:
    log_axis(axes, "x")
    if len(shown := sorted(set(sizes))) <= 8:
        axes.set_xticks(shown, [f"{size:,}" for size in shown])
