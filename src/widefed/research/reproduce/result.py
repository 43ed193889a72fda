"""What a reproduction found."""

from dataclasses import asdict, dataclass, field
from pathlib import Path

import pandas as pd

from widefed.research.reproduce.folder import ReproductionFolder
from widefed.research.reproduce.verdicts import (
    MET,
    MISSED,
    NOT_JUDGED,
    NOT_RUN,
    OWN_CHECK,
    PUBLISHED_CLAIM,
    Findings,
)


@dataclass(frozen=True)
class Reproduction:
    """`verdicts` has the columns of verdicts.csv."""

    experiment: str
    quick: bool
    verdicts: pd.DataFrame = field(repr=False)
    cautions: list[str]
    folder: Path

    @property
    def counts(self) -> dict[str, int]:
        """The published claims, by verdict."""
        return self._counted(PUBLISHED_CLAIM)

    @property
    def check_counts(self) -> dict[str, int]:
        """The checks of our own, by verdict."""
        return self._counted(OWN_CHECK)

    def _counted(self, kind: str) -> dict[str, int]:
        counts = self.verdicts.loc[self.verdicts["kind"] == kind, "verdict"].value_counts()
        return {name: int(counts[name]) for name in (MET, MISSED, NOT_JUDGED, NOT_RUN) if name in counts}


def conclude(shelf: ReproductionFolder) -> tuple[Reproduction, Findings]:
    found: Findings = shelf.module.findings(shelf)
    cautions = []
    if shelf.record.quick:
        cautions.append(
            "This is the quick version. Its jobs are smaller than the published ones, and only a claim "
            "that they leave unchanged is judged."
        )
    if absent := sum(not shelf.has(job.name) for job in shelf.jobs):
        cautions.append(f"Jobs that have not been run: {absent} of {len(shelf.jobs)}.")
    verdicts = pd.DataFrame(map(asdict, found.claims))
    return Reproduction(shelf.record.experiment, shelf.record.quick, verdicts, cautions, shelf.folder), found
