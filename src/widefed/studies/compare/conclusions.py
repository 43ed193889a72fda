"""A comparison in words and tables, for the page and the terminal alike."""

import math
from collections.abc import Mapping
from typing import Any

from widefed.data.records import listed
from widefed.report.intervals import CONFIDENCE
from widefed.report.paper import Table
from widefed.report.run_text import MISSING
from widefed.studies.compare.result import WAYS, CompareResult

WAY_NAMES = {"federated": "Federated", "pooled": "Pooled", "local": "Each alone"}
METRIC_NAMES = {"accuracy": "accuracy", "auroc": "AUROC", "rmse": "RMS error", "loss": "loss"}
ROW_NAMES = {"own": "own rows", "everyone": "everyone's rows"}
GAIN = "federated_minus_local"
# Beyond this many, clients are counted rather than each given its figures.
MOST_NAMED = 6

Figure = Mapping[str, Any]


class Figures:
    """Looks a comparison's scores up. The first of `metrics` is the one that verdicts go by."""

    def __init__(self, comparison: CompareResult) -> None:
        summary = comparison.summary
        self._scores = {
            (each["client"], each["way"], each["rows"], each["metric"]): each for each in summary["scores"]
        }
        measured = [name for name in METRIC_NAMES if self.get(None, "federated", "everyone", name)]
        self.metrics = measured[:-1] or measured or ["loss"]
        self.clients: dict[str, Figure] = {each["client"]: each for each in summary["clients"]}

    def get(self, client: str | None, way: str, rows: str, metric: str) -> Figure | None:
        return self._scores.get((client, way, rows, metric))


def spell(figure: Figure | None) -> str:
    """With its margin. A difference has its sign, and one of accuracies is in points."""
    if figure is None:
        return MISSING
    sign, margin = "+" * (figure["way"] not in WAYS), figure["margin"]
    if figure["metric"] == "accuracy":
        unit = "%" * (not sign)
        return f"{100 * figure['value']:{sign}.1f}{unit}" + (
            "" if margin is None else f" ± {100 * margin:.1f}"
        )
    # Two digits of the margin, and the value to the same place.
    decimals = 3 if figure["metric"] == "auroc" else _decimals(margin or figure["value"] / 100)
    form = f",.{decimals}f" if decimals <= 6 and abs(figure["value"]) < 1e12 else ".3g"
    return f"{figure['value']:{sign}{form}}" + ("" if margin is None else f" ± {margin:{form}}")


def _decimals(size: float) -> int:
    return max(0, 1 - math.floor(math.log10(abs(size)))) if size else 0


def _gain(figure: Figure) -> str:
    return spell(figure) + (" points" if figure["metric"] == "accuracy" else "")


def overall_table(comparison: CompareResult) -> Table:
    figures = Figures(comparison)
    cells = [(rows, metric) for metric in figures.metrics for rows in ("everyone", "own")]
    header = [f"{_capitalised(METRIC_NAMES[metric])}, {ROW_NAMES[rows]}" for rows, metric in cells]
    rows = [[WAY_NAMES[way], *(spell(figures.get(None, way, *cell)) for cell in cells)] for way in WAYS]
    seeds = len(comparison.summary["seeds"])
    caption = (
        f"On test rows: the mean over {seeds} seed{'s' * (seeds > 1)}, with its {CONFIDENCE:.0%} interval."
    )
    return Table(caption, ["Trained", *header], rows)


def client_table(comparison: CompareResult, rows: str, metric: str | None = None) -> Table:
    figures = Figures(comparison)
    metric = metric or figures.metrics[0]
    body = []
    for name, client in figures.clients.items():
        gain = figures.get(name, GAIN, rows, metric)
        scores = [
            spell(figures.get(name, way, rows, metric)) for way in ("local", "federated", "pooled", GAIN)
        ]
        body.append([name, f"{client['examples']:,}", *scores, gain["verdict"] if gain else MISSING])
    where = "its own test rows" if rows == "own" else "everyone's test rows"
    header = ["Client", "Rows", "Alone", "Federated", "Pooled", "Change", "Joining is"]
    return Table(f"Each client's {METRIC_NAMES[metric]} on {where}.", header, body)


def verdict(comparison: CompareResult) -> list[str]:
    figures = Figures(comparison)
    main = figures.metrics[0]
    sentences = [_on_average(figures, main), _against_pooling(figures, main)]
    sentences += [_who_gains(figures, rows, main) for rows in ("own", "everyone")]
    if main == "accuracy" and "auroc" in figures.metrics:
        sentences.append(_who_gains(figures, "own", "auroc"))
    return [sentence for sentence in sentences if sentence]


def _on_average(figures: Figures, metric: str) -> str:
    clauses = []
    for rows, where in (("everyone", "on everyone's rows"), ("own", "on clients' own rows")):
        if gain := figures.get(None, GAIN, rows, metric):
            clauses.append(f"{_comparative(gain, 'training alone')} {where} ({_gain(gain)})")
    return f"In {METRIC_NAMES[metric]}, federating is {', and '.join(clauses)}." if clauses else ""


def _against_pooling(figures: Figures, metric: str) -> str:
    gap = figures.get(None, "federated_minus_pooled", "everyone", metric)
    return f"It is {_comparative(gap, 'pooling all the rows')} ({_gain(gap)})." if gap else ""


def _comparative(gain: Figure, rival: str) -> str:
    phrases = {"within noise": "within the noise of", "too few rows": "tested on too few rows to tell from"}
    return f"{phrases.get(gain['verdict']) or gain['verdict'] + ' than'} {rival}"


def _who_gains(figures: Figures, rows: str, metric: str) -> str:
    groups: dict[str, dict[str, Figure | None]] = {}
    for name in figures.clients:
        gain = figures.get(name, GAIN, rows, metric)
        groups.setdefault(gain["verdict"] if gain else "too few rows", {})[name] = gain

    def who(kind: str, with_figures: bool = False) -> str:
        members = groups[kind]
        if len(members) == len(figures.clients) and not (with_figures and len(members) <= MOST_NAMED):
            return "every client"
        if len(members) > MOST_NAMED:
            return f"{len(members)} of the {len(figures.clients)} clients"
        names = [
            listed([name]) + (f" ({_gain(gain)})" if with_figures and gain else "")
            for name, gain in members.items()
        ]
        return " and ".join(filter(None, (", ".join(names[:-1]), names[-1])))

    clauses = [
        f"joining {verb} {who(kind, True)}"
        for kind, verb in (("better", "helps"), ("worse", "hurts"))
        if kind in groups
    ]
    if "within noise" in groups:
        clauses.append(f"for {who('within noise')} the difference is within the noise")
    if "too few rows" in groups:
        clauses.append(f"for {who('too few rows')} there are too few test rows to tell")
    where = "On a client's own rows" if rows == "own" else "On everyone's rows"
    return f"{where}{', by AUROC' * (metric == 'auroc')}, {'; '.join(clauses)}."


def _capitalised(text: str) -> str:
    return text[0].upper() + text[1:]
