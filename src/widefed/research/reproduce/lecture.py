"""The lecture's example, and its rules of thumb as measurements."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from rich.filesize import decimal

from widefed.report.page import Section
from widefed.report.paper import Table
from widefed.report.run_text import MISSING
from widefed.report.style import COLOURS, log_axis, new_axes
from widefed.research.reproduce import two_clients
from widefed.research.reproduce.folder import ReproductionFolder
from widefed.research.reproduce.jobs import KAPPA, SMALL_DATA, Job, packaged
from widefed.research.reproduce.verdicts import Claim, Findings, claims_table, first_round
from widefed.studies.sweep.folder import read_sweep

TOPIC = "rules of thumb"
QUICK = SMALL_DATA | {"rounds": 40, "target_accuracy": 0.7, "vary": {"seed": [0, 1]}}
# Times within this factor of each other count as the same.
SAME_TIME = 1.25
ROUNDS_EXPECTED = 40


@dataclass(frozen=True)
class Rule:
    name: str
    label: str
    setting: str
    values: dict[str, Any]  # By the word in their job's name, in rising order.
    rounds: str  # What the lecture says that each does as the value rises: falls, rises or stays.
    time: str | None


def _counts(*values: int | str) -> dict[str, Any]:
    return {str(value): value for value in values}


def rules(quick: bool) -> list[Rule]:
    def shards(*counts: int) -> dict[str, Any]:
        return {"iid": "iid"} | {f"shards{count}": f"shards:per_client={count}" for count in counts}

    cohorts, batches, epochs, splits = (
        (_counts(2, 5), _counts(10, "full"), _counts(1, 5), shards(2))
        if quick
        else (_counts(2, 5, 10, 20, 50), _counts(10, 50, 200, "full"), _counts(1, 5, 20, 50), shards(5, 2, 1))
    )
    return [
        Rule("cohort", "Clients a round", "per_round", cohorts, "falls", "rises"),
        Rule("batch", "Batch size", "batch_size", batches, "rises", None),
        Rule("epochs", "Local epochs", "local_epochs", epochs, "falls", "rises"),
        Rule("split", "Heterogeneity", "partition", splits, "rises", "stays"),
    ]


def _base(quick: bool) -> dict[str, Any]:
    return packaged("lecture-rules") | (QUICK if quick else {})


def _job_for(rule: Rule, word: str, quick: bool) -> str:
    """All the rules pass through the base setting, which is trained once."""
    return "base" if _base(quick)[rule.setting] == rule.values[word] else f"{rule.name}-{word}"


def jobs(quick: bool) -> Iterator[Job]:
    yield Job(two_clients.JOB, packaged("lecture-two-clients"))
    base = _base(quick)
    changes = {
        _job_for(rule, word, quick): {rule.setting: value}
        for rule in rules(quick)
        for word, value in rule.values.items()
    }
    for name, change in changes.items():
        yield Job(
            name,
            base | change,
            needs="base",
            until=all,
            expected_rounds=min(ROUNDS_EXPECTED, base["rounds"]),
            measures_kappa=name == "base" or "partition" in change,
        )


def _measured(shelf: ReproductionFolder) -> pd.DataFrame:
    """A row for each rule, value and seed. Rounds are infinite where the target was never reached."""
    quick, rows = shelf.record.quick, []
    target = _base(quick)["target_accuracy"]
    for rule in rules(quick):
        for word in rule.values:
            if not shelf.has(job := _job_for(rule, word, quick)):
                continue
            kappas = shelf.table(job, KAPPA).set_index("seed")["kappa"] if rule.name == "split" else None
            for result in filter(None, read_sweep(shelf.folder_of(job)).results):
                metrics, seed = result.metrics, result.settings["seed"]
                rows.append(
                    [
                        *(rule.name, word, seed, first_round(metrics, target) or math.inf),
                        metrics["train_seconds"].median(),
                        (metrics["bytes_up"] + metrics["bytes_down"]).median(),
                        math.nan if kappas is None else kappas[seed],
                    ]
                )
    return pd.DataFrame(rows, columns=["rule", "value", "seed", "rounds", "seconds", "bytes", "kappa"])


def _medians(measured: pd.DataFrame, rule: Rule) -> pd.DataFrame:
    own = measured[measured["rule"] == rule.name]
    return own.drop(columns=["rule", "seed"]).groupby("value", sort=False).median()


def follows(values: list[float], trend: str) -> bool:
    """A trend may pause, but never turn, and must move between its ends."""
    if trend == "stays":
        return max(values) <= SAME_TIME * min(values)
    rising = values if trend == "rises" else values[::-1]
    return rising == sorted(rising) and rising[0] < rising[-1]


def _rounds(count: float, most: int) -> str:
    return f"{count:g}" if math.isfinite(count) else f"over {most}"


def rule_claims(rule: Rule, medians: pd.DataFrame, most: int) -> Iterator[Claim]:
    against = f"against {rule.label.lower()} ({', '.join(rule.values)})"
    for column, subject, trend in (("rounds", "Rounds", rule.rounds), ("seconds", "Time a round", rule.time)):
        if trend is None:
            continue
        # The lecture expects too many epochs to cost rounds, so only the way to the best is judged.
        may_turn = rule.name == "epochs" and column == "rounds"
        claim = Claim(TOPIC, f"{subject} {against}", trend + ", up to a point" * may_turn)
        if len(medians) == len(rule.values):
            values = medians[column].tolist()
            judged = values[: 1 + int(np.argmin(values))] if may_turn else values
            shown = [_rounds(each, most) if column == "rounds" else f"{1000 * each:.3g}" for each in values]
            claim = claim.judged(", ".join(shown) + " ms" * (column == "seconds"), follows(judged, trend))
        yield claim


def findings(shelf: ReproductionFolder) -> Findings:
    quick, toy = shelf.record.quick, packaged("lecture-two-clients")
    base, measured = _base(quick), _measured(shelf)
    ends = two_clients.reached(shelf) if shelf.has(two_clients.JOB) else None
    claims = two_clients.claims(ends, toy["vary"]["local_steps"], toy["lr"]) + [
        claim.unjudged() if quick else claim
        for rule in rules(quick)
        for claim in rule_claims(rule, _medians(measured, rule), base["rounds"])
    ]

    def sections() -> Iterator[Section]:
        yield two_clients.section(claims, ends, toy["lr"])
        yield Section(
            "Rules of thumb",
            [
                f"{base['model']} on {base['data']} with {base['clients']} clients, each holding two "
                f"single-label shards. A round has {base['per_round']} clients, one epoch, batches of "
                f"{base['batch_size']} and rate {base['lr']:g}, and one thing changes at a time. Rounds are "
                f"counted to {base['target_accuracy']:.0%} test accuracy, and every figure is the median "
                f"over {len(base['vary']['seed'])} seeds. A trend is met if it never turns. Times are the "
                f"same if they lie within a factor of {SAME_TIME:g}.",
                "Time is the simulator's, for all of a round's clients and without any network. The lecture "
                "says that batch size can move it either way.",
            ],
            table=claims_table(claims, TOPIC),
        )
        for rule in rules(quick):
            if len(own := measured[measured["rule"] == rule.name]):
                yield _rule_section(rule, own, base["rounds"])

    tables = {"rules.csv": measured.replace(math.inf, math.nan)}
    return Findings(claims, sections, tables | ({} if ends is None else {"fixed_points.csv": ends}))


def _rule_section(rule: Rule, own: pd.DataFrame, most: int) -> Section:
    medians, of_splits = _medians(own, rule), rule.name == "split"
    rows = [
        [word, _rounds(row["rounds"], most), f"{1000 * row['seconds']:.3g}"]
        + [decimal(int(row["bytes"])) if row["bytes"] > 0 else MISSING]
        + [f"{row['kappa']:.3g}"] * of_splits
        for word, row in medians.iterrows()
    ]
    header = [rule.label, "Rounds", "Time a round (ms)", "Sent a round"] + ["κ"] * of_splits
    return Section(
        rule.label,
        "With shardsN a client holds N shards of one label each. κ² = Σp_k‖∇F_k − ∇F‖² is measured at the "
        "first weights, on a sample of the rows." * of_splits,
        {
            f"{rule.name}_rounds": ("Rounds to the target", _by_value(rule, own, "rounds", "Rounds", 1)),
            f"{rule.name}_time": ("Time a round", _by_value(rule, own, "seconds", "Milliseconds", 1000)),
        },
        Table("", header, rows),
        wide=True,
    )


def _by_value(rule: Rule, own: pd.DataFrame, column: str, label: str, unit: int) -> Figure | None:
    values, medians = own[column].replace(math.inf, math.nan), _medians(own, rule)[column]
    if values.isna().all():
        return None
    figure, axes = new_axes(rule.label, label, height=2.9)
    places = range(len(medians))
    axes.plot(places, unit * medians.replace(math.inf, math.nan), "o-", color=COLOURS[0], label="median")
    axes.plot(
        medians.index.get_indexer(pd.Index(own["value"])),
        unit * values,
        "x",
        color=COLOURS[1],
        label="a seed",
    )
    axes.set_xticks(
        places, [str(word) + "\n(not reached)" * math.isinf(each) for word, each in medians.items()]
    )
    axes.set_xlim(-0.4, len(medians) - 0.6)
    if values.max() > 20 * values.min():
        log_axis(axes, "y")
    else:
        axes.set_ylim(0, 1.1 * unit * values.max())
    figure.legend(loc="outside lower center", ncols=2)
    return figure
