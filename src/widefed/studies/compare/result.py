"""What a comparison found, in memory and in its folder."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd
from pydantic import BaseModel

from widefed.io import folder as files
from widefed.io.result import RunRecord, read_result
from widefed.report.display import Displayable
from widefed.report.result import Result
from widefed.studies.compare.record import (
    REFERENCES,
    WAYS,
    Calibration,
    Chosen,
    ComparisonRecord,
    ComparisonSummary,
    Importance,
    Score,
)
from widefed.studies.compare.verdict import verdict
from widefed.studies.folder import run_folder

if TYPE_CHECKING:
    from widefed.report.page import Report


@dataclass(frozen=True, repr=False)
class CompareResult(ComparisonSummary, Displayable):
    """What `compare` found about training federated, on the pooled rows, and at each client alone.

    Attributes:
        summary: The content of compare.json.
        results: The `Result` of each seed's federated run.
        own_results: For each seed, a second run if tuning chose other settings for the clients' own rows.
        folder: The comparison's folder, or None.
    """

    results: Sequence[Result] = field(repr=False)
    folder: Path | None
    own_results: Sequence[Result | None] = field(repr=False)

    @property
    def scores(self) -> pd.DataFrame:
        """Every score, with the columns of scores.csv."""
        return self._frame("scores", Score)

    @property
    def table(self) -> pd.DataFrame:
        """A row for each way of training, over all clients."""
        return self._overall(WAYS)

    @property
    def references(self) -> pd.DataFrame:
        """A row for each reference model, such as pooled gradient boosting, with the columns of `table`."""
        return self._overall(REFERENCES).dropna(how="all")

    @property
    def tuning(self) -> pd.DataFrame:
        """What each way chose for each seed, with the columns of tuning.csv."""
        return self._frame("tuning", Chosen).astype({"rounds": "Int64", "finetune": "Int64"})

    @property
    def calibration(self) -> pd.DataFrame:
        """A row for each way of training, with its predicted probabilities and the observed frequencies."""
        return self._frame("calibration", Calibration)

    @property
    def importance(self) -> pd.DataFrame:
        """For each column, the share by which shuffling it raises the federated model's test loss."""
        return self._frame("importance", Importance).sort_values("value", ascending=False, ignore_index=True)

    @property
    def verdict(self) -> str:
        """Whether federating is worth it, in a few sentences."""
        return " ".join(verdict(self))

    def _report(self) -> "Report":
        from widefed.studies.compare.report import comparison_report

        return comparison_report(self, self.results)

    def __repr__(self) -> str:
        return self._repr_with(" ".join(verdict(self)[:1]))

    def _frame(self, key: str, row: type[BaseModel]) -> pd.DataFrame:
        return pd.DataFrame(self.summary[key], columns=list(row.model_fields))

    def _overall(self, ways: Sequence[str]) -> pd.DataFrame:
        return pd.DataFrame({way: self.summary[way] for way in ways}).T.dropna(axis="columns", how="all")


def compare_result(
    record: ComparisonRecord,
    runs: Sequence[RunRecord],
    own_runs: Sequence[RunRecord | None],
    folder: Path | None,
) -> CompareResult:
    own = [Result.of(run) if run else None for run in own_runs]
    return CompareResult(record.summary(), [Result.of(run) for run in runs], folder, own)


def own_run_folder(folder: Path, position: int) -> Path:
    return folder / "own-runs" / run_folder(folder, position).name


def read_comparison(folder: Path) -> CompareResult:
    """Read a comparison without its models. Nothing in the folder is executed."""
    path = folder / files.COMPARISON
    record = files.as_model(ComparisonRecord, files.read_record(path), path)
    positions = range(len(record.seeds))
    results = [read_result(run_folder(folder, position)) for position in positions]
    own = [
        read_result(x) if (x := own_run_folder(folder, position)).exists() else None for position in positions
    ]
    return compare_result(record, results, own, folder)
