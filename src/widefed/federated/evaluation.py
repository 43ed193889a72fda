"""Scoring a model on a federation's rows."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from widefed.data.federation import Examples, Federation
from widefed.engine.evaluation import Evaluator, Scores
from widefed.engine.learner import ModelState
from widefed.engine.metrics import Metric, Tally
from widefed.randomness import Purpose, seed_global_rngs, stream
from widefed.ranks import ALONE, Ranks

# Rows times weights. Up to this, scoring every training row takes seconds.
LARGEST_WHOLE_SCORING = 2 * 10**11
SMALLEST_SAMPLE = 1000


def affordable_rows(train: Examples, weights: int, trained: int, seed: int) -> Examples:
    """All the training rows, unless scoring them would outweigh a short run that saw only `trained` rows.

    It is then a random sample of about that many, with the same share of each client's rows.
    """
    share = max(trained, SMALLEST_SAMPLE) / len(train)
    if share >= 1 or len(train) * weights <= LARGEST_WHOLE_SCORING:
        return train
    rng, holdings = stream(seed, Purpose.EVALUATION), map(train.held_by, range(len(train.sizes)))
    return train.regroup(
        [np.sort(rng.permutation(rows)[: math.ceil(share * len(rows))]) for rows in holdings]
    )


def held_out_sets(federation: Federation) -> dict[str, Examples]:
    """By their columns' prefix. Clients that never train are also the test set, if there is no other."""
    test = federation.unseen if federation.test is None else federation.test
    sets = {"test": test, "validation": federation.validation, "unseen": federation.unseen}
    return {name: data for name, data in sets.items() if data is not None}


@dataclass(frozen=True)
class Scorer:
    evaluator: Evaluator
    federation: Federation
    device: torch.device
    seed: int
    metrics: Mapping[str, Metric]

    def score(self, model: ModelState, data: Examples) -> Scores:
        """Losses are in the target's own units. A model's random draws are the same each time."""
        seed_global_rngs(self.device, self.seed, Purpose.EVALUATION)
        return self.evaluator.score(model, data, self.federation.target_units)

    def outputs(self, model: ModelState, data: Examples) -> torch.Tensor:
        seed_global_rngs(self.device, self.seed, Purpose.EVALUATION)
        return self.evaluator.outputs(model, data)

    def held_out(self, model: ModelState) -> dict[str, float]:
        """The global model's scores, by column."""
        sets, scores = held_out_sets(self.federation), self._missing("test", "validation")
        for rows, data in sets.items():
            if rows != "unseen" or data is not sets["test"]:
                pooled = self._pooled(partial(self.score, model, data.pooled()))
            else:
                pooled = {name: scores[f"test_{name}"] for name in self._names}
            scores |= {f"{rows}_{name}": value for name, value in pooled.items()}
        return scores

    def personal(self, score: Callable[[Examples], Scores], ranks: Ranks) -> dict[str, float]:
        """By column. `score` applies each client's model to its own rows, and the ranks share the clients."""
        sets = {"personal_test": self.federation.own_test, "personal_validation": self.federation.validation}
        scores = self._missing(*sets)
        for rows, data in sets.items():
            if data is not None:
                pooled = self._pooled(partial(score, data), ranks)
                scores |= {f"{rows}_{name}": value for name, value in pooled.items()}
        return scores

    @property
    def _names(self) -> tuple[str, ...]:
        return "loss", "accuracy", *self.metrics

    def _missing(self, *sets: str) -> dict[str, float]:
        return {f"{rows}_{name}": math.nan for rows in sets for name in self._names}

    def _pooled(self, score: Callable[[], Scores], ranks: Ranks = ALONE) -> dict[str, float]:
        if not self.metrics:
            return dict(zip(self._names, score().pooled(), strict=True))
        tally = Tally(self.metrics)
        with self.evaluator.observed_by(lambda _holder, outputs, targets: tally.add(outputs, targets)):
            loss, accuracy = score().pooled()
        by_rank = ranks.gather(tally.parts)
        return {"loss": loss, "accuracy": accuracy} | {
            name: metric.of([part for parts in by_rank for part in parts[name]])
            for name, metric in self.metrics.items()
        }
