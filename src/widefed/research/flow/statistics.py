"""Success rates with their intervals, and orders of convergence."""

import math
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

CONFIDENCE = 0.99
# A run succeeds if its risk is at most this.
SUCCESS_RISK = 1e-3


def share_with_interval(count: int, total: int) -> dict[str, float]:
    """The interval is Clopper and Pearson's, whose coverage is never below the stated confidence."""
    interval = stats.binomtest(count, total).proportion_ci(CONFIDENCE)
    return {"share": count / total, "low": float(interval.low), "high": float(interval.high)}


def counts_agree(count: int, total: int, other: int, other_total: int) -> bool:
    """Whether two counts could have the same probability, by Fisher's exact test. Both have noise."""
    test = stats.fisher_exact([[count, total - count], [other, other_total - other]])
    return bool(test.pvalue >= 1 - CONFIDENCE)


class Order(NamedTuple):
    """The p in error ∝ width^p, and its 95% margin."""

    order: float
    margin: float

    def __str__(self) -> str:
        if math.isnan(self.order):
            return "no order that can be fitted from one width"
        margin = f" ± {self.margin:.2f}" if math.isfinite(self.margin) else ""
        return f"order {self.order:.2f}{margin} in the width"


def fit_order(table: pd.DataFrame, column: str) -> Order:
    """Fit a line to the logarithms of the width and of `column`, over every run."""
    x, y = table["width"].to_numpy(float), table[column].to_numpy(float)
    usable = (y > 0) & np.isfinite(y)
    if len(set(x[usable])) < 2:
        return Order(math.nan, math.nan)
    line = stats.linregress(np.log(x[usable]), np.log(y[usable]))
    return Order(float(line.slope), float(line.stderr * stats.t.ppf(0.975, usable.sum() - 2)))
