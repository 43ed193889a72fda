"""Every score over the seeds, with its interval and its verdict."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from widefed.engine.auroc import Reals
from widefed.engine.metrics import Metric
from widefed.studies.compare import estimates
from widefed.studies.compare.estimates import Estimate
from widefed.studies.compare.record import GAINS, METRICS, REFERENCES, Rows, Score, Verdict
from widefed.studies.compare.scoring import Metrics

HIGHER_IS_BETTER: dict[str, bool | None] = {name: name not in ("rmse", "loss") for name in METRICS}
# An interval from fewer groups of rows than this supports no verdict.
MIN_GROUPS = 10
# Two ways can fit the same model. A difference of less than this share of the score then means nothing.
NEGLIGIBLE = 1e-4
ROUNDING = 1e-10  # A smaller share is 0, as the margin of a constant's AUROC is.


@dataclass(frozen=True)
class SeedScores:
    """On one kind of rows. Every array has an entry for each client."""

    ways: Mapping[str, Metrics]
    weights: Reals  # In the score over all clients.
    variances: Estimate | None  # Of the targets, if the loss is their squared error.

    def of(self, clients: Sequence[int]) -> "SeedScores":
        ways = {way: {name: each[clients] for name, each in own.items()} for way, own in self.ways.items()}
        return SeedScores(ways, self.weights[clients], self.variances and self.variances[clients])


def tabulate(
    seeds: Sequence[SeedScores], rows: Rows, names: Sequence[str], further: Mapping[str, Metric]
) -> Iterator[Score]:
    """Reference models get only the scores over all clients."""
    directions = HIGHER_IS_BETTER | {name: metric.higher_is_better for name, metric in further.items()}
    ways = [way for way in seeds[0].ways if all(way in seed.ways for seed in seeds)]
    by_client = {way: _by_seed(seeds, way) for way in ways}
    overall = {
        way: {name: _over_clients(each, seeds) for name, each in metrics.items()}
        for way, metrics in by_client.items()
    }
    if seeds[0].variances:
        variances = _over_clients(
            estimates.stack([seed.variances for seed in seeds if seed.variances]), seeds
        )
        for way, metrics in overall.items():
            metrics.setdefault("r2", estimates.explained_share(metrics["loss"], variances))
            for each in (metrics, by_client[way]):
                each.setdefault("rmse", estimates.root_mean_square(each["loss"]))
    yield from _scores(overall, [None], rows, directions)
    yield from _scores(
        {way: x for way, x in by_client.items() if way not in REFERENCES}, names, rows, directions
    )


def _by_seed(seeds: Sequence[SeedScores], way: str) -> Metrics:
    """The arrays are [seeds, clients]."""
    names = [name for name in seeds[0].ways[way] if all(name in seed.ways[way] for seed in seeds)]
    return {name: estimates.stack([seed.ways[way][name] for seed in seeds]) for name in names}


def _over_clients(scores: Estimate, seeds: Sequence[SeedScores]) -> Estimate:
    """As [seeds, 1]."""
    means = [estimates.mean(scores[row], seed.weights) for row, seed in enumerate(seeds)]
    return estimates.stack(means)[:, None]


def _scores(
    ways: Mapping[str, Metrics],
    clients: Sequence[str | None],
    rows: Rows,
    directions: Mapping[str, bool | None],
) -> Iterator[Score]:
    for metric, higher_is_better in directions.items():
        series = {way: metrics[metric] for way, metrics in ways.items() if metric in metrics}
        if "federated" in series:
            sizes = np.abs(estimates.mean(series["federated"]).value)
            series |= {
                gain: series["federated"] - series[other] for gain, other in GAINS.items() if other in series
            }
        for way, values in series.items():
            found = estimates.over_seeds(values, claims=len(clients) if way in GAINS else 1)
            for position, (value, margin, groups) in enumerate(
                zip(*(each.tolist() for each in found), strict=True)
            ):
                if not math.isfinite(value):
                    continue
                size, verdict = sizes[position] if way in GAINS else abs(value), None
                value, margin = (0.0 if abs(each) < ROUNDING * size else each for each in (value, margin))
                if way in GAINS:
                    verdict = _verdict(higher_is_better, value, max(margin, NEGLIGIBLE * size), groups)
                    margin = math.nan if groups < MIN_GROUPS else margin
                yield Score(
                    client=clients[position],
                    way=way,
                    rows=rows,
                    metric=metric,
                    value=value,
                    margin=margin if math.isfinite(margin) else None,
                    verdict=verdict,
                )


def _verdict(higher_is_better: bool | None, gain: float, margin: float, groups: int) -> Verdict:
    if groups < MIN_GROUPS:
        return "too few rows"
    if not abs(gain) > margin:
        return "within noise"
    if higher_is_better is None:
        return "higher" if gain > 0 else "lower"
    return "better" if (gain > 0) == higher_is_better else "worse"
