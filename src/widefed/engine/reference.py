"""One client at a time in plain PyTorch. This defines what is right; other executors must agree with it."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from widefed.data.trees import tree_map
from widefed.engine.learner import BatchLoss, Learner, ModelState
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
        learner, data, clients = self.learner, task.data, np.array([client])
        setup = task.set_up(clients)
        seed_global_rngs(learner.device, task.seed, Purpose.LAYERS, task.round_number, client)
        learner.load(setup.start)
        learner.train()
        optimizer = self.work.optimizer.build(learner.parameters, task.lr, task.weight_decay)
        batch_loss: BatchLoss = learner.batch_loss
        if task.own_loss:
            values = tree_map(lambda rows: rows[0], task.client_values(learner, self.work, setup, clients))
            batch_loss = task.own_loss.of_client(learner, values)
        if self.work.uses_bfloat16:
            batch_loss = learner.in_bfloat16(batch_loss)
        loss_sum = setup.start.weights.new_zeros(1)
        blocks = self.work.batches(data.held_by(client), steps, task.seed, task.round_number, client)
        keys = task.batch_keys(self.work, client)
        hook_steps = task.step_hook.steps_at_points(steps) if task.step_hook else []
        for taken, rows in enumerate(itertools.chain.from_iterable(blocks), 1):
            inputs, targets = data.training_batches(rows[None], keys)
            loss = partial(batch_loss, learner.without_padding(inputs), targets)
            loss_sum += self._step(optimizer, setup, loss) * len(rows)
            if task.own_loss:
                values["step"] = values["step"] + 1
            for point, stop in enumerate(hook_steps):
                if task.step_hook and stop == taken:
                    task.step_hook.callback(point, clients, learner.state().weights[None])
        return loss_sum

    def _step(self, optimizer: torch.optim.Optimizer, setup: TaskSetup, loss: Callable[[], Tensor]) -> Tensor:
        """Returns the loss from before the step."""
        parameters, losses = self.learner.parameters, []

        def set_gradients() -> Any:
            value, gradients = self._gradients(setup, loss)
            for parameter, gradient in zip(parameters, gradients, strict=True):
                parameter.grad = gradient
            if self.work.clip_grad:
                nn.utils.clip_grad_norm_(parameters, self.work.clip_grad)
            losses.append(value)
            return value

        if self.work.optimizer.needs_closure:
            optimizer.step(set_gradients)
        else:
            set_gradients()
            optimizer.step()
        return losses[0]

    @torch.no_grad()
    def _gradients(
        self, setup: TaskSetup, loss: Callable[[], Tensor]
    ) -> tuple[Tensor, Sequence[Tensor | None]]:
        learner = self.learner
        if not (setup.gradient or setup.correction):
            return self._backward(loss)

        def differentiate(point: Tensor, is_first: bool) -> tuple[Tensor, Tensor]:
            if setup.gradient:
                before = learner.state()
                learner.load(ModelState(point, before.buffers))
                value, gradients = self._backward(loss)
                learner.load(ModelState(before.weights, learner.buffers()) if is_first else before)
            else:  # A correction needs the gradient only at the weights that the module holds.
                value, gradients = self._backward(loss)
            return value, learner.flatten(gradients)[None]

        value, gradient = setup.loss_and_gradient(slice(0, 1), learner.state().weights[None], differentiate)
        # A transform may return a tensor that it keeps, and an optimiser may write to its gradient.
        return value, learner.unflatten(gradient[0].clone() if setup.gradient else gradient[0])

    @torch.enable_grad()
    def _backward(self, loss: Callable[[], Tensor]) -> tuple[Tensor, list[Tensor | None]]:
        learner = self.learner
        for parameter in learner.parameters:
            parameter.grad = None
        value = loss()
        value.backward(inputs=learner.parameters)
        return value.detach(), [parameter.grad for parameter in learner.parameters]
