"""The lecture's example, and its rules of thumb as measurements."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from rich.filesize import decimal

from widefed.report import theorems
from widefed.report.digits import significant
from widefed.report.legend import add_legend
from widefed.report.page import Section
from widefed.report.run_text import MISSING
from widefed.report.style import COLOURS, log_axis, new_axes
from widefed.report.table import Table
from widefed.research.reproduce import two_clients
from widefed.research.reproduce.folder import ReproductionFolder
from widefed.research.reproduce.jobs import KAPPA, QUICK_DATA, Job, packaged_settings
from widefed.research.reproduce.verdicts import (
    MET,
    MISSED,
    Claim,
    Findings,
    claims_table,
    first_round_reaching,
)
from widefed.studies.sweep.folder import read_sweep
from widefed.text import count

TOPIC = "rules of thumb"
QUICK = QUICK_DATA | {"rounds": 40, "target_accuracy": 0.7, "vary": {"seed": [0, 1]}}
# Times within this factor of each other count as the same.
SAME_TIME_FACTOR = 1.25
EXPECTED_ROUNDS = 40


@dataclass(frozen=True)
class Rule:
    name: str
    label: str
    setting: str
    values: dict[str, Any]  # By the word in their job's name, in rising order.
    rounds: str  # What the lecture says that each does as the value rises: falls, rises or stays.
    time: str | None


def _by_word(*values: int | str) -> dict[str, Any]:
    return {str(value): value for value in values}


def _partitions(*shards: int) -> dict[str, Any]:
    return {"iid": "iid"} | {f"shards{each}": f"shards:per_client={each}" for each in shards}


def rules(quick: bool) -> list[Rule]:
    cohorts = _by_word(2, 5) if quick else _by_word(2, 5, 10, 20, 50)
    batches = _by_word(10, "full") if quick else _by_word(10, 50, 200, "full")
    epochs = _by_word(1, 5) if quick else _by_word(1, 5, 20, 50)
    splits = _partitions(2) if quick else _partitions(5, 2, 1)
    return [
        Rule("cohort", "Clients a round", "per_round", cohorts, "falls", "rises"),
        Rule("batch", "Batch size", "batch_size", batches, "rises", None),
        Rule("epochs", "Local epochs", "local_epochs", epochs, "falls", "rises"),
        Rule("split", "Heterogeneity", "partition", splits, "rises", "stays"),
    ]


def _base(quick: bool) -> dict[str, Any]:
    return packaged_settings("lecture-rules") | (QUICK if quick else {})


def _job_name(rule: Rule, word: str, quick: bool) -> str:
    """All the rules pass through the base setting, which is trained once."""
    return "base" if _base(quick)[rule.setting] == rule.values[word] else f"{rule.name}-{word}"


def jobs(quick: bool) -> Iterator[Job]:
    yield Job(two_clients.JOB, packaged_settings("lecture-two-clients"))
    base = _base(quick)
    changes = {
        _job_name(rule, word, quick): {rule.setting: value}
        for rule in rules(quick)
        for word, value in rule.values.items()
    }
    common = Job("base", base, stop_when="every", expected_rounds=EXPECTED_ROUNDS, depends_on="base")
    for name, change in changes.items():
        measures_kappa = name == "base" or "partition" in change
        yield replace(common, name=name, settings=base | change, measures_kappa=measures_kappa)


def _measurements(folder: ReproductionFolder) -> pd.DataFrame:
    """A row for each rule, value and seed. Rounds are infinite where the target was never reached."""
    quick = folder.record.quick
    target = _base(quick)["target_accuracy"]
    rows = []
    for rule in rules(quick):
        for word in rule.values:
            if (job := _job_name(rule, word, quick)) not in folder.done:
                continue
            kappas = (
                folder.read_table(job, KAPPA).set_index("seed")["kappa"] if rule.name == "split" else None
            )
            for result in filter(None, read_sweep(folder.job_folder(job)).results):
                metrics, seed = result.metrics, result.settings["seed"]
                rounds = first_round_reaching(metrics, target) or math.inf
                seconds = metrics["train_seconds"].median()
                sent = (metrics["bytes_up"] + metrics["bytes_down"]).median()
                kappa = math.nan if kappas is None else kappas[seed]
                rows.append([rule.name, word, seed, rounds, seconds, sent, kappa])
    return pd.DataFrame(rows, columns=["rule", "value", "seed", "rounds", "seconds", "bytes", "kappa"])


def _medians(measured: pd.DataFrame, rule: Rule) -> pd.DataFrame:
    own = measured[measured["rule"] == rule.name]
    return own.drop(columns=["rule", "seed"]).groupby("value", sort=False).median()


def follows_trend(values: list[float], trend: str) -> bool:
    """A trend may pause, but never turn, and must move between its ends."""
    if trend == "stays":
        return max(values) <= SAME_TIME_FACTOR * min(values)
    rising = values if trend == "rises" else values[::-1]
    return rising == sorted(rising) and rising[0] < rising[-1]


def _format_rounds(rounds: float, max_rounds: int) -> str:
    return f"{rounds:g}" if math.isfinite(rounds) else f"over {max_rounds}"


def rule_claims(rule: Rule, medians: pd.DataFrame, max_rounds: int) -> Iterator[Claim]:
    against = f"against {rule.label.lower()} ({', '.join(rule.values)})"
    for column, subject, trend in (("rounds", "Rounds", rule.rounds), ("seconds", "Time a round", rule.time)):
        if trend is None:
            continue
        # The lecture expects too many epochs to cost rounds, so only the way to the best is judged.
        may_turn = rule.name == "epochs" and column == "rounds"
        claim = Claim(TOPIC, f"{subject} {against}", f"{trend}, up to a point" if may_turn else trend)
        if len(medians) == len(rule.values):
            values = medians[column].tolist()
            judged = values[: 1 + int(np.argmin(values))] if may_turn else values
            if column == "rounds":
                ours = ", ".join(_format_rounds(rounds, max_rounds) for rounds in values)
            else:
                ours = ", ".join(significant(1000 * seconds) for seconds in values) + " ms"
            claim = claim.judged(ours, follows_trend(judged, trend))
        yield claim


def findings(folder: ReproductionFolder) -> Findings:
    quick = folder.record.quick
    base, example = _base(quick), packaged_settings("lecture-two-clients")
    measured = _measurements(folder)
    tables = {"rules.csv": measured.replace(math.inf, math.nan)}
    fixed_points = None
    if two_clients.JOB in folder.done:
        tables["fixed_points.csv"] = fixed_points = two_clients.read_fixed_points(folder)
    claims = two_clients.claims(fixed_points, example["vary"]["local_steps"], example["lr"]) + [
        claim.not_judged() if quick else claim
        for rule in rules(quick)
        for claim in rule_claims(rule, _medians(measured, rule), base["rounds"])
    ]

    def sections() -> Iterator[Section]:
        yield two_clients.section(claims, fixed_points, example["lr"])
        yield Section(
            "Rules of thumb",
            [
                f"{base['model']} on {base['data']} with {base['clients']} clients, each holding two "
                f"single-label shards. A round has {base['per_round']} clients, one epoch, batches of "
                f"{base['batch_size']} and learning rate {base['lr']:g}, and one thing changes at a time. "
                f"Rounds are counted to {base['target_accuracy']:.0%} test accuracy, and every figure is "
                f"the median over {len(base['vary']['seed'])} seeds. A trend is met if it never turns. "
                f"Times are the same if they lie within a factor of {SAME_TIME_FACTOR:g}.",
                "Time is the simulator's, for all of a round's clients and without any network. The lecture "
                "says that batch size can move it either way.",
            ],
            table=claims_table(claims, TOPIC),
            statements=[theorems.NONCONVEX],
        )
        for rule in rules(quick):
            if len(own := measured[measured["rule"] == rule.name]):
                yield _rule_section(rule, own, base["rounds"])

    return Findings(claims, sections, tables, _finding(claims, fixed_points))


def _finding(claims: list[Claim], fixed_points: pd.DataFrame | None) -> str:
    if fixed_points is None:
        return ""
    first, last = fixed_points.iloc[0], fixed_points.iloc[-1]
    sentence = (
        f"On two clients, FedAvg ends at {first['x']:.2f} with "
        f"{count(int(first['local_steps']), 'local step')} and at {last['x']:.2f} with "
        f"{last['local_steps']:.0f}, where the optimum is {two_clients.OPTIMUM:.2f}"
    )
    if judged := [
        each.verdict == MET for each in claims if each.topic == TOPIC and each.verdict in (MET, MISSED)
    ]:
        sentence += f", and {sum(judged)} of the lecture's {len(judged)} rules of thumb hold as measured"
    return f"{sentence}."


def _rule_section(rule: Rule, measured: pd.DataFrame, max_rounds: int) -> Section:
    medians = _medians(measured, rule)
    columns = {
        rule.label: medians.index,
        "Rounds": [_format_rounds(rounds, max_rounds) for rounds in medians["rounds"]],
        "Time a round (ms)": [significant(1000 * seconds) for seconds in medians["seconds"]],
        "Sent a round": [decimal(int(sent)) if sent > 0 else MISSING for sent in medians["bytes"]],
    }
    text = ""
    if rule.name == "split":
        columns["κ"] = [significant(kappa) for kappa in medians["kappa"]]
        text = (
            "With shardsN a client holds N shards of one label each. κ² = Σp_k‖∇F_k − ∇F‖² is measured at "
            "the initial weights, on a sample of the rows."
        )
    by_seed = measured.set_index("value")
    figures = {
        f"{rule.name}_rounds": (
            "Rounds to the target",
            partial(_rule_figure, rule, by_seed["rounds"], "Rounds"),
        ),
        f"{rule.name}_time": (
            "Time a round",
            partial(_rule_figure, rule, 1000 * by_seed["seconds"], "Milliseconds"),
        ),
    }
    table = Table("", list(columns), list(zip(*columns.values(), strict=True)))
    return Section(rule.label, text, figures, table, wide=True)


def _rule_figure(rule: Rule, by_seed: "pd.Series[float]", label: str) -> Figure | None:
    medians = by_seed.groupby("value", sort=False).median()
    values = by_seed.replace(math.inf, math.nan)
    if values.isna().all():
        return None
    figure, axes = new_axes(rule.label, label, height=2.9)
    axes.plot(medians.replace(math.inf, math.nan).to_numpy(), "o-", color=COLOURS[0], label="median")
    axes.plot(medians.index.get_indexer(values.index), values, "x", color=COLOURS[1], label="a seed")
    ticks = [f"{word}\n(not reached)" if math.isinf(each) else str(word) for word, each in medians.items()]
    axes.set_xticks(range(len(ticks)), ticks)
    axes.set_xlim(-0.4, len(ticks) - 0.6)
    if values.max() > 20 * values.min():
        log_axis(axes, "y")
    else:
        axes.set_ylim(0, 1.1 * values.max())
    add_legend(figure)
    return figure
