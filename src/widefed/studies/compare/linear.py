"""Choosing the penalties of linear models by cross-validation.

Every fold's model is fitted at once, by the Newton steps that the algorithm newton takes over its rounds.
Penalties here are on the sum of the rows' losses.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from widefed.algorithms import linear_models
from widefed.algorithms.linear_models import Block, Terms, newton_step, penalised, with_offsets
from widefed.engine.auroc import Reals
from widefed.studies.compare.folds import FOLDS, NO_FOLD, Split
from widefed.studies.compare.models import Formula, linear, targets_of

# Each fit starts from the last, so the strongest comes first.
PENALTIES = (1e5, 1e4, 1e3, 300, 100, 30, 10, 3, 1, 0.3, 0.1, 0.01, 0.001)
SHRINKAGES = (256, 64, 16, 4, 1, 0.01)
# Weaker ones would let a class's score grow without bound where the rows are separable.
WEAKEST_FOR_CLASSES = 0.01
# A shared model is validated on as many folds as it takes to have this many rows.
ENOUGH_VALIDATION_ROWS = 1000
# Weaker penalties are not tried once the validation loss is this many times its lowest.
OVERFITTED = 1.05
# Fitting stops after a step that was expected to gain less than this, in the sum of the losses.
ROUGH, EXACT, MAX_STEPS = 0.1, 1e-4, 50


@dataclass(frozen=True)
class Penalties:
    l2: float
    shrinkage: float | None = None  # Of the clients' offsets, if there are any.


@dataclass(frozen=True)
class Validated:
    penalties: Penalties
    total: float  # The sum of the losses over all folds.
    losses: Reals  # Of each validation row.


@dataclass(frozen=True)
class Fitted:
    models: Formula | dict[int, Formula]
    steps: int  # Until it converged. A federation takes one in each round.


class LinearSearch:
    def __init__(self, split: Split, outputs: int) -> None:
        parts = [each for each in (split.fit, split.validation) if len(each)]
        order = np.concatenate([each.holders for each in parts]).argsort(kind="stable")
        self._inputs = torch.cat([each.take(each.rows)[0].cpu() for each in parts])[order]
        self._targets = torch.cat([targets_of(each) for each in parts])[order]
        self._halves = torch.from_numpy(split.half_folds[order])
        self._folds = self._halves.where(self._halves < FOLDS, self._halves - FOLDS)
        self._sizes, self._outputs, self._split = split.fit.sizes + split.validation.sizes, outputs, split
        self._classifies = not self._targets.is_floating_point()
        self._is_final = self._folds != 0 if split.is_given else torch.ones(len(order), dtype=torch.bool)
        self.penalties = [each for each in PENALTIES if each >= WEAKEST_FOR_CLASSES or not self._classifies]
        self._fitted: dict[Penalties, Fitted] = {}
        self.rows = int(self._is_final.sum())  # Those that a final model is fitted to.

    @cached_property
    def shared(self) -> Validated:
        """One model for all clients."""
        return self._best([Penalties(l2) for l2 in self.penalties])

    @cached_property
    def for_own_rows(self) -> Validated:
        """The same with an offset for each client, if that does better."""
        shrinkage = self._best([Penalties(1, each) for each in SHRINKAGES]).penalties.shrinkage
        best = self._best([Penalties(l2, shrinkage) for l2 in self.penalties])
        return best if best.total < self.shared.total else self.shared

    def fitted(self, penalties: Penalties) -> Fitted:
        """On all the training rows."""
        if penalties not in self._fitted:
            fit = _SharedFit(self._blocks(self._is_final[None]), self._outputs)
            steps = fit.converge(penalties, EXACT)
            self._fitted[penalties] = Fitted(fit.models(penalties.shrinkage is not None), steps)
        return self._fitted[penalties]

    def blocks_alone(self, clients: Sequence[int]) -> Iterator[tuple[Block, Tensor, Tensor]]:
        """Blocks with a model for each fold, and a last one for all the rows.

        With each come the rows that each fold holds out, and the validation rows.
        """
        folds, count = (self._folds, FOLDS) if self._classifies else (self._halves, 2 * FOLDS)
        count = 1 if self._split.is_given else count
        counted = torch.cat([_outside(folds, count), self._is_final[None]])
        is_chosen = np.isin(np.arange(len(self._sizes)), clients)
        rows = torch.from_numpy(is_chosen.repeat(self._sizes)).nonzero()[:, 0]
        for block in linear_models.in_blocks(
            self._inputs[rows], self._targets[rows], self._sizes * is_chosen, self._outputs, counted[:, rows]
        ):
            yield block, _held_out(block, folds[rows], count), _held_out(block, self._folds[rows], 1)[:, 0]

    def _blocks(self, counted: Tensor) -> list[Block]:
        return list(linear_models.in_blocks(self._inputs, self._targets, self._sizes, self._outputs, counted))

    @cached_property
    def _blocks_of_folds(self) -> list[Block]:
        wanted = math.ceil(ENOUGH_VALIDATION_ROWS / max(1, len(self._split.validation)))
        return self._blocks(_outside(self._folds, 1 if self._split.is_given else min(FOLDS, wanted)))

    def _best(self, path: Sequence[Penalties]) -> Validated:
        fit, found = _SharedFit(self._blocks_of_folds, self._outputs), []
        held = [_held_out(block, self._folds, block.counted.shape[1]) for block in fit.blocks]
        for penalties in path:
            fit.converge(penalties, ROUGH)
            losses = torch.zeros(len(self._folds), dtype=torch.float64)
            for block, offsets, is_held in zip(fit.blocks, fit.offsets, held, strict=True):
                own = block_losses(block, block.scores(fit.weights) + offsets)
                losses[block.positions[:, None].expand_as(own)[is_held]] = own[is_held]
            total = float(losses.sum().nan_to_num(math.inf))
            found.append(Validated(penalties, total, losses[self._folds == 0].numpy()))
            if penalties.l2 < path[0].l2 and total > OVERFITTED * min(each.total for each in found):
                break
        return min(found, key=lambda each: each.total)


class _SharedFit:
    """Weights that all clients share, for each fold, and each block's offsets."""

    def __init__(self, blocks: list[Block], outputs: int) -> None:
        self.blocks, shape = blocks, (blocks[0].counted.shape[1], outputs)
        self.weights = torch.zeros(1, *shape, blocks[0].inputs.shape[1], dtype=torch.float64)
        self.offsets = [self.weights.new_zeros(len(block.clients), *shape, 1) for block in blocks]

    def converge(self, penalties: Penalties, tolerance: float) -> int:
        """Returns the steps that it took."""
        for steps in range(1, MAX_STEPS + 1):  # noqa: B007
            # For real targets the first step is exact, but for the damping.
            if not self._step(penalties) > tolerance or not (self.blocks[0].classifies or tolerance < ROUGH):
                break
        return steps

    def models(self, has_offsets: bool) -> Formula | dict[int, Formula]:
        """Those of the first fold."""
        if not has_offsets:
            return linear(self.weights[0, 0])
        return {
            client: linear(weights[0])
            for block, offsets in zip(self.blocks, self.offsets, strict=True)
            for client, weights in zip(
                block.clients.tolist(), with_offsets(self.weights, offsets), strict=True
            )
        }

    def _step(self, penalties: Penalties) -> float:
        gradient = hessian = self.weights.new_zeros(())
        of_offsets = []
        for block, offsets in zip(self.blocks, self.offsets, strict=True):
            terms = block.terms(block.scores(self.weights) + offsets)
            if penalties.shrinkage is not None:
                terms, own = linear_models.without_offsets(terms, offsets, penalties.shrinkage)
                of_offsets.append(own)
            gradient, hessian = gradient + terms.gradient.sum(0), hessian + terms.hessian.sum(0)
        terms = penalised(Terms(gradient, hessian), self.weights[0], penalties.l2)
        self.weights += (step := newton_step(terms))
        gain = expected_gain(terms, step)
        for offsets, own in zip(self.offsets, of_offsets, strict=False):
            offsets -= linear_models.centred(own.gradient + (own.hessian * step).sum(-1, keepdim=True), terms)
            gain = max(gain, float(own.gradient.square().max()))
        return gain


def expected_gain(terms: Terms, step: Tensor) -> float:
    """The largest gᵀH⁻¹g/2 of any model."""
    return float((terms.gradient * step).sum((-2, -1)).min()) / -2


def _outside(folds: Tensor, count: int) -> Tensor:
    return folds != torch.arange(count)[:, None]


def _held_out(block: Block, folds: Tensor, count: int) -> Tensor:
    """[clients, folds, rows]: whether a row is in that fold."""
    of_rows = folds[block.positions].masked_fill(block.positions < 0, NO_FOLD)
    return of_rows[:, None] == torch.arange(count)[:, None]


def block_losses(block: Block, scores: Tensor) -> Tensor:
    if block.classifies:
        return -(scores.log_softmax(2) * block.targets).sum(2)
    return (scores - block.targets).square().mean(2)
