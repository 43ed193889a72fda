"""A comparison's verdict in sentences. The first three assume no knowledge of federated learning."""

from collections import defaultdict
from collections.abc import Iterator

from widefed.report.digits import to_margin, with_margin
from widefed.report.run_text import MISSING, spelled
from widefed.studies.compare.record import GAINS, LEFT_OUT, ComparisonSummary, Score
from widefed.text import listed

CLEAR = ("better", "worse")
UNCLEAR = "neither clearly better nor clearly worse"
SCALES = {
    "auroc": "0.5 is guessing and 1 is perfect",
    "rmse": "lower is better",
    "loss": "lower is better",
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
        site = self._site
        if not (gain := self._score("federated_minus_local")):
            return
        yield (
            f"Federating, in which the {site}s train one model together without sharing their rows, "
            f"{self._answer()}."
        )
        target = self._comparison.record.settings.get("target")
        ours, theirs = self._values("local")
        scale = f" ({SCALES[self._metric]})" if self._metric in SCALES else ""
        chance = "is unlikely to be" if gain.verdict in CLEAR else "could be"
        has = f"predicts {listed([target])} with" if target else "has"
        yield (
            f"On its own rows, the average {site} {has} {self._name} {ours} if it joins and {theirs} if it "
            f"trains alone{scale}, and that difference of {formatted(gain)} {chance} chance."
        )
        yield f"Taken one at a time, with fewer rows to go by, {self._who_gains('own')}."
        yield self._other("pooled", "own", "Putting all the rows in one place")
        if self._score("federated_minus_local", "everyone"):
            ours, theirs = self._values("local", "everyone")
            yield (
                f"On the rows of all {site}s together, the federated model has {self._name} {ours} and a "
                f"single {site}'s model {theirs}, and there {self._who_gains('everyone')}."
            )
        if left_out := self._score(LEFT_OUT):
            remark = ", which is no clear gain over guessing" if self._left_out_fails() else ""
            yield (
                f"A {site} that took no part would get {self._name} {formatted(left_out)} on its own rows "
                f"from the others' model{remark}."
            )
        if self._verdict("boosting", "everyone") == "worse":
            yield self._other("boosting", "everyone", "On all the rows together, pooled gradient boosting")

    def _score(self, way: str, rows: str = "own") -> Score | None:
        return self._comparison.score(None, way, rows, self._metric)

    def _verdict(self, other: str, rows: str = "own") -> str | None:
        gain = self._score(f"federated_minus_{other}", rows)
        return gain.verdict if gain else None

    def _values(self, other: str, rows: str = "own") -> list[str]:
        """The federated score and another, with the digits of their difference, and at least two."""
        gain, factor = self._score(f"federated_minus_{other}", rows), 100 if self._metric == "accuracy" else 1
        scores = [score for way in ("federated", other) if (score := self._score(way, rows))]
        margin = max((gain and gain.margin) or 0, *((each.margin or 0) / 5 for each in scores))
        margin = min(margin, max(abs(each.value) for each in scores) / 20)
        return [to_margin(factor * each.value, factor * margin) + "%" * (factor > 1) for each in scores]

    def _answer(self) -> str:
        site, own, everyone = self._site, self._verdict("local"), self._verdict("local", "everyone")
        learns_own, learns_all = (
            self._verdict("constant", rows) in ("better", None) for rows in ("own", "everyone")
        )
        if own == "worse":
            return f"is not worth it here for the {site}s' own rows"
        if not (learns_own or learns_all):
            return "is not shown here to predict better than giving every row the same answer"
        if own == "better" and learns_own:
            return "is worth it here"
        if everyone == "better" and learns_all:
            return f"helps here with other {site}s' rows, but is not shown to help a {site} with its own"
        return "is not shown here to be better or worse than training alone"

    def _other(self, way: str, rows: str, subject: str) -> str:
        outcome = {"better": "worse", "worse": "better"}.get(self._verdict(way, rows) or "", UNCLEAR)
        ours, theirs = self._values(way, rows)
        return f"{subject} does {outcome} than federating ({self._name} {theirs} against {ours})."

    def _left_out_fails(self) -> bool:
        for metric, guess in (("auroc", 0.5), ("r2", 0)):
            if score := self._comparison.score(None, LEFT_OUT, "own", metric):
                return score.value - (score.margin or 0) <= guess
        return False

    def _who_gains(self, rows: str) -> str:
        gains, site = self._comparison.gains(rows, self._metric), self._site
        by_verdict: dict[str | None, list[str]] = defaultdict(list)
        for client, gain in gains.items():
            name = listed([client])
            if gain and gain.verdict in CLEAR:
                name += f" ({formatted(gain)})"
            by_verdict[gain.verdict if gain else "too few rows"].append(name)
        if by_verdict.keys() == {"too few rows"}:
            return f"every {site} has too few test rows to tell"
        if not by_verdict.keys() & set(CLEAR):
            return f"no {site} shows a gain or a loss beyond chance"
        clauses = []
        for kind, clause in (
            ("better", "joining helps {}"),
            ("worse", "joining hurts {}"),
            ("within noise", "for {} the difference could be chance"),
            ("too few rows", "for {} there are too few test rows to tell"),
        ):
            names = by_verdict[kind]
            if len(names) == len(gains) > MAX_NAMED:
                clauses.append(clause.format(f"every {site}"))
            elif len(names) > MAX_NAMED:
                clauses.append(clause.format(f"{len(names)} of the {len(gains)} {site}s"))
            elif names:
                clauses.append(
                    clause.format(f"{', '.join(names[:-1])} and {names[-1]}" if names[1:] else names[0])
                )
        return "; ".join(clauses)
