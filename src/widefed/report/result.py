"""The result of one run, as users get it."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from widefed.io.result import RunRecord
from widefed.report.display import Displayable

if TYPE_CHECKING:
    from widefed.report.page import Report


@dataclass(frozen=True, repr=False)
class Result(RunRecord, Displayable):
    """What a run leaves. `metrics`, `clients` and `labels` have the columns of the CSV files so named."""

    def _report(self) -> "Report":
        from widefed.report.run_report import run_report

        report, status = run_report(self), self.summary["status"]
        # A figure has the title, but not the cautions.
        return report if status == "finished" else replace(report, title=f"{report.title} ({status})")

    def __repr__(self) -> str:
        from widefed.report.findings import run_finding
        from widefed.report.run_text import title

        return self._repr_with(f"{title(self)}. {run_finding(self)}")
