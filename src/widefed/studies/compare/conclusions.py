"""A comparison in words and tables, for the page and the terminal."""

import math
from collections import defaultdict

from widefed.report.intervals import CONFIDENCE
from widefed.report.run_text import MISSING, capitalised, spelled
from widefed.report.table import Table
from widefed.studies.compare.summary import GAINS, WAYS, ComparisonSummary, Score
from widefed.text import count, listed

WAY_NAMES = {"federated": "Federated", "pooled": "Pooled", "local": "Each alone"}
ROW_NAMES = {"own": "own rows", "everyone": "everyone's rows"}
COMPARATIVES: dict[str | None, str] = {
    "better": "better than",
    "worse": "worse than",
    "within noise": "within the noise of",
    "too few rows": "tested on too few rows to tell from",
}
# A sentence names at most this many clients, and counts them otherwise.
MAX_NAMED = 6


def _format(score: Score | None, difference_unit: str = "") -> str:
    """The value and its margin. A difference has a sign, and a difference in accuracy is in points."""
    if score is None:
        return MISSING
    sign = "+" if score.way in GAINS else ""
    if score.metric == "accuracy":
        margin = "" if score.margin is None else f" ± {100 * score.margin:.1f}"
        return f"{100 * score.value:{sign}.1f}{'' if sign else '%'}{margin}{difference_unit}"
    # The margin gets two digits, and the value is rounded to the same place.
    decimals = 3 if score.metric == "auroc" else _decimals(score.margin or score.value / 100)
    form = f",.{decimals}f" if decimals <= 6 and abs(score.value) < 1e12 else ".3g"
    return f"{score.value:{sign}{form}}" + ("" if score.margin is None else f" ± {score.margin:{form}}")


def _decimals(size: float) -> int:
    return max(0, 1 - math.floor(math.log10(abs(size)))) if size else 0


def overall_table(comparison: ComparisonSummary) -> Table:
    columns = [(rows, metric) for metric in comparison.shown_metrics for rows in ("everyone", "own")]
    header = [f"{capitalised(spelled(metric))}, {ROW_NAMES[rows]}" for rows, metric in columns]
    body = [
        [WAY_NAMES[way], *(_format(comparison.score(None, way, *each)) for each in columns)] for way in WAYS
    ]
    seeds = count(len(comparison.summary["seeds"]), "seed")
    caption = f"Each score is the mean on test rows over {seeds}, with its {CONFIDENCE:.0%} interval."
    return Table(caption, ["Trained", *header], body)


def client_table(comparison: ComparisonSummary, rows: str, metric: str | None = None) -> Table:
    metric = metric or comparison.shown_metrics[0]
    body = []
    for client, (name, gain) in zip(
        comparison.summary["clients"], comparison.gains(rows, metric).items(), strict=True
    ):
        scores = [
            _format(comparison.score(name, way, rows, metric)) for way in ("local", "federated", "pooled")
        ]
        body.append(
            [name, f"{client['examples']:,}", *scores, _format(gain), gain.verdict if gain else MISSING]
        )
    where = "its own test rows" if rows == "own" else "everyone's test rows"
    header = ["Client", "Rows", "Alone", "Federated", "Pooled", "Change", "Joining is"]
    return Table(f"Each client's {spelled(metric)} on {where}.", header, body)


def verdict(comparison: ComparisonSummary) -> list[str]:
    metric = comparison.shown_metrics[0]
    sentences, clauses = [], []
    for rows, where in (("everyone", "on everyone's rows"), ("own", "on clients' own rows")):
        if gain := comparison.score(None, "federated_minus_local", rows, metric):
            clauses.append(
                f"{COMPARATIVES[gain.verdict]} training alone {where} ({_format(gain, ' points')})"
            )
    if clauses:
        sentences.append(f"In {spelled(metric)}, federating is {', and '.join(clauses)}.")
    if gap := comparison.score(None, "federated_minus_pooled", "everyone", metric):
        sentences.append(
            f"It is {COMPARATIVES[gap.verdict]} pooling all the rows ({_format(gap, ' points')})."
        )
    sentences.append(f"On a client's own rows, {_who_gains(comparison.gains('own', metric))}.")
    sentences.append(f"On everyone's rows, {_who_gains(comparison.gains('everyone', metric))}.")
    if metric == "accuracy" and "auroc" in comparison.shown_metrics:
        sentences.append(f"On a client's own rows, by AUROC, {_who_gains(comparison.gains('own', 'auroc'))}.")
    return sentences


def _who_gains(gains: dict[str, Score | None]) -> str:
    by_verdict: dict[str | None, list[str]] = defaultdict(list)
    for client, gain in gains.items():
        name = listed([client])
        if gain and gain.verdict in ("better", "worse"):
            name += f" ({_format(gain, ' points')})"
        by_verdict[gain.verdict if gain else "too few rows"].append(name)
    clauses = []
    for kind, clause in (
        ("better", "joining helps {}"),
        ("worse", "joining hurts {}"),
        ("within noise", "for {} the difference is within the noise"),
        ("too few rows", "for {} there are too few test rows to tell"),
    ):
        names = by_verdict[kind]
        if len(names) == len(gains) and (len(names) > MAX_NAMED or kind not in ("better", "worse")):
            clauses.append(clause.format("every client"))
        elif len(names) > MAX_NAMED:
            clauses.append(clause.format(f"{len(names)} of the {len(gains)} clients"))
        elif names:
            clauses.append(
                clause.format(f"{', '.join(names[:-1])} and {names[-1]}" if names[1:] else names[0])
            )
    return "; ".join(clauses)
