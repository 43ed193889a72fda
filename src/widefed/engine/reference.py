"""One client at a time in plain PyTorch. This defines what is right; other executors must agree with it."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from widefed.engine.learner import Learner, ModelState
from widefed.engine.work import ClientTask, LocalWork, TaskSetup, Trained
from widefed.randomness import Purpose, seed_globals


@dataclass(frozen=True)
class ReferenceExecutor:
    learner: Learner
    work: LocalWork

    def train(self, tasks: Sequence[ClientTask]) -> Iterator[Trained]:
        for position, task in enumerate(tasks):
            for client, steps in zip(task.cohort.tolist(), task.steps.tolist(), strict=True):
                loss_sum = self._train_client(task, client, steps)
                end = self.learner.state()
                buffers = {name: buffer[None] for name, buffer in end.buffers.items()}
                yield Trained(position, np.array([client]), end.weights[None], buffers, loss_sum)

    def _train_client(self, task: ClientTask, client: int, steps: int) -> Tensor:
        learner, data = self.learner, task.data
        setup = task.set_up(np.array([client]))
        seed_globals(learner.device, task.seed, Purpose.LAYERS, task.round_number, client)
        learner.load(setup.start)
        learner.train()
        optimizer = self.work.optimizer.plain(learner.parameters, task.lr, task.weight_decay)
        loss_sum = setup.start.weights.new_zeros(1)
        blocks = self.work.batches(data.held_by(client), steps, task.seed, task.round_number, client)
        keys = task.batch_keys(self.work, client)
        watch = task.watch
        stops = watch.stops(steps) if watch else []
        for taken, rows in enumerate(itertools.chain.from_iterable(blocks), 1):
            loss, gradients = self._gradients(setup, *data.training_batch(rows, next(keys)))
            for parameter, gradient in zip(learner.parameters, gradients, strict=True):
                parameter.grad = gradient
            optimizer.step()
            loss_sum += loss * len(rows)
            for point, stop in enumerate(stops):
                if watch and stop == taken:
                    watch.see(point, np.array([client]), learner.state().weights[None])
        return loss_sum

    @torch.no_grad()
    def _gradients(
        self, setup: TaskSetup, inputs: Tensor, targets: Tensor
    ) -> tuple[Tensor, Sequence[Tensor | None]]:
        learner = self.learner
        if setup.gradient is None:
            loss, gradients = self._backward(inputs, targets)
            if setup.correction is None:
                return loss, gradients
            slope, offset = setup.correction
            return loss, learner.unflatten(
                learner.flatten(gradients) + (slope * learner.state().weights + offset).flatten()
            )

        weights = learner.state().weights
        # The step's loss and buffers are those of the first gradient taken.
        first: list[tuple[Tensor, ModelState]] = []

        def gradient_at(point: Tensor) -> Tensor:
            learner.load(ModelState(point, learner.buffers()))
            loss, gradients = self._backward(inputs, targets)
            if not first:
                first.append((loss, learner.state()))
            learner.load(ModelState(weights, first[0][1].buffers))
            return learner.flatten(gradients)[None]

        direction = setup.gradient(slice(0, 1), weights[None], gradient_at)
        return first[0][0], learner.unflatten(direction[0].clone())

    @torch.enable_grad()
    def _backward(self, inputs: Tensor, targets: Tensor) -> tuple[Tensor, list[Tensor | None]]:
        learner = self.learner
        for parameter in learner.parameters:
            parameter.grad = None
        loss = learner.batch_loss(inputs, targets)
        loss.backward(inputs=learner.parameters)
        return loss.detach(), [parameter.grad for parameter in learner.parameters]
