"""A comparison's verdict in sentences. The first three assume no knowledge of federated learning."""

from collections import defaultdict
from collections.abc import Iterator

from widefed.report.digits import to_margin, with_margin
from widefed.report.run_text import MISSING, spelled
from widefed.studies.compare.record import GAINS, LEFT_OUT, ComparisonSummary, Score
from widefed.text import listed

COMPARATIVES: dict[str | None, str] = {
    "better": "better than",
    "worse": "worse than",
    "within noise": "neither clearly better nor clearly worse than",
    "too few rows": "neither clearly better nor clearly worse than",
}
SCALES = {
    "auroc": "where 0.5 is guessing and 1 is perfect",
    "rmse": "where lower is better",
    "loss": "where lower is better",
}
# A sentence names at most this many clients, and counts them otherwise.
MAX_NAMED = 6


def formatted(score: Score | None) -> str:
    """The value and its margin. A difference has a sign."""
    if score is None:
        return MISSING
    is_gain = score.way in GAINS
    text = with_margin(
        score.value, score.margin, percent=score.metric == "accuracy", signed=is_gain, is_score=not is_gain
    )
    return text.replace("%", " points") if is_gain else text


def noun(comparison: ComparisonSummary) -> str:
    """Clients that came with the data are sites. Those that a partition made are not."""
    return "client" if "partition" in comparison.record.settings else "site"


def verdict(comparison: ComparisonSummary) -> list[str]:
    return list(_Verdict(comparison).sentences())


class _Verdict:
    def __init__(self, comparison: ComparisonSummary) -> None:
        self._comparison, self._metric, self._site = comparison, comparison.shown_metrics[0], noun(comparison)
        self._name = spelled(self._metric)

    def sentences(self) -> Iterator[str]:
        site, comparison = self._site, self._comparison
        if not self._score("federated_minus_local"):
            return
        yield self._answer()
        allowing = ", and allowing for their number" if comparison.record.corrected_for_clients else ""
        yield f"Taking the {site}s one by one{allowing}, {self._who_gains('own')}."
        yield self._on_pooling()
        if gain := self._score("federated_minus_local", "everyone"):
            yield (
                f"On the rows of all {site}s together, the federated model predicts "
                f"{COMPARATIVES[gain.verdict]} a single {site}'s own model "
                f"({self._pair('local', 'everyone')}), and there {self._who_gains('everyone')}."
            )
        if left_out := self._score(LEFT_OUT):
            score = f"{self._name} {formatted(left_out)}"
            yield f"A {site} that took no part would get {score} on its own rows from the others' model."
        if self._verdict("boosting", "everyone") == "worse":
            yield (
                "Gradient boosting on the pooled rows predicts better than the federated model "
                f"({self._pair('boosting', 'everyone', first=True)}), so another kind of model may gain more."
            )

    def _score(self, way: str, rows: str = "own") -> Score | None:
        return self._comparison.score(None, way, rows, self._metric)

    def _verdict(self, other: str, rows: str = "own") -> str | None:
        gain = self._score(f"federated_minus_{other}", rows)
        return gain.verdict if gain else None

    def _pair(self, other: str, rows: str = "own", first: bool = False) -> str:
        """The federated score and another, which may come `first`, with the digits of their difference."""
        gain, factor = self._score(f"federated_minus_{other}", rows), 100 if self._metric == "accuracy" else 1
        scores = [score for way in ("federated", other) if (score := self._score(way, rows))]
        margin = max((gain and gain.margin) or 0, *((each.margin or 0) / 5 for each in scores))
        margin = min(margin, max(abs(each.value) for each in scores) / 20)  # That leaves at least two digits.
        ours, theirs = (
            to_margin(factor * each.value, factor * margin) + "%" * (factor > 1) for each in scores
        )
        return f"{self._name} {theirs} against {ours}" if first else f"{self._name} {ours} against {theirs}"

    def _answer(self) -> str:
        site, own = self._site, self._verdict("local")
        target = self._comparison.record.settings.get("target")
        what = f"{listed([target])} for its own rows" if target else "its own rows"
        scale = f", {SCALES[self._metric]}" if self._metric in SCALES else ""
        together = f"when the {site}s train one model together, without sharing their rows"
        learns = [self._verdict("constant", rows) in ("better", None) for rows in ("own", "everyone")]
        if not any(learns) and own != "worse":
            return (
                f"These data do not show that federating is worth it: {together}, it predicts no better than "
                f"giving every row the same answer ({self._pair('constant')}{scale})."
            )
        if own == "better":
            opening = "Federating is worth it"
        elif own == "worse":
            opening = f"Federating is not worth it for the {site}s' own rows"
        elif self._verdict("local", "everyone") == "better":
            opening = f"Federating is worth it only if the model must also serve other {site}s"
        else:
            opening = "These data do not show that federating is worth it"
        return (
            f"{opening}: {together}, a {site} predicts {what} {COMPARATIVES[own]} it does alone "
            f"({self._pair('local')}{scale})."
        )

    def _on_pooling(self) -> str:
        outcome = {"better": "worse", "worse": "better"}.get(
            self._verdict("pooled") or "", "no better, within the noise,"
        )
        scores = self._pair("pooled", first=True)
        return f"Putting all the rows in one place would do {outcome} than federating ({scores})."

    def _who_gains(self, rows: str) -> str:
        gains, site = self._comparison.gains(rows, self._metric), self._site
        by_verdict: dict[str | None, list[str]] = defaultdict(list)
        for client, gain in gains.items():
            name = listed([client])
            if gain and gain.verdict in ("better", "worse"):
                name += f" ({formatted(gain)})"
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
                clauses.append(clause.format(f"every {site}"))
            elif len(names) > MAX_NAMED:
                clauses.append(clause.format(f"{len(names)} of the {len(gains)} {site}s"))
            elif names:
                clauses.append(
                    clause.format(f"{', '.join(names[:-1])} and {names[-1]}" if names[1:] else names[0])
                )
        return "; ".join(clauses)
