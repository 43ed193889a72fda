"""The check on activations: after a few steps, has each layer changed by as much at every width?"""

import itertools
from collections.abc import Iterator
from functools import partial

import pandas as pd
import torch
from matplotlib.figure import Figure

from widefed.engine.learner import ModelState
from widefed.federated.experiment import Experiment
from widefed.models.maximal_update import MaximalUpdateNetwork
from widefed.report.digits import with_margin
from widefed.report.legend import add_legend
from widefed.report.page import Section
from widefed.report.style import new_axes
from widefed.report.table import Table
from widefed.research.flow.deep_setup import BATCH_SIZE, OPTIMIZERS, SCALINGS, DeepSetup, sample_of_test
from widefed.research.flow.experiment import Findings, FlowContext, Outcome
from widefed.research.flow.federated.training import SeedStack
from widefed.research.flow.plots import log_log_axes, plot_means
from widefed.research.flow.settings import Activations
from widefed.research.flow.statistics import fit_order_by_repeat

WIDTHS = {"wide-mlp": [64, 128, 256, 512, 1024], "wide-cnn": [16, 32, 64, 128, 256]}
# Small enough that standard scaling does not diverge at these widths.
RATES = {"sgd": 0.001, "adam": 0.0001}
TEST_ROWS = 32
# So few steps would not repay compiling them.
ONE_CLIENT = {"partition": "iid", "clients": 1, "rounds": 1, "executor": "reference"}


def run(settings: Activations, context: FlowContext) -> Findings:
    setup, widths = DeepSetup(settings, context), sorted(settings.widths or WIDTHS[settings.model])
    layers = [*(f"layer {number + 1}" for number in range(settings.depth)), "outputs"]
    cases = list(itertools.product(OPTIMIZERS, SCALINGS, widths))
    context.start_progress("The change in each layer's activations", len(cases), "Network")
    work = ONE_CLIENT | {"data": settings.data, "local_steps": settings.steps}
    rows = []
    for optimizer, scaling, width in cases:
        experiments = setup.experiments(width, [RATES[optimizer]], scaling, optimizer=optimizer, **work)
        for repeat, trained in enumerate(SeedStack(experiments, context).train()):
            changes = zip(layers, _changes(experiments[repeat], trained), strict=True)
            rows += [(optimizer, scaling, layer, width, repeat, change) for layer, change in changes]
    results = pd.DataFrame(rows, columns=["optimizer", "scaling", "layer", "width", "repeat", "change"])
    groups = results.groupby(["optimizer", "scaling", "layer"], sort=False)
    orders = pd.DataFrame(
        [(*labels, *fit_order_by_repeat(group, "change", "width")) for labels, group in groups],
        columns=["optimizer", "scaling", "layer", "order", "margin"],
    )
    summary = {"orders": orders.to_dict("records")}
    return Findings(results, [_sentence(orders, widths)], summary)


@torch.no_grad()
def _changes(experiment: Experiment, trained: ModelState) -> list[float]:
    """For each layer, the root mean square of the change in its activations."""
    inputs, activations = sample_of_test(experiment, TEST_ROWS)[0], []
    for state in (experiment.start, trained):
        model = experiment.learner.export(state)
        assert isinstance(model, MaximalUpdateNetwork)
        activations.append(model.activations(inputs))
    return [
        float((after - before).square().mean().sqrt()) for before, after in zip(*activations, strict=True)
    ]


def _sentence(orders: pd.DataFrame, widths: list[int]) -> str:
    if len(widths) == 1:
        return "One width cannot show how the change in the activations depends on the width."
    ours, standard = (
        " to ".join(
            with_margin(row["order"], row["margin"])
            for row in orders[orders["scaling"] == scaling]
            .sort_values("order")
            .iloc[[0, -1]]
            .to_dict("records")
        )
        for scaling in SCALINGS
    )
    return (
        f"From width {widths[0]:,} to {widths[-1]:,}, the changes in the layers' activations have orders "
        f"from {ours} under the maximal-update parametrisation, and from {standard} under standard scaling."
    )


def sections(outcome: Outcome, settings: Activations) -> Iterator[Section]:
    results, orders = outcome.results, pd.DataFrame(outcome.summary["orders"])
    for optimizer, name in OPTIMIZERS.items():
        own = results[results["optimizer"] == optimizer]
        rows = [
            [str(layer), *map(with_margin, group["order"], group["margin"])]
            for layer, group in orders[orders["optimizer"] == optimizer].groupby("layer", sort=False)
        ]
        yield Section(
            f"{settings.model} under {name}",
            f"One client takes {settings.steps:,} steps on batches of {BATCH_SIZE} at learning rate "
            f"{RATES[optimizer]:g}. The change is a root mean square over a layer's units and {TEST_ROWS} "
            "test rows. Order 0 means that it is the same at every width. Bars and margins are 95% "
            "intervals.",
            {
                f"{optimizer}_{each}": (f"{name}, {each} scaling", partial(_figure, own, each))
                for each in SCALINGS
            },
            Table("The order of the change in the width", ["Layer", *map(str.capitalize, SCALINGS)], rows),
            wide=True,
        )


def _figure(results: pd.DataFrame, scaling: str) -> Figure:
    figure, axes = new_axes("Width", "Change in the activations", height=3.7)
    layers = dict(iter(results[results["scaling"] == scaling].groupby("layer", sort=False)))
    plot_means(axes, layers, "width", "change")
    axes.set_ylim(results["change"].min() / 1.2, results["change"].max() * 1.2)  # As under the other scaling.
    log_log_axes(axes, results["width"])
    add_legend(figure)
    return figure
