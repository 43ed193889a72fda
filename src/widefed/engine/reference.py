"""One client at a time in plain PyTorch. This defines what is right; other executors must agree with it."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from widefed.data.federation import Examples, Indices
from widefed.engine.learner import Learner, ModelState
from widefed.engine.work import LocalWork, Trained
from widefed.randomness import Purpose, seed_globals


@dataclass(frozen=True)
class ReferenceExecutor:
    learner: Learner
    data: Examples
    work: LocalWork

    def train(self, start: ModelState, cohort: Indices, round_number: int, lr: float) -> Iterator[Trained]:
        for client in cohort.tolist():
            yield self._train_client(start, client, round_number, lr)

    @torch.enable_grad()
    def _train_client(self, start: ModelState, client: int, round_number: int, lr: float) -> Trained:
        learner, data, work = self.learner, self.data, self.work
        seed_globals(learner.device, work.seed, Purpose.LAYERS, round_number, client)
        learner.load(start)
        learner.module.train()
        optimizer = work.optimizer.plain(learner.parameters, lr, work.weight_decay)
        loss_sum, seen = start.weights.new_zeros(1), 0
        for block in work.batches(round_number, client, data.span(client)):
            for rows in torch.from_numpy(block).to(learner.device):
                optimizer.zero_grad()
                loss = learner.batch_loss(data.inputs[rows], data.targets[rows])
                loss.backward(inputs=learner.parameters)
                optimizer.step()
                loss_sum += loss.detach() * len(rows)
                seen += len(rows)
        end = learner.state()
        buffers = {name: buffer[None] for name, buffer in end.buffers.items()}
        return Trained(np.array([client]), end.weights[None], buffers, loss_sum, np.array([seen]))
