"""The linear model that each client would fit to its own rows, with a penalty from its own folds."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional as F

from widefed.algorithms.linear_models import Block, newton_step, penalised
from widefed.data.preprocessing import MAX_DEVIATIONS
from widefed.studies.compare.linear import (
    MAX_STEPS,
    ROUGH,
    LinearSearch,
    Penalties,
    Validated,
    block_losses,
    expected_gain,
)
from widefed.studies.compare.models import Formula

# A client's rows may lack a class. For real targets, the penalty only keeps the Hessian invertible.
CLASS_BIAS_PENALTY, REAL_BIAS_PENALTY = 0.1, 1e-6
# A client with fewer held-out rows cannot tell penalties apart, and gets a moderate one.
FEWEST_HELD_OUT, UNVALIDATED_PENALTY = 5, 3


def linear_alone(search: LinearSearch, clients: Sequence[int]) -> Iterator[tuple[int, Validated, Formula]]:
    for block, held, validates in search.blocks_alone(clients):
        means, deviations = _moments(block)
        change = _centring(block, means)
        centred = replace(block, inputs=change @ block.inputs)
        path = [
            (each[:, -1], (block_losses(centred, centred.scores(each[:, :-1])) * held).sum(1))
            for each in _path(centred, search.penalties)
        ]
        totals = torch.stack([losses.sum(1) for _, losses in path], 1).nan_to_num(math.inf)
        totals[held.sum((1, 2)) < FEWEST_HELD_OUT, search.penalties.index(UNVALIDATED_PENALTY)] = -1
        for row, (client, best) in enumerate(
            zip(block.clients.tolist(), totals.argmin(1).tolist(), strict=True)
        ):
            weights, losses = (each[row] for each in path[best])
            penalties, total = Penalties(search.penalties[best]), float(totals[row, best])
            model = _capped(weights @ change[row], means[row, :, 0], deviations[row, :, 0])
            yield client, Validated(penalties, total, losses[validates[row]].numpy()), model


def _moments(block: Block) -> tuple[Tensor, Tensor]:
    """Each client's means and deviations. An input with just two values, as a category's, gets infinity."""
    inputs, is_row = block.inputs[:, :-1], block.inputs[:, -1:]
    rows = is_row.sum(-1, keepdim=True)
    means = inputs.sum(-1, keepdim=True) / rows
    centred = (inputs - means) * is_row
    low, high = centred.aminmax(dim=-1, keepdim=True)
    has_more_values = ((centred > low) & (centred < high) & (is_row > 0)).any(-1, keepdim=True)
    return means, (centred.square().sum(-1, keepdim=True) / rows).sqrt().where(has_more_values, math.inf)


def _centring(block: Block, means: Tensor) -> Tensor:
    """For each client, the matrix that subtracts its means from its inputs.

    If the rows are fewer than the inputs, the result is in a basis of their span, in which the weights lie.
    """
    change = torch.cat([torch.ones_like(means[..., 0]).diag_embed(), -means], -1)
    if block.inputs.shape[2] < change.shape[1]:
        change = torch.linalg.qr(change @ block.inputs).Q.mT @ change
    change = F.pad(change, (0, 0, 0, 1))
    change[:, -1, -1] = 1
    return change


def _path(block: Block, penalties: Sequence[float]) -> Iterator[Tensor]:
    """At each penalty, every client's weights for each of the block's models."""
    weights = block.inputs.new_zeros(*block.counted.shape[:2], block.targets.shape[2], block.inputs.shape[1])
    if not block.classifies:
        terms = block.terms(block.scores(weights))
        yield from (newton_step(penalised(terms, weights, l2, REAL_BIAS_PENALTY)) for l2 in penalties)
        return
    for l2 in penalties:
        for _ in range(MAX_STEPS):
            terms = penalised(block.terms(block.scores(weights)), weights, l2, CLASS_BIAS_PENALTY)
            weights = weights + (step := newton_step(terms))
            if not expected_gain(terms, step) > ROUGH:
                break
        yield weights


def _capped(weights: Tensor, means: Tensor, deviations: Tensor) -> Formula:
    """As in a run on that client's table, a number is capped at some of its deviations from the mean."""
    low, high = means - MAX_DEVIATIONS * deviations, means + MAX_DEVIATIONS * deviations
    return Formula(lambda inputs: F.linear(inputs.clamp(low, high), weights[:, :-1], weights[:, -1]))
