"""The optimisers of a stack's clients: their learning rates, their state, and a step from given gradients."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from widefed.algorithms.optimizers import Add, Corrected, clipped, multiplied_out
from widefed.algorithms.torch_optimizers import TorchOptimizer
from widefed.engine.stacked.update import UpdateRule
from widefed.engine.work import ClientTask, LocalWork


class StackedOptimizer:
    def __init__(self, work: LocalWork, weights: Sequence[Tensor]) -> None:
        """`weights` has a stack for each parameter."""
        self._optimizer, self._clip_grad, self._weights = work.optimizer, work.clip_grad, weights
        self.by_parameter = [work.optimizer.new_state(stack) for stack in weights]
        # −η; the λ of a correction; and weight decay, unless it is added to that λ.
        self.neg_lrs, self.slopes, self.decays = weights[0].new_empty((3, len(weights[0])))
        # Each client of a torch.optim class has its own instance, whose Python numbers a replay would fix.
        self.can_replay = not isinstance(work.optimizer, TorchOptimizer)
        self.merges_decay = self.can_replay and not (work.clip_grad or work.optimizer.decouples_decay)
        self._instances: list[tuple[list[nn.Parameter], torch.optim.Optimizer]] = []
        self.has_weight_decay = False

    @property
    def state(self) -> list[Tensor]:
        return list(itertools.chain(*self.by_parameter))

    def rule(self, has_weight_decay: bool) -> UpdateRule:
        return UpdateRule(self._optimizer, self._clip_grad, has_weight_decay, self.merges_decay)

    def start(self, slots: slice | Tensor, task: ClientTask, slopes: Tensor | None) -> None:
        self.neg_lrs[slots], self.decays[slots] = -task.lr, task.weight_decay
        self.slopes[slots] = task.weight_decay if self.merges_decay else 0
        if slopes is not None:
            self.slopes[slots] += slopes.flatten()

    def begin(self, tasks: Sequence[ClientTask]) -> None:
        """Reset the first slots, which were started for these tasks."""
        for stack in self.state:
            stack[: len(tasks)].zero_()
        self.has_weight_decay = any(each.weight_decay for each in tasks)
        self._instances = []
        for slot, task in enumerate(() if self.can_replay else tasks):
            views = [nn.Parameter(stack[slot]) for stack in self._weights]
            self._instances.append((views, self._optimizer.build(views, task.lr, task.weight_decay)))

    def step(
        self, slots: slice, gradients: Sequence[Any], offsets: Sequence[Tensor] | None, add: Add
    ) -> None:
        """`offsets` has a correction's c. A parameter whose gradient is None, with no correction, stays."""
        neg_lrs, slopes = self.neg_lrs[slots], self.slopes[slots]
        moved = [at for at, gradient in enumerate(gradients) if offsets or gradient is not None]
        weights = [self._weights[at][slots] for at in moved]
        terms: list[Any] = [gradients[at] for at in moved]
        if offsets:
            terms = [
                Corrected(torch.zeros_like(stack) if term is None else term, slopes, offset[slots])
                for term, stack, offset in zip(terms, weights, offsets, strict=True)
            ]
            if not self.merges_decay:
                terms = list(map(multiplied_out, terms, weights))
        if self._clip_grad and terms:
            terms = clipped(terms, self._clip_grad)
        if not self.can_replay:
            self._step_instances(slots, dict(zip(moved, map(multiplied_out, terms, weights), strict=True)))
            return
        for at, stack, term in zip(moved, weights, terms, strict=True):
            # A correction and weight decay are left to the optimiser, which applies them in the same pass.
            if self.has_weight_decay and self._optimizer.decouples_decay:
                add(stack, stack, neg_lrs * self.decays[slots])
            elif self.has_weight_decay and not isinstance(term, Corrected):
                term = Corrected(term, self.decays[slots], None)
            self._optimizer.step(stack, term, [each[slots] for each in self.by_parameter[at]], neg_lrs, add)

    def _step_instances(self, slots: slice, gradients: dict[int, Tensor]) -> None:
        for row, (parameters, optimizer) in enumerate(self._instances[slots]):
            for at, parameter in enumerate(parameters):
                # An optimiser may write to its gradient, which clients or parameters may share.
                parameter.grad = (
                    torch.empty_like(parameter).copy_(gradients[at][row]) if at in gradients else None
                )
            optimizer.step()
