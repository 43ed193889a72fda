"""One client at a time in plain PyTorch. This defines what is right; other executors must agree with it."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from widefed.data.federation import Pair
from widefed.engine.learner import Learner, ModelState
from widefed.engine.work import ClientTask, LocalWork, TaskSetup, Trained
from widefed.randomness import Purpose, seed_global_rngs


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
        seed_global_rngs(learner.device, task.seed, Purpose.LAYERS, task.round_number, client)
        learner.load(setup.start)
        learner.train()
        optimizer = self.work.optimizer.build(learner.parameters, task.lr, task.weight_decay)
        loss_sum = setup.start.weights.new_zeros(1)
        blocks = self.work.batches(data.held_by(client), steps, task.seed, task.round_number, client)
        keys = task.batch_keys(self.work, client)
        hook_steps = task.step_hook.steps_at_points(steps) if task.step_hook else []
        for taken, rows in enumerate(itertools.chain.from_iterable(blocks), 1):
            loss, gradients = self._gradients(setup, data.training_batches(rows[None], keys))
            for parameter, gradient in zip(learner.parameters, gradients, strict=True):
                parameter.grad = gradient
            optimizer.step()
            loss_sum += loss * len(rows)
            for point, stop in enumerate(hook_steps):
                if task.step_hook and stop == taken:
                    task.step_hook.callback(point, np.array([client]), learner.state().weights[None])
        return loss_sum

    @torch.no_grad()
    def _gradients(self, setup: TaskSetup, batch: Pair) -> tuple[Tensor, Sequence[Tensor | None]]:
        learner = self.learner
        if not (setup.gradient or setup.correction):
            return self._backward(batch)

        def differentiate(point: Tensor, is_first: bool) -> tuple[Tensor, Tensor]:
            if setup.gradient:
                before = learner.state()
                learner.load(ModelState(point, before.buffers))
                loss, gradients = self._backward(batch)
                learner.load(ModelState(before.weights, learner.buffers()) if is_first else before)
            else:  # A correction needs the gradient only at the weights that the module holds.
                loss, gradients = self._backward(batch)
            return loss, learner.flatten(gradients)[None]

        loss, gradient = setup.loss_and_gradient(slice(0, 1), learner.state().weights[None], differentiate)
        # A transform may return a tensor that it keeps, and an optimiser may write to its gradient.
        return loss, learner.unflatten(gradient[0].clone() if setup.gradient else gradient[0])

    @torch.enable_grad()
    def _backward(self, batch: Pair) -> tuple[Tensor, list[Tensor | None]]:
        learner = self.learner
        for parameter in learner.parameters:
            parameter.grad = None
        loss = learner.batch_loss(*batch)
        loss.backward(inputs=learner.parameters)
        return loss.detach(), [parameter.grad for parameter in learner.parameters]
