"""The server's side of a round: combining the replies that it accepts."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from widefed.algorithms.aggregation import BufferMerge, Occasion, WeightedMean
from widefed.algorithms.views import UPDATE, Named
from widefed.data.federation import Indices
from widefed.engine.learner import ModelState
from widefed.randomness import Purpose, stream
from widefed.runs.experiment import Experiment
from widefed.runs.rounds.uplink import Replies


@dataclass(frozen=True)
class Holdings:
    """What one rank's inbox tells the others, beside its sums."""

    accepted: int
    weight: int
    largest: dict[str, Tensor]  # Of the buffers that hold whole numbers.
    replies: list[tuple[Replies, float]]  # With their discounts, where the rule needs every update.


class Inbox:
    def __init__(
        self, experiment: Experiment, model: ModelState, members: Indices, round_number: int
    ) -> None:
        shapes = [parameter.shape for parameter in experiment.learner.parameters]
        draws = partial(stream, experiment.settings.seed, Purpose.RESAMPLING, round_number)
        occasion = Occasion(experiment.updates_per_round, model.weights, shapes, draws)
        self.accepted = self.weight = 0
        self._experiment, self._model = experiment, model
        recipe = experiment.recipe
        self._accumulators = {
            key: recipe.aggregator.accumulator(model.weights.new_empty(shape), occasion)
            for key, shape in experiment.messages.shapes_sent.items()
        }
        # Shares that sum to 1 keep a sum of large updates from overflowing. Privacy needs the plain sum.
        self._scale = 1 if recipe.privacy else experiment.importance[members].sum()
        self._merges = {
            name: BufferMerge(model.buffers[name], recipe.aggregator) for name in experiment.merged_buffers
        }
        self._holds_back = experiment.ranks.size > 1 and not recipe.aggregator.is_weighted_sum
        self._held: list[tuple[Replies, float]] = []

    def sound(self, replies: Replies) -> Tensor:
        sound = replies.finite()
        for name, merge in self._merges.items():
            sound &= merge.sound_rows(replies.buffers[name])
        return sound

    def add(self, replies: Replies, discount: float) -> None:
        if self._holds_back:
            self._held.append((replies.as_sent("cpu"), discount))
            return
        importance, clients = self._experiment.importance[replies.clients], replies.clients.tolist()
        shares = torch.from_numpy(importance / self._scale).to(self._model.weights)
        for key, stack in replies.message.items():
            discounted = discount * stack if key == UPDATE and discount != 1 else stack
            self._accumulators[key].add(discounted, shares, clients)
        for name, merge in self._merges.items():
            merge.add(replies.buffers[name], shares, clients)
        self.accepted += len(clients)
        self.weight += int(importance.sum())

    def holdings(self) -> Holdings:
        largest = {
            name: each.largest.cpu() for name, each in self._merges.items() if each.largest is not None
        }
        return Holdings(self.accepted, self.weight, largest, self._held)

    def pool(self, ranks: Sequence[Holdings]) -> None:
        """Make every rank's inbox the one that a single process would have."""
        weights = self._model.weights
        if self._holds_back:
            self._holds_back = False
            for replies, discount in (each for holdings in ranks for each in holdings.replies):
                self.add(replies.as_sent(weights.device), discount)
            return
        self.accepted, self.weight = sum(each.accepted for each in ranks), sum(each.weight for each in ranks)
        means, changes = list(self._accumulators.values()), {}
        for name, merge in self._merges.items():
            if self._model.buffers[name].is_floating_point():
                means.append(merge.reals)
                changes[name] = merge.changed.to(weights)
            elif found := [each.largest[name] for each in ranks if name in each.largest]:
                merge.largest = torch.stack(found).amax(0).to(weights.device)
        sums = [part for mean in means if isinstance(mean, WeightedMean) for part in (mean.sum, mean.total)]
        self._experiment.ranks.add_up([*sums, *changes.values()])
        for name, count in changes.items():
            self._merges[name].changed = count > 0

    def aggregate(self) -> Named:
        sharing, vectors = self._experiment.sharing, self._experiment.messages.vectors
        results = {key: each.result() for key, each in self._accumulators.items()}
        return {key: sharing.widened(value) if key in vectors else value for key, value in results.items()}

    def noisy_aggregate(self, noise: np.random.Generator) -> Named:
        """Whether or not anything arrived."""
        experiment, privacy = self._experiment, self._experiment.recipe.privacy
        mean = self._accumulators[UPDATE]
        assert privacy is not None
        assert isinstance(mean, WeightedMean)
        return {
            UPDATE: experiment.sharing.widened(privacy.noisy_mean(mean.sum, experiment.cohort_size, noise))
        }

    def buffers(self) -> dict[str, Tensor]:
        return self._model.buffers | {name: merge.result() for name, merge in self._merges.items()}
