"""The server's side of a round: combining the replies that it accepts."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from widefed.algorithms.aggregation import Accumulator, BufferMerge, Occasion, WeightedMean
from widefed.algorithms.views import UPDATE, Named
from widefed.data.federation import Indices
from widefed.engine.learner import ModelState
from widefed.randomness import Purpose, stream
from widefed.runs.experiment import Experiment
from widefed.runs.rounds.uplink import Replies


class Inbox:
    def __init__(
        self, experiment: Experiment, model: ModelState, members: Indices, round_number: int
    ) -> None:
        shapes = [parameter.shape for parameter in experiment.learner.parameters]
        draws = partial(stream, experiment.settings.seed, Purpose.RESAMPLING, round_number)
        self._occasion = Occasion(experiment.updates_per_round, model.weights, shapes, draws)
        self.accepted = self.weight = 0
        self._experiment, self._model = experiment, model
        self._accumulators: dict[str, Accumulator] = {}
        recipe = experiment.recipe
        # Shares that sum to 1 keep a sum of large updates from overflowing. Privacy needs the plain sum.
        self._scale = 1 if recipe.privacy else experiment.importance[members].sum()
        self._merges = {
            name: BufferMerge(model.buffers[name], recipe.aggregator) for name in experiment.merged_buffers
        }

    def sound(self, replies: Replies) -> Tensor:
        sound = replies.finite()
        for name, merge in self._merges.items():
            sound &= merge.sound_rows(replies.buffers[name])
        return sound

    def add(self, replies: Replies, discount: float) -> None:
        importance, clients = self._experiment.importance[replies.clients], replies.clients.tolist()
        shares = torch.from_numpy(importance / self._scale).to(self._model.weights)
        for key, stack in replies.message.items():
            if key not in self._accumulators:
                self._accumulators[key] = self._experiment.recipe.aggregator.accumulator(
                    stack[0], self._occasion
                )
            discounted = discount * stack if key == UPDATE and discount != 1 else stack
            self._accumulators[key].add(discounted, shares, clients)
        for name, merge in self._merges.items():
            merge.add(replies.buffers[name], shares, clients)
        self.accepted += len(clients)
        self.weight += int(importance.sum())

    def aggregate(self) -> Named:
        sharing, vectors = self._experiment.sharing, self._experiment.messages.vectors
        results = {key: each.result() for key, each in self._accumulators.items()}
        return {key: sharing.widened(value) if key in vectors else value for key, value in results.items()}

    def noisy_aggregate(self, noise: np.random.Generator) -> Named:
        """Whether or not anything arrived."""
        experiment, privacy = self._experiment, self._experiment.recipe.privacy
        nothing = WeightedMean(self._model.weights.new_zeros(experiment.sharing.shared_length))
        mean = self._accumulators.get(UPDATE, nothing)
        assert privacy is not None
        assert isinstance(mean, WeightedMean)
        return {
            UPDATE: experiment.sharing.widened(privacy.noisy_mean(mean.sum, experiment.cohort_size, noise))
        }

    def buffers(self) -> dict[str, Tensor]:
        return self._model.buffers | {name: merge.result() for name, merge in self._merges.items()}
