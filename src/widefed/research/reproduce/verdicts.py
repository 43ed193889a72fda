"""A claim beside our figure, and the rules that judge the two."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import pandas as pd

from widefed.report.run_text import MISSING, capitalised
from widefed.report.table import Table

if TYPE_CHECKING:
    from widefed.report.page import Section

VERDICTS = MET, MISSED, NOT_JUDGED, NOT_RUN = "met", "missed", "not judged", "not run"
# A source states a published claim. A check is of a formula or an expectation of our own.
PUBLISHED_CLAIM, OWN_CHECK = "published", "own check"
# McMahan et al.'s own tables differ by this factor on identical settings.
ROUNDS_FACTOR = 2


@dataclass(frozen=True)
class Claim:
    topic: str
    claim: str
    published: str
    ours: str = MISSING
    verdict: str = NOT_RUN
    note: str = ""
    kind: str = PUBLISHED_CLAIM

    def judged(self, ours: str, holds: bool, note: str = "") -> "Claim":
        return replace(self, ours=ours, verdict=MET if holds else MISSED, note=note)

    def judged_by_rounds(self, ours: int | None, published: int, max_rounds: int) -> "Claim":
        """Met within a factor of two, either way. None means that `max_rounds` were not enough."""
        if ours is None:
            return self.judged(f"over {max_rounds:,}", False, "never got there")
        factor = max(ours / published, published / ours)
        note = f"{factor:.1f}× {'fewer' if ours < published else 'more'}" if factor >= 1.05 else ""
        return self.judged(f"{ours:,}", factor <= ROUNDS_FACTOR, note)

    def not_judged(self) -> "Claim":
        return self if self.verdict == NOT_RUN else replace(self, verdict=NOT_JUDGED, note="")


@dataclass(frozen=True)
class Findings:
    claims: list[Claim]
    sections: Callable[[], Iterator["Section"]]
    tables: Mapping[str, pd.DataFrame] = field(default_factory=dict)  # By file name.
    finding: str = ""  # The sentence that the page opens with. Without one, the page counts the verdicts.


def first_round_reaching(metrics: pd.DataFrame, target: float) -> int | None:
    """The first round whose test accuracy reaches `target`."""
    reaching = metrics.loc[metrics["test_accuracy"] >= target, "round"]
    return int(reaching.min()) if len(reaching) else None


def claims_table(claims: Iterable[Claim], topic: str) -> Table:
    """The published claims on a topic."""
    published = [each for each in claims if each.topic == topic and each.kind == PUBLISHED_CLAIM]
    return _table(published, "Claim", "Published")


def checks_table(claims: Iterable[Claim]) -> Table:
    return _table([each for each in claims if each.kind == OWN_CHECK], "Check", "Expected")


def verdicts_table(claims: Iterable[Claim]) -> Table:
    """The published claims and our own checks, on every topic."""
    return _table(
        [replace(each, claim=f"{capitalised(each.topic)}: {each.claim}") for each in claims],
        "Claim or check",
        "Expected",
    )


def _table(claims: Iterable[Claim], *header: str) -> Table:
    """Misses are in bold, and what was not run comes last."""
    shown = sorted(claims, key=lambda each: each.verdict == NOT_RUN)
    rows = [
        [each.claim, each.published, each.ours, each.verdict + (f" ({each.note})" if each.note else "")]
        for each in shown
    ]
    misses = [position for position, each in enumerate(shown) if each.verdict == MISSED]
    return Table("", [*header, "Ours", "Verdict"], rows, 4, misses, has_sentences=True)
