"""The optimisers of a stack's clients: their learning rates, their state, and a step from given gradients."""

import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from widefed.algorithms.optimizers import Add, Corrected, add_scaled, clipped, multiplied_out
from widefed.algorithms.torch_optimizers import TorchOptimizer
from widefed.compiler.ir.program import Program
from widefed.compiler.ir.values import Value
from widefed.data.trees import tree_flatten, tree_unflatten
from widefed.engine.stacked.update import Operands, UpdateRule, write_update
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
        self._generated: _GeneratedSteps | None = None

    @property
    def state(self) -> list[Tensor]:
        return list(itertools.chain(*self.by_parameter))

    def rule(self, has_weight_decay: bool) -> UpdateRule:
        return UpdateRule(self._optimizer, self._clip_grad, has_weight_decay, self.merges_decay)

    def generate_kernels(self, checked: bool) -> None:
        """From now on, a step makes one pass over each parameter, in a Triton kernel."""
        self._generated = _GeneratedSteps(checked)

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
        moved = [at for at, gradient in enumerate(gradients) if offsets or gradient is not None]
        weights = [self._weights[at][slots] for at in moved]
        given = Operands(
            weights,
            [
                torch.zeros_like(w) if gradients[at] is None else gradients[at]
                for at, w in zip(moved, weights, strict=True)
            ],
            [[stack[slots] for stack in self.by_parameter[at]] for at in moved] if self.can_replay else [],
            [stack[slots] for stack in (self.neg_lrs, self.slopes, self.decays)],
            [stack[slots] for stack in offsets or ()],
        )
        rule = self.rule(self.has_weight_decay)
        if not self.can_replay:
            terms = map(multiplied_out, _terms(rule, given), weights)
            self._step_instances(slots, dict(zip(moved, terms, strict=True)))
        # Plain SGD already takes one pass, in which `add` never stores a dense layer's gradient.
        elif self._generated and moved and (any(given.state) or offsets or rule.has_weight_decay):
            self._generated.step(rule, given)
        else:
            _step(rule, given, add)

    def _step_instances(self, slots: slice, gradients: dict[int, Tensor]) -> None:
        for row, (parameters, optimizer) in enumerate(self._instances[slots]):
            for at, parameter in enumerate(parameters):
                # An optimiser may write to its gradient, which clients or parameters may share.
                parameter.grad = (
                    torch.empty_like(parameter).copy_(gradients[at][row]) if at in gradients else None
                )
            optimizer.step()


def _terms(rule: UpdateRule, given: Operands) -> list[Any]:
    """The gradients, corrected and clipped."""
    terms = list(given.gradients)
    if given.offsets:
        slopes = given.coefficients[1]
        terms = [Corrected(term, slopes, offset) for term, offset in zip(terms, given.offsets, strict=True)]
        if not rule.merges_decay:
            terms = list(map(multiplied_out, terms, given.weights))
    return clipped(terms, rule.clip_grad) if rule.clip_grad and terms else terms


def _step(rule: UpdateRule, given: Operands, add: Add) -> None:
    neg_lrs, _, decays = given.coefficients
    for stack, term, state in zip(given.weights, _terms(rule, given), given.state, strict=True):
        # A correction and weight decay are left to the optimiser, which applies them in the same pass.
        if rule.has_weight_decay and rule.optimizer.decouples_decay:
            add(stack, stack, neg_lrs * decays)
        elif rule.has_weight_decay and not isinstance(term, Corrected):
            term = Corrected(term, decays, None)
        rule.optimizer.step(stack, term, list(state), neg_lrs, add)


class _GeneratedSteps:
    def __init__(self, checked: bool) -> None:
        self._checked = checked
        self._functions: dict[Hashable, Callable[..., Any]] = {}

    def step(self, rule: UpdateRule, given: Operands) -> None:
        from widefed.compiler.gpu.fused import Fused  # It needs Triton.

        dense = list(map(multiplied_out, given.gradients, given.weights))
        stacks, structure = tree_flatten(given._replace(gradients=dense))
        key = rule.has_weight_decay, len(given.weights), len(given.offsets)
        if key not in self._functions:

            def lower(program: Program, values: list[Value]) -> list[Value]:
                write_update(program, rule, tree_unflatten(values, structure))
                return []

            def in_pytorch(tensors: list[Tensor]) -> list[Tensor]:
                _step(rule, tree_unflatten(tensors, structure), add_scaled)
                return []

            self._functions[key] = Fused("the optimiser's step", lower, in_pytorch if self._checked else None)
        self._functions[key](*stacks)
