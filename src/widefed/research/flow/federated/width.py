"""Does width reduce client drift, or the gap to centralised training?"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure

from widefed.convergence.monitor import ShadowSequence
from widefed.engine.work import StepHook
from widefed.federated.experiment import Experiment
from widefed.federated.state import TrainState
from widefed.report.digits import significant, with_margin
from widefed.report.legend import add_legend
from widefed.report.page import Section
from widefed.report.style import GREY, log_axis, new_axes
from widefed.report.table import Table
from widefed.research.flow import theorems
from widefed.research.flow.experiment import Findings, Outcome
from widefed.research.flow.federated.training import (
    FederatedSetup,
    SeedStack,
    half_square,
    result_rows,
)
from widefed.research.flow.plots import log_size_axis, plot_means
from widefed.research.flow.settings import Federated
from widefed.research.flow.statistics import mean_with_margin
from widefed.studies.compare.baselines import pooled

SCALINGS = ("mean-field", "lazy")
CAPTIONS = {"drift": "Drift", "gap": "Test loss above centralised"}
LOCAL_WORK: dict[str, Any] = {"local_steps": 20, "batch_size": 10, "lr": 0.02}
CLIENTS, ROWS, TEST_ROWS, DIM, TEACHER_WIDTH = 5, 400, 400, 10, 4


def answer(setup: FederatedSetup) -> Findings:
    widths, rounds = sorted(setup.settings.widths), setup.settings.rounds
    generated = {
        "one teacher": _teacher_data(setup, [0] * CLIENTS),
        "different teachers": _teacher_data(setup, range(CLIENTS)),
    }
    cases = list(itertools.product([*generated, *setup.real_problems], SCALINGS, widths))
    setup.context.start_progress(
        "Drift and the gap to centralised training", 2 * len(cases) * rounds, "Round"
    )
    rows = []
    for problem, scaling, width in cases:
        settings = LOCAL_WORK | setup.real_problems.get(problem, {})
        model = f"wide:width={width},scaling={scaling}"
        experiments = setup.experiments(generated.get(problem, {}), model=model, **settings)
        for measure, values in _measure(experiments, setup).items():
            rows += result_rows(values, measure, problem=problem, scaling=scaling, width=width, round=rounds)
    results = pd.DataFrame(rows)
    table = _changes(results)
    sentences = [_sentence(table, measure, widths) for measure in CAPTIONS]
    summary = {"changes": table.to_dict("records")}
    return Findings(results, sentences, summary)


def _teacher_data(setup: FederatedSetup, teachers: Iterable[int]) -> dict[str, Any]:
    """Each client's rows are labelled by the teacher with the given number. The test set has some of each."""
    clients = []
    for client, teacher in enumerate(teachers):
        x = setup.gaussian(ROWS + TEST_ROWS, DIM, 2, client)
        clients.append((x, setup.teacher(TEACHER_WIDTH, DIM, teacher)(x)[:, None]))
    test = torch.cat([x[ROWS:] for x, _ in clients]), torch.cat([y[ROWS:] for _, y in clients])
    return {"data": [(x[:ROWS], y[:ROWS]) for x, y in clients], "test": test, "loss": half_square}


def _measure(experiments: Sequence[Experiment], setup: FederatedSetup) -> dict[str, Any]:
    """Each seed's mean drift, its test loss, and how far that is above centralised training's."""
    shadows: dict[int, ShadowSequence] = {}

    def hook(repeat: int, state: TrainState) -> StepHook:
        shadows[repeat] = ShadowSequence(state.model.weights, experiments[repeat].population.weights, 1)
        return shadows[repeat].step_hook

    federated = SeedStack(experiments, setup.context)
    drifts = []
    for models in federated.rounds(hook):  # noqa: B007 (the last models are scored below)
        drifts.append([shadow.means_and_drifts()[1][0] for shadow in shadows.values()])
    loss = federated.test_scores(models)["loss"]
    centralised = SeedStack([pooled(each) for each in experiments], setup.context)
    gap = loss - centralised.test_scores(centralised.train())["loss"]
    return {"drift": np.mean(drifts, 0), "gap": gap, "test_loss": loss}


