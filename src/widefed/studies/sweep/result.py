"""The result of a sweep, as users get it."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from widefed.report.display import Displayable
from widefed.studies.sweep.record import SweepRecord

if TYPE_CHECKING:
    from widefed.report.page import Report


@dataclass(frozen=True, repr=False)
class SweepResult(SweepRecord, Displayable):
    """What a sweep found. `runs` has the columns of runs.csv, and `table` those of table.csv."""

    def _report(self) -> "Report":
        from widefed.studies.sweep.report import sweep_report

        return sweep_report(self)

    def __repr__(self) -> str:
        from widefed.studies.sweep.finding import finding

        return self._repr_with(finding(self))
