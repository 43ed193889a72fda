"""What the advisor found, in memory and in its folder."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from widefed.io import folder as files
from widefed.report.display import Displayable
from widefed.studies.advise.record import Advice, PilotRow

if TYPE_CHECKING:
    from widefed.report.page import Report


@dataclass(frozen=True)
class AdviceResult(Displayable):
    """What `advise` recommends, and why.

    Attributes:
        summary: The content of advice.json.
        folder: The advice's folder, or None.
    """

    summary: Mapping[str, Any] = field(repr=False)
    folder: Path | None

    @property
    def recommended(self) -> dict[str, Any]:
        """Keywords for `widefed.run`, to go with those that `advise` was given."""
        return dict(self.summary["recommended"])

    @property
    def reasons(self) -> str:
        """Why those settings are recommended, in a few sentences."""
        return " ".join(self.summary["reasons"])

    @property
    def pilot(self) -> pd.DataFrame:
        """A row for each candidate that the pilot tried."""
        return pd.DataFrame(self.summary["pilot"], columns=list(PilotRow.model_fields))

    def _report(self) -> "Report":
        from widefed.studies.advise.report import advice_report

        return advice_report(Advice.model_validate(self.summary))

    def __repr__(self) -> str:
        return f"AdviceResult(recommended={self.recommended})"


def read_advice(folder: Path) -> AdviceResult:
    path = folder / files.ADVICE
    return AdviceResult(files.as_model(Advice, files.read_record(path), path).summary(), folder)