def _changes(results: pd.DataFrame) -> pd.DataFrame:
    return pd.DataFrame([_change(group) for _, group in results.groupby(["problem", "scaling"], sort=False)])


def _change(table: pd.DataFrame) -> dict[str, Any]:
    """How each measure changes from the narrowest network to the widest."""
    row: dict[str, Any] = {key: table[key].iloc[0] for key in ("problem", "scaling")}
    for measure in CAPTIONS:
        values = table[table["measure"] == measure].pivot(index="repeat", columns="width", values="value")
        narrowest, widest = values.iloc[:, 0], values.iloc[:, -1]
        change, margin = mean_with_margin(widest - narrowest)
        direction = "falls" if change < 0 else "rises"
        for end, at_end in (("narrow", narrowest), ("wide", widest)):
            row[f"{measure}_{end}"], row[f"{measure}_{end}_margin"] = mean_with_margin(at_end)
        row[f"{measure}_verdict"] = direction if abs(change) > margin else "within noise"
    return row


def _sentence(table: pd.DataFrame, measure: str, widths: list[int]) -> str:
    name = "client drift" if measure == "drift" else "the gap to centralised training"
    if len(widths) == 1:
        return f"One width cannot show how {name} changes with the width."
    verdicts = table[f"{measure}_verdict"].value_counts()
    sentence = (
        f"From width {widths[0]:,} to {widths[-1]:,}, {name} falls in {verdicts.get('falls', 0)} of "
        f"{len(table)} cases, rises in {verdicts.get('rises', 0)}, and is within noise in the rest."
    )
    if measure == "drift":
        ratios = table["drift_wide"] / table["drift_narrow"]
        sentence += (
            f" It ends at {significant(ratios.min())} to {significant(ratios.max())} times what it was."
        )
    return sentence


def sections(outcome: Outcome, settings: Federated) -> Iterator[Section]:
    results, widths = outcome.results, sorted(settings.widths)

    def change(row: Any, measure: str) -> str:
        ends = (
            with_margin(row[f"{measure}_{end}"], row[f"{measure}_{end}_margin"]) for end in ("narrow", "wide")
        )
        return f"{' → '.join(ends)}, {row[f'{measure}_verdict']}"

    rows = [
        [row["problem"], row["scaling"], change(row, "drift"), change(row, "gap")]
        for row in _changes(results).to_dict("records")
    ]
    yield Section(
        "Does width reduce drift, or the gap to centralised training?",
        f"Clients take {LOCAL_WORK['local_steps']} steps a round at learning rate {LOCAL_WORK['lr']:g}. "
        "Drift is their mean squared distance from their average at the end of a round, over all rounds. "
        "Under mean-field scaling that is for each neuron. Under lazy scaling it is the sum over neurons, "
        "which is what moves the function. Centralised training takes as many steps on as many rows. Bars "
        "are 95% intervals over seeds.",
        {
            f"{measure}_{scaling}": (
                f"{CAPTIONS[measure]}, {scaling}",
                partial(_figure, results, measure, scaling),
            )
            for measure, scaling in itertools.product(CAPTIONS, SCALINGS)
        },
        Table(f"From width {widths[0]:,} to {widths[-1]:,}", ["Problem", "Scaling", "Drift", "Gap"], rows, 4),
        wide=True,
        statements=[theorems.SCALINGS],
    )


def _figure(results: pd.DataFrame, measure: str, scaling: str) -> Figure:
    table = results[(results["measure"] == measure) & (results["scaling"] == scaling)]
    figure, axes = new_axes("Width", CAPTIONS[measure], height=3.7)
    plot_means(axes, dict(iter(table.groupby("problem", sort=False))), "width")
    if measure == "drift":
        log_axis(axes, "y")
    else:
        axes.axhline(0, color=GREY, linewidth=0.8)
    log_size_axis(axes, table["width"])
    add_legend(figure)
    return figure
