"""Does width reduce client drift, or the gap to centralised training?"""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure

from widefed.convergence.monitor import Shadow
from widefed.engine.work import StepHook
from widefed.federated.state import TrainState
from widefed.report.page import Section
from widefed.report.paper import Table
from widefed.report.style import COLOURS, GREY, log_axis, new_axes
from widefed.research.flow.common import Findings, plot_means, size_axis
from widefed.research.flow.federated.bench import Bench, half_square, mean_with_margin, rows_of
from widefed.studies.compare.baselines import pooled

SCALINGS = ("mean-field", "lazy")
WORK: dict[str, Any] = {"local_steps": 20, "batch_size": 10, "lr": 0.02}
CLIENTS, ROWS, TEST_ROWS, DIM, NEURONS = 5, 400, 400, 10, 4


def answer(bench: Bench) -> Findings:
    widths = sorted(bench.settings.widths)
    problems: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
        "one teacher": (_teachers(bench, [0] * CLIENTS), {}),
        "different teachers": (_teachers(bench, list(range(CLIENTS))), {}),
        **{name: ({}, settings) for name, settings in bench.splits().items()},
    }
    cases = list(itertools.product(problems, SCALINGS, widths))
    bench.lab.begin(
        "Drift and the gap to centralised training", 2 * len(cases) * bench.settings.rounds, "Round"
    )
    results = pd.DataFrame(
        [row for name, scaling, width in cases for row in _case(bench, name, scaling, width, *problems[name])]
    )
    table = pd.DataFrame([_change(own) for _, own in results.groupby(["problem", "scaling"], sort=False)])
    sentences = [
        _sentence(table, measure, name, widths)
        for measure, name in (("drift", "client drift"), ("gap", "the gap to centralised training"))
    ]
    return Findings(
        results, sentences, lambda: _sections(results, table, widths), {"changes": table.to_dict("records")}
    )


def _teachers(bench: Bench, numbers: list[int]) -> dict[str, Any]:
    """A client's rows are labelled by the teacher of its number. The test set has some of each one's."""
    sets = []
    for client, number in enumerate(numbers):
        x = bench.gaussian(ROWS + TEST_ROWS, DIM, 2, client)
        sets.append((x, bench.teacher(NEURONS, DIM, number)(x)[:, None]))
    test = tuple(torch.cat([each[ROWS:] for each in side]) for side in zip(*sets, strict=True))
    return {"data": [(x[:ROWS], y[:ROWS]) for x, y in sets], "test": test, "loss": half_square}


def _case(
    bench: Bench,
    problem: str,
    scaling: str,
    width: int,
    objects: Mapping[str, Any],
    settings: Mapping[str, Any],
) -> Iterator[dict[str, Any]]:
    federated = bench.experiments(objects, model=f"wide:width={width},scaling={scaling}", **WORK, **settings)
    shadows: dict[int, Shadow] = {}

    def watch(position: int, state: TrainState) -> StepHook:
        shadows[position] = Shadow(state.model.weights, federated[position].population.weights, 1)
        return shadows[position].hook

    drifts, losses = [], []
    for experiments, watching in ((federated, watch), ([pooled(each) for each in federated], None)):
        engine = bench.engine(experiments)
        for models in bench.models_by_round(experiments, engine, watching):  # noqa: B007
            drifts += [[each.means_and_drifts()[1][0] for each in shadows.values()]] if watching else []
        test = federated[0].federation.test
        assert test is not None
        losses.append(
            np.array(
                [
                    each.scorer(engine).score(model, test).pooled()[0]
                    for each, model in zip(experiments, models, strict=True)
                ]
            )
        )
    labels = {"problem": problem, "scaling": scaling, "width": width, "round": bench.settings.rounds}
    for measure, values in {
        "drift": np.mean(drifts, 0),
        "gap": losses[0] - losses[1],
        "test_loss": losses[0],
    }.items():
        yield from rows_of(values.tolist(), measure, **labels)


def _change(table: pd.DataFrame) -> dict[str, Any]:
    """From the narrowest network to the widest."""
    row: dict[str, Any] = {key: table[key].iloc[0] for key in ("problem", "scaling")}
    for measure in ("drift", "gap"):
        values = table[table["measure"] == measure].pivot(index="repeat", columns="width", values="value")
        change, margin = mean_with_margin((values.iloc[:, -1] - values.iloc[:, 0]).tolist())
        verdict = "within noise" if not abs(change) > margin else "falls" if change < 0 else "rises"
        row |= {
            f"{measure}_narrow": values.iloc[:, 0].mean(),
            f"{measure}_wide": values.iloc[:, -1].mean(),
            f"{measure}_verdict": verdict,
        }
    return row


def _sentence(table: pd.DataFrame, measure: str, name: str, widths: list[int]) -> str:
    if len(widths) == 1:
        return f"One width cannot show how {name} changes with the width."
    verdicts = table[f"{measure}_verdict"].value_counts()
    counts = (
        f"falls in {verdicts.get('falls', 0)} of {len(table)} cases, rises in {verdicts.get('rises', 0)}, "
        "and is within noise in the rest"
    )
    ratios = table["drift_wide"] / table["drift_narrow"]
    remains = f" It ends at {ratios.min():.2f} to {ratios.max():.2f} times what it was." * (
        measure == "drift"
    )
    return f"From width {widths[0]:,} to {widths[-1]:,}, {name} {counts}.{remains}"


def _sections(results: pd.DataFrame, table: pd.DataFrame, widths: list[int]) -> Iterator[Section]:
    rows = [
        [
            row["problem"],
            row["scaling"],
            *(
                f"{row[f'{measure}_narrow']:.3g} → {row[f'{measure}_wide']:.3g}, {row[f'{measure}_verdict']}"
                for measure in ("drift", "gap")
            ),
        ]
        for row in table.to_dict("records")
    ]
    captions = {"drift": "Drift", "gap": "Test loss above centralised"}
    yield Section(
        "Does width reduce drift, or the gap to centralised training?",
        f"Clients take {WORK['local_steps']} steps a round at rate {WORK['lr']:g}. Drift is their mean "
        "squared distance from their average at the end of a round, over all rounds. Under mean-field "
        "scaling that is for each neuron. Under lazy scaling it is the sum over neurons, which is what "
        "moves the function. Centralised training takes as many steps on as many rows. Bars are 95% "
        "intervals over seeds.",
        {
            f"{measure}_{scaling}": (
                f"{caption}, {scaling}",
                _by_width(
                    results[(results["measure"] == measure) & (results["scaling"] == scaling)], caption
                ),
            )
            for (measure, caption), scaling in itertools.product(captions.items(), SCALINGS)
        },
        Table(f"From width {widths[0]:,} to {widths[-1]:,}", ["Problem", "Scaling", "Drift", "Gap"], rows, 4),
        wide=True,
    )


def _by_width(table: pd.DataFrame, ylabel: str) -> Figure:
    figure, axes = new_axes("Width", ylabel, height=3.7)
    for position, (problem, own) in enumerate(table.groupby("problem", sort=False)):
        plot_means(axes, own, "width", "value", color=COLOURS[position], label=problem)
    if table["measure"].iloc[0] == "drift":
        log_axis(axes, "y")
    else:
        axes.axhline(0, color=GREY, linewidth=0.8)
    size_axis(axes, table["width"].tolist())
    figure.legend(loc="outside lower center", ncols=2)
    return figure
