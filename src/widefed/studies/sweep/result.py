"""The result of a sweep, as users get it."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from widefed.report.display import Displayable
from widefed.studies.sweep.record import SweepRecord

if TYPE_CHECKING:
    from widefed.report.page import Report


@dataclass(frozen=True, repr=False)
class SweepResult(SweepRecord, Displayable):
    """What `sweep` found.

    Attributes:
        table: A DataFrame with a row for each setting over its seeds, and the columns of table.csv.
        runs: A DataFrame with a row for each run, and the columns of runs.csv.
        results: Each run's `Result`, in the order of `runs`. It is None for a run that has not started.
        settings: The settings that all runs share.
        vary: Each varied setting's values.
        target_accuracy: The test accuracy to which `table` counts the rounds.
        folder: The sweep's folder, or None.
    """

    def _report(self) -> "Report":
        from widefed.studies.sweep.report import sweep_report

        return sweep_report(self)

    def __repr__(self) -> str:
        from widefed.studies.sweep.finding import finding

        return self._repr_with(finding(self))
