"""Decentralised SGD beside FedAvg, by round and by byte, each at its best learning rate."""

import math
from collections.abc import Iterator
from functools import partial

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from rich.filesize import decimal

from widefed.io.result import RunRecord
from widefed.parts import name_and_parameters
from widefed.report.digits import significant, with_margin
from widefed.report.intervals import CONFIDENCE, mean_and_margin
from widefed.report.legend import add_legend
from widefed.report.page import Section
from widefed.report.run_text import MISSING
from widefed.report.style import line_style, log_axis, new_figure, percent
from widefed.report.table import Table
from widefed.research.reproduce.folder import ReproductionFolder
from widefed.research.reproduce.jobs import Job, packaged_settings
from widefed.research.reproduce.verdicts import OWN_CHECK, Claim, Findings
from widefed.studies.sweep.folder import read_sweep

JOB, FEDAVG, RING, TRACKING = "methods", "FedAvg", "ring", "ring with tracking"
TARGET_ACCURACY = 0.9

# For each method, its runs at one learning rate, which differ in their seeds.
Chosen = dict[str, list[RunRecord]]


def jobs(quick: bool) -> Iterator[Job]:
    settings = packaged_settings("gossip")
    if quick:
        settings |= {"rounds": 10, "vary": settings["vary"] | {"lr": [0.2], "seed": [0, 1, 2, 3]}}
    yield Job(JOB, settings)


def _method(result: RunRecord) -> str:
    parameters = name_and_parameters("algorithm", result.settings["algorithm"])[1]
    name: str = parameters.get("topology", FEDAVG)
    return f"{name} with tracking" if parameters.get("tracking") == "true" else name


def _at_best_rates(results: list[RunRecord]) -> Chosen:
    """By the mean of the last validation losses. A rate at which any seed diverged is not chosen."""
    groups: dict[str, dict[float, list[RunRecord]]] = {}
    for result in results:
        groups.setdefault(_method(result), {}).setdefault(result.settings["lr"], []).append(result)

    def loss(runs: list[RunRecord]) -> float:
        finished = all(each.summary["status"] == "finished" for each in runs)
        return sum(each.summary["validation_loss"] for each in runs) if finished else math.inf

    best = {method: min(by_rate.values(), key=loss) for method, by_rate in groups.items()}
    return {method: runs for method, runs in best.items() if loss(runs) < math.inf}


def _curve(runs: list[RunRecord]) -> pd.DataFrame:
    """By round, the bytes sent so far, and the mean test accuracy with its margin."""
    metrics = runs[0].metrics
    mean, margin = mean_and_margin(pd.concat([each.metrics["test_accuracy"] for each in runs], axis=1))
    sent = (metrics["bytes_up"] + metrics["bytes_down"]).cumsum()
    return pd.DataFrame({"round": metrics["round"], "bytes": sent, "accuracy": mean, "margin": margin})


def _figure(curves: dict[str, pd.DataFrame]) -> Figure:
    figure = new_figure(5.4, 6)
    by_round, by_byte = figure.subplots(2, 1, sharey=True)
    for position, (method, curve) in enumerate(curves.items()):
        mean, margin, style = curve["accuracy"], curve["margin"], line_style(position)
        for axes, x in ((by_round, curve["round"]), (by_byte, curve["bytes"] / 1e6)):
            axes.plot(x, mean, label=method if axes is by_round else None, **style)
            axes.fill_between(x, mean - margin, mean + margin, color=style["color"], alpha=0.1, linewidth=0)
    # The first round is the same for all, and would squash the rest.
    lowest = min(curve["accuracy"].iloc[2] for curve in curves.values())
    by_round.set(xlabel="Round", ylabel="Test accuracy", ylim=(lowest, 1))
    by_round.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10]))
    by_round.yaxis.set_major_formatter(percent)
    by_byte.set(xlabel="Megabytes sent in all", ylabel="Test accuracy")
    log_axis(by_byte, "x")
    add_legend(figure)
    return figure


def _last_accuracy(curve: pd.DataFrame) -> str:
    return with_margin(curve["accuracy"].iloc[-1], curve["margin"].iloc[-1], percent=True)


def _table(chosen: Chosen, curves: dict[str, pd.DataFrame]) -> Table:
    rows = []
    for method, curve in curves.items():
        run, reached = chosen[method][0], curve[curve["accuracy"] >= TARGET_ACCURACY]
        gap = significant(run.summary["spectral_gap"]) if method != FEDAVG else MISSING
        costs = [str(reached["round"].min()), decimal(reached["bytes"].min())] if len(reached) else []
        rows.append(
            [method, gap, f"{run.settings['lr']:g}", _last_accuracy(curve), *(costs or [MISSING] * 2)]
        )
    targets = [f"{cost} to {TARGET_ACCURACY:.0%}" for cost in ("Rounds", "Bytes")]
    return Table("", ["Method", "Spectral gap", "Learning rate", "Last accuracy", *targets], rows)


def _gap_check(chosen: Chosen, clients: int) -> Claim:
    expected = 1 - (1 + 2 * math.cos(2 * math.pi / clients)) / 3
    check = Claim("gossip", "The ring's spectral gap", f"{expected:.6f}, by formula", kind=OWN_CHECK)
    if RING not in chosen:
        return check
    gap = chosen[RING][0].summary["spectral_gap"]
    return check.judged(f"{gap:.6f}", math.isclose(gap, expected))


def findings(folder: ReproductionFolder) -> Findings:
    settings = folder.jobs[0].settings
    results = read_sweep(folder.job_folder(JOB)).results if JOB in folder.done else []
    chosen = _at_best_rates(list(filter(None, results)))
    curves = {method: _curve(runs) for method, runs in chosen.items()}

    def sections() -> Iterator[Section]:
        rates = ", ".join(map(str, settings["vary"]["lr"]))
        if len(settings["vary"]["lr"]) > 1:
            rates = f"with the lowest validation loss among {rates}"
        if curves:
            yield Section(
                "Gossip beside FedAvg",
                f"{settings['clients']} clients each hold two label-sorted shards of {settings['data']}, "
                "and all take one epoch in every round. Each method has the learning rate "
                f"{rates}. A curve is the mean of {len(settings['vary']['seed'])} seeds, with its "
                f"{CONFIDENCE:.0%} confidence band. "
                "Gossip is scored at the clients' mean. FedAvg's bytes count both directions, so a ring "
                "sends as many in a round, but spreads them over the clients.",
                {"gossip_and_fedavg": ("Test accuracy by round and by byte", partial(_figure, curves))},
                _table(chosen, curves),
                wide=True,
            )

    finding, tables = "", {}
    if curves.keys() >= {FEDAVG, RING, TRACKING}:
        fedavg, ring, tracking = (_last_accuracy(curves[method]) for method in (FEDAVG, RING, TRACKING))
        finding = (
            f"After {settings['rounds']} rounds, FedAvg reaches {fedavg}, gossip on a ring {ring} for the "
            f"same bytes, and gossip with gradient tracking {tracking} for twice as many."
        )
        tables["curves.csv"] = pd.concat(curves, names=["method", None]).reset_index("method")
    return Findings([_gap_check(chosen, settings["clients"])], sections, tables, finding)
