"""Scoring a model on a federation's rows."""

import math
from dataclasses import dataclass

import torch

from widefed.data.federation import Examples, Federation
from widefed.engine.evaluation import Evaluator, Scores
from widefed.engine.learner import ModelState
from widefed.federated.metrics import HELD_OUT_SCORES
from widefed.randomness import Purpose, seed_global_rngs


@dataclass(frozen=True)
class Scorer:
    evaluator: Evaluator
    federation: Federation
    device: torch.device
    seed: int

    def score(self, model: ModelState, data: Examples) -> Scores:
        """Losses are in the target's own units. A model's random draws are the same each time."""
        seed_global_rngs(self.device, self.seed, Purpose.EVALUATION)
        return self.evaluator.score(model, data, self.federation.target_units)

    def held_out(self, model: ModelState) -> dict[str, float]:
        scores = dict.fromkeys(HELD_OUT_SCORES, math.nan)
        for name, data in (("test", self.federation.test), ("validation", self.federation.validation)):
            if data is not None:
                scores[f"{name}_loss"], scores[f"{name}_accuracy"] = self.score(model, data.pooled()).pooled()
        return scores
