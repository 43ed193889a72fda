"""The ROC curve of membership inference."""

from collections.abc import Mapping

import numpy as np
from matplotlib.figure import Figure

from widefed.report.legend import add_legend
from widefed.report.style import COLOURS, GREY, log_axis, new_axes, percent
from widefed.studies.audit.membership import roc
from widefed.studies.audit.membership.result import Membership


def roc_figure(attacks: Mapping[str, Membership], bound: tuple[float, float] | None) -> Figure:
    """On log axes, since the harm lies in the few records that can be named with confidence."""
    figure, axes = new_axes("False-positive rate", "True-positive rate", height=4.4)
    lowest = min(roc.LOW_RATE / 2, *(each.roc.fpr[0] for each in attacks.values()))
    rates = np.geomspace(lowest, 1, 200)
    for colour, (label, found) in zip(COLOURS, attacks.items(), strict=False):
        true_rates = np.maximum(found.roc.tpr, lowest / 10)  # A log axis has no 0.
        axes.step(found.roc.fpr, true_rates, where="post", color=colour, label=label)
    axes.plot(rates, rates, color=GREY, linestyle=":", label="Guessing")
    if bound:
        limit = roc.highest_rate(rates, *bound)
        axes.plot(rates, limit, color="black", linestyle="--", linewidth=1.2, label="The most that ε allows")
    axes.axvline(roc.LOW_RATE, color=GREY, linewidth=0.8)
    axes.set(xlim=(lowest, 1), ylim=(lowest, 1.05))
    log_axis(axes, "x")
    log_axis(axes, "y")
    axes.xaxis.set_major_formatter(percent)
    axes.yaxis.set_major_formatter(percent)
    add_legend(figure)
    return figure
