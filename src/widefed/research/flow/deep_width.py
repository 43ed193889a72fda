"""What width does to drift, the loss barrier, the gap to centralised training and SCAFFOLD's gain."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure
from torch import Tensor
from torch.nn import functional as F

from widefed.data.federation import Indices
from widefed.engine.work import StepHook
from widefed.federated.experiment import Experiment
from widefed.report.digits import with_margin
from widefed.report.legend import add_legend
from widefed.report.page import Section
from widefed.report.style import GREY, new_axes
from widefed.report.table import Table
from widefed.research.flow.deep_setup import BATCH_SIZE, CLIENTS, DeepSetup, sample_of_test
from widefed.research.flow.experiment import Findings, FlowContext, Outcome
from widefed.research.flow.federated.training import SeedStack
from widefed.research.flow.plots import log_size_axis, plot_means
from widefed.research.flow.settings import DeepWidth
from widefed.research.flow.statistics import mean_with_margin
from widefed.studies.compare.baselines import pooled

WIDTHS = {"wide-mlp": [32, 128, 512], "wide-cnn": [8, 32, 128]}
TEST_ROWS = 500
SHARES = (0.25, 0.5, 0.75)  # The points at which the line between two clients is scored.
# Each measure's name in a sentence, and on an axis.
MEASURES = {
    "drift": ("client drift", "Drift of the weights"),
    "output_drift": ("the drift of the outputs", "Drift of the outputs"),
    "barrier": ("the loss barrier", "Loss barrier between clients"),
    "gap": ("the gap to centralised training", "Test loss above centralised"),
    "scaffold_gain": ("SCAFFOLD's gain", "Test loss that SCAFFOLD saves"),
}
METHODS = {"fedavg": "FedAvg", "scaffold": "SCAFFOLD", "centralised": "Centralised"}


def run(settings: DeepWidth, context: FlowContext) -> Findings:
    setup, widths = DeepSetup(settings, context), sorted(settings.widths or WIDTHS[settings.model])
    cases = list(itertools.product(settings.data, widths))
    context.start_progress("Three ways to train at each width", 3 * len(cases) * settings.rounds, "Round")
    rows = []
    for data, width in cases:
        work: dict[str, Any] = {"data": data, "rounds": settings.rounds, "local_steps": settings.local_steps}
        fedavg = setup.experiments(width, [settings.lr], **work)
        scaffold = setup.experiments(width, [settings.lr], algorithm="scaffold", **work)
        for measure, values in _measure(fedavg, scaffold, context).items():
            rows += [(data, width, repeat, measure, float(value)) for repeat, value in enumerate(values)]
    results = pd.DataFrame(rows, columns=["data", "width", "repeat", "measure", "value"])
    groups = results.groupby(["data", "measure"], sort=False)
    trends = pd.DataFrame([_trend(group) for _, group in groups])
    sentences = [_sentence(trends[trends["data"] == data], widths) for data in settings.data]
    summary = {"trends": trends.to_dict("records")}
    return Findings(results, sentences, summary)


def _measure(
    fedavg: Sequence[Experiment], scaffold: Sequence[Experiment], context: FlowContext
) -> dict[str, Any]:
    """Each measure's value for each seed."""
    local = [each.start.weights.new_empty(CLIENTS, len(each.start.weights)) for each in fedavg]

    def hook(repeat: int, _state: object) -> StepHook:
        def keep(_point: int, members: Indices, weights: Tensor) -> None:
            local[repeat][members] = weights

        return StepHook(1, keep)

    stack, drifts = SeedStack(fedavg, context), []
    for models in stack.rounds(hook):  # noqa: B007 (the last models are scored below)
        drifts.append([drift(each) for each in local])
    scores = {"fedavg": stack.test_scores(models)}
    for method, experiments in (("scaffold", scaffold), ("centralised", [pooled(each) for each in fedavg])):
        stack = SeedStack(experiments, context)
        scores[method] = stack.test_scores(stack.train())
    output_drifts, barriers = zip(*map(_between_clients, fedavg, local), strict=True)
    return {
        "drift": np.mean(drifts, 0),
        "output_drift": output_drifts,
        "barrier": barriers,
        "gap": scores["fedavg"]["loss"] - scores["centralised"]["loss"],
        "scaffold_gain": scores["fedavg"]["loss"] - scores["scaffold"]["loss"],
    } | {f"{method}_{name}": table[name] for method, table in scores.items() for name in table}


def drift(clients: Tensor) -> float:
    """(1/K)Σ‖v_k − v̄‖² over the first axis."""
    return float((clients - clients.mean(0)).square().sum() / len(clients))


