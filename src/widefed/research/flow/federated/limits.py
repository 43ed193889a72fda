"""Do finite federated networks approach the exact limits, and at what order in the width?"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import pandas as pd
import torch
from matplotlib.figure import Figure
from torch import Tensor
from torch.nn import functional as F

from widefed import wide
from widefed.report.legend import add_legend
from widefed.report.page import Section
from widefed.report.style import new_axes
from widefed.research.flow import theorems
from widefed.research.flow.experiment import Findings, Outcome
from widefed.research.flow.federated.training import FederatedSetup, SeedStack, half_square, result_rows
from widefed.research.flow.plots import log_log_axes, plot_means, plot_order
from widefed.research.flow.settings import Federated
from widefed.research.flow.statistics import fit_order

LOCAL_STEPS, CLIENTS = 5, 5
LINEAR_DIM, LINEAR_ROWS, LINEAR_LR = 10, 40, 0.02
LAZY_TEST_ROWS = 200
CASES = ("linear networks under FedAvg", "linear networks under mixing", "lazy ReLU networks under FedAvg")


def answer(setup: FederatedSetup) -> Findings:
    rounds = 3 * len(setup.settings.widths) * setup.settings.rounds
    setup.context.start_progress("Finite networks against their limits", rounds, "Round")
    tables = _linear(setup, "mean"), _linear(setup, "mixture"), _lazy(setup)
    cases = dict(zip(CASES, tables, strict=True))
    orders = {name: fit_order(table, "value") for name, table in cases.items()}
    first, second, third = (f"{order} for {name}" for name, order in orders.items())
    sentences = [
        f"A finite network's distance to its infinite-width limit has {first}, {second}, and {third}."
    ]
    summary = {name: order._asdict() for name, order in orders.items()}
    return Findings(pd.concat(cases.values()), sentences, summary)


def _distances(
    setup: FederatedSetup, model: str, clients: Any, test: Tensor, limit: Tensor, **settings: Any
) -> pd.DataFrame:
    """For each width and seed, the distance ‖f − limit‖/‖limit‖ between the outputs on `test`."""
    objects = {"data": clients, "loss": half_square}
    settings |= {"batch_size": "full", "local_steps": LOCAL_STEPS}
    test = test.to(setup.context.device, torch.float32)
    rows = []
    for width in sorted(setup.settings.widths):
        experiments = setup.experiments(objects, model=f"wide:width={width},{model}", **settings)
        distances = []
        for experiment, state in zip(experiments, SeedStack(experiments, setup.context).train(), strict=True):
            outputs = experiment.learner.export(state).eval()(test).detach().cpu()
            distances.append((outputs - limit).norm() / limit.norm())
        rows += result_rows(distances, "distance", width=width, round=setup.settings.rounds)
    return pd.DataFrame(rows)


def _linear(setup: FederatedSetup, aggregate: Any) -> pd.DataFrame:
    """Each client scales its inputs differently, and adds its own coefficients to shared ones."""
    coefficients = setup.gaussian(1 + CLIENTS, LINEAR_DIM, 0) / LINEAR_DIM**0.5
    scales = torch.linspace(0.5, 1.5, LINEAR_DIM)
    clients = []
    for client in range(CLIENTS):
        x = setup.gaussian(LINEAR_ROWS, LINEAR_DIM, 1, client) * scales.roll(2 * client)
        clients.append((x, x @ (coefficients[0] + coefficients[1 + client])[:, None]))
    start = torch.diag(torch.tensor([1.0] + [1 / LINEAR_DIM] * LINEAR_DIM))
    method = {"lr": LINEAR_LR, "aggregate": aggregate}
    limit = wide.linear_limit(
        clients, local_steps=LOCAL_STEPS, rounds=setup.settings.rounds, covariance=start, **method
    ).predictors[-1, :, None]
    table = _distances(setup, "activation=linear,bias=false", clients, torch.eye(LINEAR_DIM), limit, **method)
    return table.assign(problem="linear regression", aggregate=aggregate)


def _lazy(setup: FederatedSetup) -> pd.DataFrame:
    """The clients hold some of the real rows, sorted by label, with one-hot targets."""
    source = setup.experiments({}, data=setup.settings.data, model="linear")[0].federation.source
    assert source.test is not None
    test = source.test.first_rows(LAZY_TEST_ROWS)[0].cpu()
    x, labels = (each.cpu() for each in source.train.first_rows(setup.settings.rows))
    y = F.one_hot(labels, source.outputs).float()
    clients = [(x[rows], y[rows]) for rows in labels.argsort(stable=True).chunk(CLIENTS)]
    # This is half the learning rate at which the client with the most curvature would diverge.
    lr = min(len(rows) / float(torch.linalg.matrix_norm(wide.wide_kernel(rows), 2)) for rows, _ in clients)
    limit = wide.lazy_limit(
        clients, lr=lr, local_steps=LOCAL_STEPS, rounds=setup.settings.rounds, kernel=wide.wide_kernel
    )
    table = _distances(setup, "scaling=lazy", clients, test, limit(test), lr=lr)
    return table.assign(problem=f"skewed {setup.settings.data}", scaling="lazy")


def _figure(results: pd.DataFrame) -> Figure:
    tables = (table for _, table in results.groupby(["problem", "aggregate"], sort=False))
    figure, axes = new_axes("Width", "Relative distance to the limit", height=4)
    plot_means(axes, dict(zip(CASES, tables, strict=True)), "width")
    means = results.groupby("width")["value"].mean()
    plot_order(axes, means, -0.5)
    log_log_axes(axes, means.index)
    add_legend(figure)
    return figure


def sections(outcome: Outcome, _settings: Federated) -> Iterator[Section]:
    yield Section(
        "Do finite networks approach the limits?",
        f"{CLIENTS} different clients take {LOCAL_STEPS} full-batch steps a round. The limits are the "
        "covariance recursion and the kernel recursion. Outputs are compared on new rows after the last "
        "round. Bars are 95% intervals over seeds.",
        {"limits": ("Distance by width", partial(_figure, outcome.results))},
        statements=[theorems.LINEAR_LIMIT, theorems.LAZY_LIMIT],
    )
