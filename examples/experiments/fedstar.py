"""FedSTAR (Tsouvalas, Saeed and Ozcelebi 2022): self-training on the rows that have no label.

The loss is CE on the labelled rows, plus β times CE on the others against the model's own predictions. A
prediction counts only if its probability at temperature T reaches a threshold, which rises along a cosine.
"""

import math
from dataclasses import dataclass

from torch.nn import functional as F

from widefed.algorithms import FedAvg

UNLABELLED = -100


@dataclass(frozen=True)
class FedSTAR(FedAvg):
    beta: float = 0.5
    temperature: float = 4.0
    low: float = 0.5
    high: float = 0.9
    rounds: int = 100  # When the threshold reaches `high`.

    def loss(self, client, model, inputs, targets):
        scores = client.outputs(model, inputs)
        confidence, guesses = (scores.detach() / self.temperature).softmax(1).max(1)
        angle = math.pi * ((client.round - 1) / self.rounds).clamp(max=1)
        threshold = self.high - (self.high - self.low) * (1 + angle.cos()) / 2
        known = targets != UNLABELLED
        losses = F.cross_entropy(scores, targets.where(known, guesses), reduction="none")
        supervised = (losses * known).sum() / known.sum().clamp(min=1)
        guessed = (losses * (~known & (confidence >= threshold))).sum() / (~known).sum().clamp(min=1)
        return supervised + self.beta * guessed