def barrier(loss: Callable[[Tensor], float], first: Tensor, second: Tensor) -> float:
    """The largest L((1 − s)u + sv) − (1 − s)L(u) − sL(v) at `SHARES`. A convex loss has none above 0."""
    start, end = loss(first), loss(second)
    return max(loss(first.lerp(second, s)) - (1 - s) * start - s * end for s in SHARES)


@torch.no_grad()
def _between_clients(experiment: Experiment, local: Tensor) -> tuple[float, float]:
    """The drift of the clients' outputs on a test row, and the mean barrier over disjoint pairs of them."""
    inputs, targets = sample_of_test(experiment, TEST_ROWS)

    def outputs(weights: Tensor) -> Tensor:
        scores: Tensor = experiment.learner.export(replace(experiment.start, weights=weights))(inputs)
        return scores

    def loss(weights: Tensor) -> float:
        return float(F.cross_entropy(outputs(weights), targets))

    barriers = [barrier(loss, *pair) for pair in zip(local[::2], local[1::2], strict=True)]
    return drift(torch.stack([outputs(each) for each in local])) / len(inputs), float(np.mean(barriers))


def _trend(table: pd.DataFrame) -> dict[str, Any]:
    """The mean at each width, and the change from the narrowest to the widest, paired by seed."""
    values = table.pivot(index="repeat", columns="width", values="value")
    means, margins = zip(*(mean_with_margin(values[width]) for width in values), strict=True)
    change, margin = mean_with_margin(values.iloc[:, -1] - values.iloc[:, 0])
    verdict = ("falls" if change < 0 else "rises") if abs(change) > margin else "stays within noise"
    labels = {key: table[key].iloc[0] for key in ("data", "measure")}
    if labels["measure"] == "barrier" and (values < 0).all(axis=None):  # There is then none to rise or fall.
        verdict = "is below 0 in every run"
    return labels | {
        "means": means,
        "margins": margins,
        "change": change,
        "margin": margin,
        "verdict": verdict,
    }


def _sentence(trends: pd.DataFrame, widths: list[int]) -> str:
    data, verdicts = trends["data"].iloc[0], trends.set_index("measure")["verdict"]
    if len(widths) == 1:
        return f"One width cannot show what width does on {data}."
    *others, last = (f"{name} {verdicts[measure]}" for measure, (name, _) in MEASURES.items())
    return f"On skewed {data}, from width {widths[0]:,} to {widths[-1]:,}, {', '.join(others)}, and {last}."


def sections(outcome: Outcome, settings: DeepWidth) -> Iterator[Section]:
    results, trends = outcome.results, pd.DataFrame(outcome.summary["trends"])
    labels = {measure: label for measure, (_, label) in MEASURES.items()}
    labels |= {f"{method}_accuracy": f"{name} test accuracy" for method, name in METHODS.items()}
    rows = []
    for row in trends[trends["measure"].isin(labels)].to_dict("records"):
        percent = row["measure"].endswith("accuracy")
        cells = [
            with_margin(*pair, percent=percent) for pair in zip(row["means"], row["margins"], strict=True)
        ]
        change = with_margin(row["change"], row["margin"], percent=percent, signed=True)
        rows.append([row["data"], labels[row["measure"]], *cells, change])
    header = ["Data", "Measure", *(f"Width {width:,}" for width in results["width"].unique()), "Change"]
    yield Section(
        f"What width does to {settings.model} on skewed clients",
        [
            f"{CLIENTS} clients with two shards each take {settings.local_steps:,} steps of SGD a round on "
            f"batches of {BATCH_SIZE}, for {settings.rounds:,} rounds. Centralised training takes as many "
            f"steps on as many rows. Every method and width has the learning rate {settings.lr:g}, so none "
            "is tuned. Bars and margins are 95% intervals over seeds.",
            "Drift is the clients' mean squared distance from their average at the end of a round. For the "
            "weights it is averaged over the rounds, in the units in which every layer has the same rate. "
            f"The outputs and the barrier are measured in the last round, on up to {TEST_ROWS} test rows. "
            "The barrier is the most by which the loss between two clients' weights exceeds the chord, at "
            "a quarter, a half and three quarters of the way. Below 0, all three points lie under the "
            "chord.",
        ],
        {name: (label, partial(_figure, results, name, label)) for name, (_, label) in MEASURES.items()},
        Table("Each measure, and its change from the narrowest network to the widest", header, rows, 2),
        wide=True,
    )


def _figure(results: pd.DataFrame, measure: str, label: str) -> Figure:
    table = results[results["measure"] == measure]
    figure, axes = new_axes("Width", label, height=3.5)
    plot_means(axes, dict(iter(table.groupby("data", sort=False))), "width")
    axes.axhline(0, color=GREY, linewidth=0.8)
    log_size_axis(axes, table["width"])
    add_legend(figure)
    return figure
