"""Do finite federated networks approach the exact limits, and at what order in the width?"""

from collections.abc import Iterator
from typing import Any

import pandas as pd
import torch
from torch import Tensor
from torch.nn import functional as F

from widefed import wide
from widefed.report.page import Section
from widefed.report.style import COLOURS, GREY, new_axes
from widefed.research.flow.common import Findings, fitted_order, log_axes, order_in_words, plot_means
from widefed.research.flow.federated.bench import Bench, Clients, half_square, rows_of

LOCAL_STEPS, CLIENTS = 5, 5
LINEAR_DIM, LINEAR_ROWS, LINEAR_RATE = 10, 40, 0.02
LAZY_TEST_ROWS = 200


def answer(bench: Bench) -> Findings:
    settings = bench.settings
    bench.lab.begin(
        "Finite networks against their limits", 3 * len(settings.widths) * settings.rounds, "Round"
    )
    results = pd.DataFrame([*_linear(bench, "mean"), *_linear(bench, "mixture"), *_lazy(bench)])
    cases = {_name(table): table for _, table in results.groupby(["problem", "aggregate"], sort=False)}
    orders = {
        name: fitted_order(table["width"].tolist(), table["value"].tolist()) for name, table in cases.items()
    }
    sentences = [
        f"The distance to the limit has {order_in_words(*order)} for {name}."
        for name, order in orders.items()
    ]
    figures = {name: {"order": order, "margin": margin} for name, (order, margin) in orders.items()}
    return Findings(results, sentences, lambda: _sections(cases), figures)


def _name(table: pd.DataFrame) -> str:
    kind = "lazy ReLU networks" if table["scaling"].iloc[0] == "lazy" else "linear networks"
    return f"{kind} under {'FedAvg' if table['aggregate'].iloc[0] == 'mean' else 'mixing'}"


def _distances(
    bench: Bench, model: str, clients: Clients, test: Tensor, limit: Tensor, **settings: Any
) -> Iterator[tuple[int, list[float]]]:
    """By width, each seed's root mean square distance from the limit's outputs, as a share of their size."""
    objects = {"data": clients, "loss": half_square}
    for width in sorted(bench.settings.widths):
        experiments = bench.experiments(
            objects,
            model=f"wide:width={width},{model}",
            batch_size="full",
            local_steps=LOCAL_STEPS,
            **settings,
        )
        with torch.no_grad():
            outputs = [
                each(test.to(bench.lab.device, torch.float32)).cpu() for each in bench.trained(experiments)
            ]
        yield width, [float((each - limit).norm() / limit.norm()) for each in outputs]


def _linear(bench: Bench, aggregate: Any) -> Iterator[dict[str, Any]]:
    """Each client has its own scales of inputs, and its own line beside a shared one."""
    lines, clients = bench.gaussian(1 + CLIENTS, LINEAR_DIM, 0) / LINEAR_DIM**0.5, []
    for client in range(CLIENTS):
        x = bench.gaussian(LINEAR_ROWS, LINEAR_DIM, 1, client) * torch.linspace(0.5, 1.5, LINEAR_DIM).roll(
            2 * client
        )
        clients.append((x, x @ (lines[0] + lines[1 + client])[:, None]))
    start = torch.diag(torch.tensor([1.0] + [1 / LINEAR_DIM] * LINEAR_DIM))
    work = {"lr": LINEAR_RATE, "aggregate": aggregate}
    limit = wide.linear_limit(
        clients, local_steps=LOCAL_STEPS, rounds=bench.settings.rounds, covariance=start, **work
    ).predictors[-1]
    for width, values in _distances(
        bench, "activation=linear,bias=false", clients, torch.eye(LINEAR_DIM), limit[:, None], **work
    ):
        yield from rows_of(
            values,
            "distance",
            problem="linear regression",
            aggregate=aggregate,
            width=width,
            round=bench.settings.rounds,
        )


def _lazy(bench: Bench) -> Iterator[dict[str, Any]]:
    """Some of the real rows, sorted by label among the clients, with one-hot targets."""
    source = bench.experiments({}, data=bench.settings.data, model="linear")[0].federation.source
    assert source.test is not None
    x, labels = (each.cpu() for each in source.train.first_rows(bench.settings.rows))
    order, test = labels.argsort(stable=True), source.test.first_rows(LAZY_TEST_ROWS)[0].cpu()
    clients = list(
        zip(
            x[order].chunk(CLIENTS),
            F.one_hot(labels[order], source.outputs).float().chunk(CLIENTS),
            strict=True,
        )
    )
    # Half the rate at which the sharpest client's own descent would diverge.
    lr = min(len(rows) / float(torch.linalg.matrix_norm(wide.wide_kernel(rows), 2)) for rows, _ in clients)
    limit = wide.lazy_limit(
        clients, lr=lr, local_steps=LOCAL_STEPS, rounds=bench.settings.rounds, kernel=wide.wide_kernel
    )(test)
    for width, values in _distances(bench, "scaling=lazy", clients, test, limit, lr=lr):
        yield from rows_of(
            values,
            "distance",
            problem=f"skewed {bench.settings.data}",
            scaling="lazy",
            width=width,
            round=bench.settings.rounds,
        )


def _sections(cases: dict[str, pd.DataFrame]) -> Iterator[Section]:
    figure, axes = new_axes("Width", "Relative distance to the limit", height=4)
    for position, (name, table) in enumerate(cases.items()):
        plot_means(axes, table, "width", "value", color=COLOURS[position], label=name)
    means = pd.concat(cases.values()).groupby("width")["value"].mean()
    axes.plot(
        means.index,
        means.iloc[0] * (means.index / means.index[0]) ** -0.5,
        ":",
        color=GREY,
        label="order −0.5",
    )
    log_axes(axes, means.index.tolist())
    figure.legend(loc="outside lower center", ncols=2, fontsize=9, columnspacing=1)
    yield Section(
        "Do finite networks approach the limits?",
        f"{CLIENTS} unlike clients take {LOCAL_STEPS} full-batch steps a round. The limits are the "
        "covariance recursion and the kernel recursion. Outputs are compared on new rows after the last "
        "round. Bars are 95% intervals over seeds.",
        {"limits": ("Distance by width", figure)},
    )
