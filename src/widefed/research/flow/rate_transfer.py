"""Is the best learning rate of a narrow network also the best of a wide one?"""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from widefed.algorithms.optimizers import OPTIMIZERS as OPTIMIZER_PARTS
from widefed.errors import Diverged
from widefed.federated.experiment import Experiment
from widefed.federated.loop import final_models
from widefed.report.digits import significant, with_margin
from widefed.report.legend import add_legend
from widefed.report.page import Section
from widefed.report.style import COLOURS, log_axis, new_axes
from widefed.report.table import Table
from widefed.research.flow.deep_setup import BATCH_SIZE, CLIENTS, OPTIMIZERS, SCALINGS, DeepSetup
from widefed.research.flow.experiment import Findings, FlowContext, Outcome
from widefed.research.flow.plots import plot_means
from widefed.research.flow.settings import RateTransfer
from widefed.research.flow.statistics import mean_with_margin
from widefed.setup.stacking import engine_for

DOUBLINGS = range(-3, 6)  # Of the optimiser's default rate.
LOCAL_STEPS = 10
HIGHEST_SHOWN = 8  # Times the lowest loss.


def run(settings: RateTransfer, context: FlowContext) -> Findings:
    setup, widths = DeepSetup(settings, context), sorted(settings.widths)
    cases = list(itertools.product(settings.optimizers, SCALINGS, widths))
    context.start_progress("The loss at each learning rate and width", len(cases) * settings.rounds, "Round")
    work = {"data": settings.data, "rounds": settings.rounds, "local_steps": LOCAL_STEPS}
    rows = []
    for optimizer, scaling, width in cases:
        rates = [OPTIMIZER_PARTS[optimizer]().default_lr * 2.0**power for power in DOUBLINGS]
        losses = _test_losses(setup.experiments(width, rates, scaling, optimizer=optimizer, **work), context)
        runs = zip(itertools.product(range(settings.repeats), rates), losses, strict=True)
        rows += [(optimizer, scaling, width, lr, repeat, loss) for (repeat, lr), loss in runs]
    results = pd.DataFrame(rows, columns=["optimizer", "scaling", "width", "lr", "repeat", "test_loss"])
    best = [best_rates(group) for _, group in results.groupby(["optimizer", "scaling"], sort=False)]
    sentences = [_sentence(best[first : first + 2], widths) for first in range(0, len(best), 2)]
    cautions = [
        f"Under {OPTIMIZERS[each['optimizer']]} and {each['scaling']} scaling, a best learning rate is at an "
        "end of the grid, so the true one may lie beyond it."
        for each in best
        if each["at_an_end"]
    ]
    return Findings(results, sentences, {"best": best}, cautions)


def _test_losses(experiments: Sequence[Experiment], context: FlowContext) -> Iterator[float]:
    """A run that diverges has an infinite loss."""
    engine = engine_for(experiments, context.reporter)
    for each, model in zip(experiments, final_models(experiments, engine, context.advance), strict=True):
        test = each.federation.test
        assert test is not None
        loss = math.inf if isinstance(model, Diverged) else each.scorer(engine).score(model, test).pooled()[0]
        yield loss if math.isfinite(loss) else math.inf


def best_rates(results: pd.DataFrame) -> dict[str, Any]:
    """Each width's rate with the lowest mean loss, and the doublings of each seed's own best rate."""
    means = results.groupby(["lr", "width"])["test_loss"].mean().unstack()
    by_seed = results.pivot(index="lr", columns=["width", "repeat"], values="test_loss").idxmin().unstack()
    shift, margin = mean_with_margin(np.log2(by_seed.iloc[-1] / by_seed.iloc[0]))
    return {key: results[key].iloc[0] for key in ("optimizer", "scaling")} | {
        "rates": means.idxmin().tolist(),
        "losses": means.min().tolist(),
        "doublings": shift,
        "doublings_margin": margin,
        "at_an_end": bool(means.idxmin().isin(means.index[[0, -1]]).any()),
    }


def _sentence(best: Sequence[dict[str, Any]], widths: list[int]) -> str:
    ours, standard = (each["rates"] for each in best)
    return (
        f"Under {OPTIMIZERS[best[0]['optimizer']]}, the best learning rate is {ours[0]:g} at width "
        f"{widths[0]:,} and {ours[-1]:g} at {widths[-1]:,} with the maximal-update parametrisation, and "
        f"{standard[0]:g} and {standard[-1]:g} with standard scaling."
    )


def sections(outcome: Outcome, settings: RateTransfer) -> Iterator[Section]:
    results, best = outcome.results, outcome.summary["best"]
    header = ["Scaling", *(f"Width {width:,}" for width in sorted(settings.widths)), "Doublings"]
    for optimizer in settings.optimizers:
        name, own = OPTIMIZERS[optimizer], results[results["optimizer"] == optimizer]
        rows = [
            [
                each["scaling"],
                *(f"{lr:g} ({significant(x)})" for lr, x in zip(each["rates"], each["losses"], strict=True)),
                with_margin(each["doublings"], each["doublings_margin"], signed=True),
            ]
            for each in best
            if each["optimizer"] == optimizer
        ]
        yield Section(
            f"{settings.model} under {name}",
            f"{CLIENTS} clients with two shards of {settings.data} each take {LOCAL_STEPS} steps a round on "
            f"batches of {BATCH_SIZE}, for {settings.rounds:,} rounds. A ring marks each width's best rate, "
            "and a rate at which any seed diverged has no point. The doublings are those of each seed's "
            "own best rate, from the narrowest network to the widest. Bars and margins are 95% intervals "
            "over seeds.",
            {
                f"{optimizer}_{each}": (f"{name}, {each} scaling", partial(_figure, own, each))
                for each in SCALINGS
            },
            Table("The best learning rate, with its test loss", header, rows),
            wide=True,
        )


def _figure(results: pd.DataFrame, scaling: str) -> Figure:
    figure, axes = new_axes("Learning rate", "Test loss", height=3.7)
    finite = results.replace(math.inf, math.nan)
    tables = {f"width {w:,}": each for w, each in finite[finite["scaling"] == scaling].groupby("width")}
    plot_means(axes, tables, "lr", "test_loss")
    for table, colour in zip(tables.values(), COLOURS, strict=False):
        lowest = (
            table.groupby("lr")["test_loss"].agg(lambda each: each.mean(skipna=False)).dropna().nsmallest(1)
        )
        axes.plot(lowest.index, lowest, "o", ms=11, markerfacecolor="none", color=colour)
    low, high = finite["test_loss"].agg(["min", "max"])
    axes.set_ylim(low / 1.2, min(high, HIGHEST_SHOWN * low) * 1.2)
    axes.set_xlim(results["lr"].min() / 1.3, results["lr"].max() * 1.3)
    log_axis(axes, "x")
    log_axis(axes, "y")
    add_legend(figure)
    return figure
