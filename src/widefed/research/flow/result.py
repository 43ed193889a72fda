"""What an experiment found, in memory and in its folder."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from widefed.errors import InputError, one_line
from widefed.io import folder as files
from widefed.io.tables import parse_csv
from widefed.report.display import Displayable

if TYPE_CHECKING:
    from widefed.report.page import Report

RESULTS_TABLE = "results.csv"


@dataclass(frozen=True)
class FlowResult(Displayable):
    """What an experiment of `flow` measured.

    Attributes:
        results: A DataFrame with the columns of results.csv.
        summary: The content of flow.json.
        folder: The experiment's folder, or None.
    """

    results: pd.DataFrame = field(repr=False)
    summary: Mapping[str, Any] = field(repr=False)
    folder: Path | None
    _drawings: Mapping[str, Callable[[], Any]] = field(default_factory=dict, repr=False, compare=False)

    @property
    def findings(self) -> str:
        """What the experiment found, in a few sentences."""
        return " ".join(self.summary["findings"])

    def _report(self) -> "Report":
        from widefed.research.flow.experiment import Outcome
        from widefed.research.flow.report import flow_report

        return flow_report(Outcome(self.results, self.summary, self._drawings, self.folder))

    def __repr__(self) -> str:
        return self._repr_with(self.summary["findings"][0])


def read_flow(folder: Path) -> FlowResult:
    summary = files.read_record(folder / files.FLOW)
    try:
        return FlowResult(
            parse_csv((folder / RESULTS_TABLE).read_text(encoding="utf-8-sig")), summary, folder
        )
    except (OSError, ValueError) as error:
        raise InputError(f"{folder / RESULTS_TABLE} is damaged or unreadable ({one_line(error)}).") from None
