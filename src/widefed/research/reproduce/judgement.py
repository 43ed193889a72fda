"""Judging a reproduction's folder."""

from dataclasses import asdict, dataclass, field
from pathlib import Path

import pandas as pd

from widefed.research.reproduce.folder import ReproductionFolder
from widefed.research.reproduce.verdicts import MET, MISSED, OWN_CHECK, PUBLISHED_CLAIM, VERDICTS, Findings
from widefed.text import count


@dataclass(frozen=True)
class Judgement:
    """The verdicts. Users get a `widefed.Reproduction`, which adds the parts of the report."""

    experiment: str
    quick: bool
    verdicts: pd.DataFrame = field(repr=False)
    cautions: list[str]
    folder: Path

    @property
    def counts(self) -> dict[str, int]:
        """The published claims, by verdict."""
        return self._count_verdicts(PUBLISHED_CLAIM)

    @property
    def check_counts(self) -> dict[str, int]:
        """The checks of our own, by verdict."""
        return self._count_verdicts(OWN_CHECK)

    def _count_verdicts(self, kind: str) -> dict[str, int]:
        counts = self.verdicts.loc[self.verdicts["kind"] == kind, "verdict"].value_counts()
        return {name: int(counts[name]) for name in VERDICTS if name in counts}


def judge_reproduction(folder: ReproductionFolder) -> tuple[Judgement, Findings]:
    findings: Findings = folder.module.findings(folder)
    cautions = []
    if folder.record.quick:
        cautions.append(
            "This is the quick version. Its jobs are smaller than the published ones, and only a claim "
            "that they leave unchanged is judged."
        )
    if not_run := len(folder.jobs) - len(folder.done):
        cautions.append(f"Jobs that have not been run: {not_run} of {len(folder.jobs)}.")
    verdicts = pd.DataFrame(map(asdict, findings.claims))
    result = Judgement(folder.record.experiment, folder.record.quick, verdicts, cautions, folder.path)
    return result, findings


def tally(result: Judgement) -> str:
    for counts, noun in ((result.counts, "published claim"), (result.check_counts, "check")):
        if judged := counts.get(MET, 0) + counts.get(MISSED, 0):
            return f"Of the {count(judged, noun)} that could be judged, widefed meets {counts.get(MET, 0):,}."
    return "No claim could be judged, because the jobs are either smaller than the published ones or not run."
