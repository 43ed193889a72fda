"""One client at a time in plain PyTorch. This defines what is right; other executors must agree with it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from widefed.engine.learner import Learner
from widefed.engine.work import Assignment, LocalWork, Trained
from widefed.randomness import Purpose, seed_globals


@dataclass(frozen=True)
class ReferenceExecutor:
    learner: Learner
    work: LocalWork

    def train(self, assignments: Sequence[Assignment]) -> Iterator[Trained]:
        for position, assignment in enumerate(assignments):
            for client in assignment.cohort.tolist():
                loss_sum = self._train_client(assignment, client)
                end = self.learner.state()
                buffers = {name: buffer[None] for name, buffer in end.buffers.items()}
                yield Trained(position, np.array([client]), end.weights[None], buffers, loss_sum)

    @torch.enable_grad()
    def _train_client(self, assignment: Assignment, client: int) -> Tensor:
        learner, data = self.learner, assignment.data
        seed_globals(learner.device, assignment.seed, Purpose.LAYERS, assignment.round_number, client)
        learner.load(assignment.start)
        learner.module.train()
        optimizer = self.work.optimizer.plain(learner.parameters, assignment.lr, assignment.weight_decay)
        loss_sum = assignment.start.weights.new_zeros(1)
        for block in self.work.batches(
            data.held_by(client), assignment.seed, assignment.round_number, client
        ):
            for rows in torch.from_numpy(block).to(learner.device):
                optimizer.zero_grad()
                loss = learner.batch_loss(data.inputs[rows], data.targets[rows])
                loss.backward(inputs=learner.parameters)
                optimizer.step()
                loss_sum += loss.detach() * len(rows)
        return loss_sum
