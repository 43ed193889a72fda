"""The content of compare.json."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from pydantic import BaseModel

from widefed.config.settings import FROM_PYTHON
from widefed.federated.metrics import entries_of, metric_names
from widefed.io import folder as files

# The first that was measured leads.
METRICS = ("auroc", "accuracy", "rmse", "r2", "loss")
WAYS, REFERENCES = ("federated", "pooled", "local"), ("constant", "linear", "boosting")
LEFT_OUT = "left_out"  # The federated model of other clients, on all of a client's rows.
GAINS = {f"federated_minus_{other}": other for other in ("local", "pooled", *REFERENCES)}

Rows = Literal["own", "everyone"]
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


class Chosen(BaseModel):
    """A row of tuning.csv. A linear model that was fitted exactly has `l2`, and any other has `lr`."""

    seed: int
    way: str
    rows: Rows
    client: str | None
    model: str
    l2: float | None = None
    shrinkage: float | None = None
    lr: float | None = None
    weight_decay: float | None = None
    rounds: int | None = None
    finetune: int | None = None


class Calibration(BaseModel):
    """Of one way, on the clients' own rows. The last two have an entry for each tenth of the predictions."""

    way: str
    slope: float | None
    slope_margin: float | None
    mean_predicted: float
    mean_observed: float
    predicted: list[float]
    observed: list[float]


class Importance(BaseModel):
    """The share by which the federated model's test loss rises when a column is shuffled."""

    column: str
    value: float
    margin: float | None


class ComparisonRecord(BaseModel):
    """What readers rely on. The entries with defaults are absent from a comparison that had no tuning."""

    settings: dict[str, Any]
    seeds: list[int]
    clients: list[Client]
    scores: list[Score]
    data_notes: list[str]
    cautions: list[str]
    pooled_work: str
    corrected_for_clients: bool = False
    tuning: list[Chosen] = []
    calibration: list[Calibration] = []
    importance: list[Importance] = []

    def summary(self) -> dict[str, Any]:
        """The content of compare.json. A score whose name starts with test is on everyone's rows."""
        overall = {(each.way, each.rows, each.metric): each for each in self.scores if each.client is None}
        summary: dict[str, Any] = {"format": files.FORMAT}
        prefixes: dict[Rows, str] = {"everyone": "test", "own": "own"}
        names = *METRICS, *metric_names(self.settings)
        for way in (*WAYS, *REFERENCES, LEFT_OUT, *GAINS):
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
    def record(self) -> ComparisonRecord:
        return ComparisonRecord.model_validate(self.summary)

    @cached_property
    def _index(self) -> dict[object, Score]:
        return {(each.client, each.way, each.rows, each.metric): each for each in self.record.scores}

    def score(self, client: str | None, way: str, rows: str, metric: str) -> Score | None:
        return self._index.get((client, way, rows, metric))

    def gains(self, rows: str, metric: str) -> dict[str, Score | None]:
        """By client, federated minus alone."""
        names = (each.client for each in self.record.clients)
        return {name: self.score(name, "federated_minus_local", rows, metric) for name in names}

    @property
    def shown_metrics(self) -> list[str]:
        """Verdicts use the first. The loss is shown only if there is no other usual metric."""
        settings = self.record.settings
        usual = [
            name for name in METRICS[:-1] if FROM_PYTHON + name not in entries_of(settings.get("metrics"))
        ]
        usual = self._measured(usual)
        # AUROC cannot lead if no client's own rows have both classes.
        usual.sort(key=lambda name: not self.score(None, "local", "own", name))
        return list(dict.fromkeys((usual or ["loss"]) + self._measured(metric_names(settings))))

    def _measured(self, names: Sequence[str]) -> list[str]:
        return [name for name in names if self.score(None, "federated", "everyone", name)]
