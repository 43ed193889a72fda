"""The content of compare.json: every score over the seeds, with its interval and its verdict."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, get_args

from pydantic import BaseModel

from widefed.config.settings import FROM_PYTHON
from widefed.engine.metrics import Metric
from widefed.federated.metrics import entries_of, metric_names
from widefed.io import folder as files
from widefed.studies.compare import estimates
from widefed.studies.compare.scoring import METRICS, Metrics, Rows, SeedScores

WAYS = ("federated", "pooled", "local")
GAINS = {"federated_minus_local": "local", "federated_minus_pooled": "pooled"}
HIGHER_IS_BETTER: dict[str, bool | None] = {name: name in ("accuracy", "auroc") for name in METRICS}
# An interval from fewer groups of rows than this supports no verdict.
MIN_GROUPS = 10

Verdict = Literal["better", "worse", "within noise", "too few rows", "higher", "lower"]


class Score(BaseModel):
    """A row of scores.csv."""

    client: str | None  # None for all clients together.
    way: str
    rows: Rows
    metric: str
    value: float
    margin: float | None
    verdict: Verdict | None  # Only a difference has one.


class Client(BaseModel):
    client: str
    examples: int
    test_examples: int


class ComparisonRecord(BaseModel):
    """What readers rely on in compare.json."""

    settings: dict[str, Any]
    seeds: list[int]
    clients: list[Client]
    scores: list[Score]
    data_notes: list[str]
    cautions: list[str]
    pooled_work: str

    def summary(self) -> dict[str, Any]:
        """The content of compare.json. A score whose name starts with test is on everyone's rows."""
        overall = {(each.way, each.rows, each.metric): each for each in self.scores if each.client is None}
        summary: dict[str, Any] = {"format": files.FORMAT}
        prefixes: dict[Rows, str] = {"everyone": "test", "own": "own"}
        names = *METRICS, *metric_names(self.settings)
        for way in (*WAYS, *GAINS):
            summary[way] = {}
            for (rows, prefix), metric in itertools.product(prefixes.items(), names):
                score = overall.get((way, rows, metric))
                summary[way][f"{prefix}_{metric}"] = score and score.value
                summary[way][f"{prefix}_{metric}_margin"] = score and score.margin
        return summary | self.model_dump()


@dataclass(frozen=True)
class ComparisonSummary:
    """The content of compare.json, with look-ups for the tables and the verdict."""

    summary: Mapping[str, Any] = field(repr=False)

    @cached_property
    def _index(self) -> dict[object, Score]:
        scores = map(Score.model_validate, self.summary["scores"])
        return {(each.client, each.way, each.rows, each.metric): each for each in scores}

    def score(self, client: str | None, way: str, rows: str, metric: str) -> Score | None:
        return self._index.get((client, way, rows, metric))

    def gains(self, rows: str, metric: str) -> dict[str, Score | None]:
        """By client, federated minus alone."""
        names = (each["client"] for each in self.summary["clients"])
        return {name: self.score(name, "federated_minus_local", rows, metric) for name in names}

    @property
    def shown_metrics(self) -> list[str]:
        """Verdicts use the first. The loss is shown only if there is no other usual metric."""
        settings = self.summary["settings"]
        usual = [
            name for name in METRICS[:-1] if FROM_PYTHON + name not in entries_of(settings.get("metrics"))
        ]
        return list(
            dict.fromkeys((self._measured(usual) or ["loss"]) + self._measured(metric_names(settings)))
        )

    def _measured(self, names: Sequence[str]) -> list[str]:
        return [name for name in names if self.score(None, "federated", "everyone", name)]


def tabulate(
    seeds: Sequence[SeedScores], clients: Mapping[int, Client], further: Mapping[str, Metric]
) -> Iterator[Score]:
    """Over all clients, own rows are weighted by their number. On everyone's rows each client counts once."""
    directions = HIGHER_IS_BETTER | {name: metric.higher_is_better for name, metric in further.items()}
    for rows in get_args(Rows):
        by_seed = [seed[rows] for seed in seeds]
        weights = [client.test_examples if rows == "own" else 1.0 for client in clients.values()]
        overall = [{way: _mean([seed[way][k] for k in clients], weights) for way in WAYS} for seed in by_seed]
        yield from _over_seeds(None, rows, overall, directions)
        for k, client in clients.items():
            yield from _over_seeds(
                client.client, rows, [{way: seed[way][k] for way in WAYS} for seed in by_seed], directions
            )


def _mean(clients: Sequence[Metrics], weights: Sequence[float]) -> Metrics:
    return {name: estimates.mean([client[name] for client in clients], weights) for name in clients[0]}


def _over_seeds(
    client: str | None,
    rows: Rows,
    seeds: Sequence[Mapping[str, Metrics]],
    directions: Mapping[str, bool | None],
) -> Iterator[Score]:
    for metric, higher_is_better in directions.items():
        series = {way: [seed[way][metric] for seed in seeds] for way in WAYS}
        for gain, baseline in GAINS.items():
            series[gain] = [seed["federated"][metric] - seed[baseline][metric] for seed in seeds]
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
                    verdict=_verdict(higher_is_better, value, margin, groups) if way in GAINS else None,
                )


def _verdict(higher_is_better: bool | None, gain: float, margin: float, groups: int) -> Verdict:
    if groups < MIN_GROUPS:
        return "too few rows"
    if not abs(gain) > margin:
        return "within noise"
    if higher_is_better is None:
        return "higher" if gain > 0 else "lower"
    return "better" if (gain > 0) == higher_is_better else "worse"
