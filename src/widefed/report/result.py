"""The result of one run, as users get it."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from widefed.io.result import RunRecord
from widefed.report.display import Displayable

if TYPE_CHECKING:
    from widefed.report.page import Report


@dataclass(frozen=True, repr=False)
class Result(RunRecord, Displayable):
    """What a run leaves. `run`, `resume` and `load` return it.

    Attributes:
        model: The trained module. From `load` it is None for an unfinished run, and for your own model unless
            you pass one.
        metrics: A DataFrame with a row for each round, and the columns of metrics.csv.
        clients: A DataFrame with a row for each client, and the columns of clients.csv.
        labels: A DataFrame of each client's number of training rows by label, as in labels.csv.
        summary: The final scores and how the run ended, as in summary.json.
        settings: Every setting that the run had, with the defaults filled in.
        preprocessing: What `predict` applies around the model.
        folder: The run's folder, or None.
    """

    def _report(self) -> "Report":
        from widefed.report.run_report import run_report

        report, status = run_report(self), self.summary["status"]
        # A figure has the title, but not the cautions.
        return report if status == "finished" else replace(report, title=f"{report.title} ({status})")

    def __repr__(self) -> str:
        from widefed.report.findings import run_finding
        from widefed.report.run_text import title

        return self._repr_with(f"{title(self)}. {run_finding(self)}")
