"""What a comparison found, in memory and in its folder."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd

from widefed.io import folder as files
from widefed.io.result import Result, read_result
from widefed.studies.compare import conclusions
from widefed.studies.compare.summary import WAYS, ComparisonRecord, ComparisonSummary, Score
from widefed.studies.folder import run_folder


@dataclass(frozen=True)
class CompareResult(ComparisonSummary):
    """`summary` is the content of compare.json, and `results` has the federated run of each seed."""

    results: Sequence[Result] = field(repr=False)
    folder: Path | None

    @property
    def scores(self) -> pd.DataFrame:
        """Every score, with the columns of scores.csv."""
        return pd.DataFrame(self.summary["scores"], columns=list(Score.model_fields))

    @property
    def table(self) -> pd.DataFrame:
        """A row for each way of training, over all clients."""
        return pd.DataFrame({way: self.summary[way] for way in WAYS}).T.dropna(axis="columns", how="all")

    @property
    def verdict(self) -> str:
        return " ".join(conclusions.verdict(self))


def read_comparison(folder: Path) -> CompareResult:
    """Read a comparison without its models. Nothing in the folder is executed."""
    path = folder / files.COMPARISON
    record = files.as_model(ComparisonRecord, files.read_record(path), path)
    results = [read_result(run_folder(folder, position)) for position in range(len(record.seeds))]
    return CompareResult(record.summary(), results, folder)
