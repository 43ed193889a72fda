"""What a comparison found, in memory and in its folder."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import pandas as pd
from pydantic import BaseModel

from widefed.io import folder as files
from widefed.io.result import Result, read_result
from widefed.studies.compare import estimates
from widefed.studies.compare.scoring import METRICS, Metrics, SeedScores
from widefed.studies.sweep.folder import run_folder

WAYS = ("federated", "pooled", "local")
GAINS = {"federated_minus_local": "local", "federated_minus_pooled": "pooled"}
# An interval from fewer groups of rows than this supports no verdict.
FEWEST_GROUPS = 10
SCORES_TABLE = "scores.csv"


class Score(BaseModel):
    """A row of scores.csv."""

    client: str | None  # None for all clients together.
    way: str
    rows: Literal["own", "everyone"]
    metric: str
    value: float
    margin: float | None
    verdict: Literal["better", "worse", "within noise", "too few rows"] | None  # For a difference.


class Client(BaseModel):
    client: str
    examples: int
    test_examples: int


class Record(BaseModel):
    """What readers rely on in compare.json."""

    settings: dict[str, Any]
    seeds: list[int]
    clients: list[Client]
    scores: list[Score]
    data_notes: list[str]
    cautions: list[str]
    pooled_work: str


@dataclass(frozen=True)
class CompareResult:
    """`summary` is the content of compare.json, and `results` the federated run of each seed."""

    summary: Mapping[str, Any] = field(repr=False)
    results: Sequence[Result] = field(repr=False)
    folder: Path | None

    @property
    def scores(self) -> pd.DataFrame:
        """Every figure, with the columns of scores.csv."""
        return pd.DataFrame(self.summary["scores"], columns=list(Score.model_fields))

    @property
    def table(self) -> pd.DataFrame:
        """A row for each way of training, over all clients."""
        return pd.DataFrame({way: self.summary[way] for way in WAYS}).T.dropna(axis="columns", how="all")

    @property
    def verdict(self) -> str:
        from widefed.studies.compare.conclusions import verdict

        return " ".join(verdict(self))


def tabulate(seeds: Sequence[SeedScores], clients: Mapping[int, Client]) -> list[Score]:
    """Over all clients, own rows count by their number, and on everyone's rows each client counts once."""
    scores: list[Score] = []
    for rows in ("own", "everyone"):
        by_seed = [seed.own if rows == "own" else seed.everyone for seed in seeds]
        weights = [client.test_examples if rows == "own" else 1.0 for client in clients.values()]
        overall = [
            {
                way: {
                    name: estimates.mean([ways[way][k][name] for k in clients], weights) for name in METRICS
                }
                for way in WAYS
            }
            for ways in by_seed
        ]
        scores += _figures(None, rows, overall)
        for k, client in clients.items():
            scores += _figures(client.client, rows, [{way: ways[way][k] for way in WAYS} for ways in by_seed])
    return scores


def _figures(client: str | None, rows: Any, seeds: Sequence[Mapping[str, Metrics]]) -> Iterator[Score]:
    for metric in METRICS:
        series = {way: [seed[way][metric] for seed in seeds] for way in WAYS}
        for gain, other in GAINS.items():
            series[gain] = [
                ours - theirs for ours, theirs in zip(series["federated"], series[other], strict=True)
            ]
        for way, values in series.items():
            value, margin, groups = estimates.over_seeds(values)
            if math.isfinite(value):
                yield Score(
                    client=client,
                    way=way,
                    rows=rows,
                    metric=metric,
                    value=value,
                    margin=margin if math.isfinite(margin) else None,
                    verdict=_judge(metric, value, margin, groups) if way in GAINS else None,
                )


def _judge(metric: str, gain: float, margin: float, groups: int) -> Any:
    if groups < FEWEST_GROUPS:
        return "too few rows"
    if not abs(gain) > margin:
        return "within noise"
    return "better" if (gain > 0) == (metric in ("accuracy", "auroc")) else "worse"


def summarise(record: Record) -> dict[str, Any]:
    """The content of compare.json. A figure named test is on everyone's rows."""
    overall: dict[object, Score] = {
        (each.way, each.rows, each.metric): each for each in record.scores if each.client is None
    }
    summary: dict[str, Any] = {"format": files.FORMAT}
    for way in (*WAYS, *GAINS):
        summary[way] = {}
        for rows, prefix in (("everyone", "test"), ("own", "own")):
            for metric in METRICS:
                found = overall.get((way, rows, metric))
                summary[way][f"{prefix}_{metric}"] = found and found.value
                summary[way][f"{prefix}_{metric}_margin"] = found and found.margin
    return summary | record.model_dump()


def read_comparison(folder: Path) -> CompareResult:
    """Without its models. Nothing in the folder is executed."""
    path = folder / files.COMPARISON
    record = files.as_model(Record, files.read_record(path), path)
    results = [read_result(run_folder(folder, position)) for position in range(len(record.seeds))]
    return CompareResult(summarise(record), results, folder)
