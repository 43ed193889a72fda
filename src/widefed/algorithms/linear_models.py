"""The gradients and Hessians of linear models, for many clients and many models at once.

A model is a matrix with a row for each output, whose last column is the bias. A row's loss is the
cross-entropy for a class, and ½‖f − y‖² for real targets. The axes are [clients, models, outputs, …].
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

BLOCK_ENTRIES = 1 << 21
# A row's curvature is at least its error over this, which keeps a step from overshooting (as in LogitBoost).
LARGEST_SCORE_CHANGE = 4
# One-hot inputs make a Hessian singular, and rounding could then make it indefinite. Its diagonal is raised
# by the first of these shares that mends that.
DAMPINGS = (1e-6, 1e-4, 1e-2)


class Terms(NamedTuple):
    """Sums over rows. There is a Hessian for each output, or a single one if all have the same."""

    gradient: Tensor
    hessian: Tensor


@dataclass(frozen=True)
class Block:
    """The rows of clients of similar size, padded to one length."""

    clients: Tensor
    positions: Tensor  # [clients, rows], among the rows that `in_blocks` was given. Padding has −1.
    inputs: Tensor  # [clients, inputs + 1, rows], where the last input is 1.
    targets: Tensor  # [clients, 1, outputs, rows], one-hot for classes.
    counted: Tensor  # [clients, models, 1, rows], which is 1 for a row that a model is fitted to.
    classifies: bool

    def scores(self, weights: Tensor) -> Tensor:
        """The first axis of `weights` has an entry for each client, or a single one."""
        return torch.unflatten(weights.flatten(1, 2) @ self.inputs, 1, weights.shape[1:3])

    def derivatives(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        """Of each row's loss in its scores: r = p − y, and h = C/(C − 1)·p(1 − p) for C classes.

        Each class is thus fitted apart from the others, as in Friedman, Hastie and Tibshirani (2000). For
        two classes that is exact, and with more it only slows convergence.
        """
        if not self.classifies:
            return (scores - self.targets).mul_(self.counted), self.counted
        classes, probabilities = scores.shape[2], scores.softmax(2)
        errors = (probabilities - self.targets).mul_(self.counted)
        distinct = slice(1 if classes == 2 else classes)
        spread = probabilities[:, :, distinct] * (1 - probabilities[:, :, distinct]) * self.counted
        floor = errors[:, :, distinct].abs() / LARGEST_SCORE_CHANGE
        return errors, spread.maximum(floor).mul_(classes / (classes - 1))

    def terms(self, scores: Tensor) -> Terms:
        """Each client's Σ r x and Σ h x xᵀ."""
        errors, curvatures = self.derivatives(scores)
        gradient = (errors.flatten(1, 2) @ self.inputs.mT).unflatten(1, errors.shape[1:3])
        size = max(1, BLOCK_ENTRIES // (curvatures[..., 0].numel() * self.inputs.shape[1]))
        first, *others = (
            (weights[..., None, :] * inputs[:, None, None]).flatten(1, 3) @ inputs.mT
            for weights, inputs in zip(curvatures.split(size, -1), self.inputs.split(size, -1), strict=True)
        )
        return Terms(gradient, sum(others, first).unflatten(1, (*curvatures.shape[1:3], -1)))


def hessian_entries(inputs: int, outputs: int) -> int:
    """At most, for one client."""
    return (1 if outputs == 2 else outputs) * (inputs + 1) ** 2


def in_blocks(
    inputs: Tensor, targets: Tensor, sizes: NDArray[np.int64], outputs: int, counted: Tensor | None = None
) -> Iterator[Block]:
    """The clients' rows lie end to end. `counted` is [models, rows], and by default one model has all."""
    classifies, device = not targets.is_floating_point(), inputs.device
    columns = F.pad(inputs.reshape(len(inputs), -1), (0, 1), value=1)
    wanted = F.one_hot(targets, outputs) if classifies else targets.reshape(len(targets), outputs)
    counted = inputs.new_ones(1, len(inputs)) if counted is None else counted
    starts, lengths = np.cumsum(sizes) - sizes, np.ceil(np.log2(np.maximum(sizes, 32)))
    per_client = len(counted) * outputs * columns.shape[1]
    for length in np.unique(lengths[sizes > 0]):
        alike = np.flatnonzero((lengths == length) & (sizes > 0))
        size = max(1, BLOCK_ENTRIES // (per_client * max(columns.shape[1], int(sizes[alike].max()))))
        for clients in np.split(alike, range(size, len(alike), size)):
            within = np.arange(sizes[clients].max())
            rows = np.where(within < sizes[clients, None], starts[clients, None] + within, -1)
            positions = torch.from_numpy(rows).to(device)
            yield Block(
                torch.from_numpy(clients).to(device),
                positions,
                (columns[positions] * (positions >= 0)[..., None]).double().mT.contiguous(),
                wanted[positions].double().mT.contiguous()[:, None],
                (counted[:, positions] * (positions >= 0)).double().transpose(0, 1).contiguous()[:, :, None],
                classifies,
            )


def without_offsets(terms: Terms, offsets: Tensor, shrinkage: float) -> tuple[Terms, Terms]:
    """For clients that each add an offset u to the bias, at the cost (shrinkage/2)·u².

    With a the Hessian's last column, D = a_last + shrinkage and t = g_last + shrinkage·u, the shared weights
    have the terms g − a·t/D and H − a aᵀ/D. Those come first, and then t/D and a/D: a step δ of the shared
    weights goes with the step −t/D − δ·a/D of the offset.
    """
    column = terms.hessian[..., -1]
    curvature = column[..., -1:] + shrinkage
    own = Terms((terms.gradient[..., -1:] + shrinkage * offsets) / curvature, column / curvature)
    hessian = terms.hessian - column[..., None] * own.hessian[..., None, :]
    return Terms(terms.gradient - column * own.gradient, hessian), own


def penalised(terms: Terms, weights: Tensor, l2: float, l2_of_bias: float = 0.0) -> Terms:
    """With (l2/2)‖w‖² added to the loss."""
    factors = weights.new_full(weights.shape[-1:], l2)
    factors[-1] = l2_of_bias
    return Terms(terms.gradient + factors * weights, terms.hessian + factors.diag())


def newton_step(terms: Terms) -> Tensor:
    """−H⁻¹g, which is NaN where H is far from positive definite."""
    hessian, diagonal = terms.hessian.clone(), terms.hessian.diagonal(dim1=-2, dim2=-1)
    dampings = torch.full_like(diagonal[..., :1], DAMPINGS[0])
    for following in (*DAMPINGS[1:], torch.nan):
        hessian.diagonal(dim1=-2, dim2=-1).copy_(diagonal * (1 + dampings) + dampings**2)
        factor, failed = torch.linalg.cholesky_ex(hessian)
        if not failed.any():
            break
        dampings[failed > 0] = following
    step: Tensor = torch.cholesky_solve(-terms.gradient[..., None], factor)[..., 0]
    return centred(step.masked_fill(dampings.isnan(), torch.nan), terms)


def centred(weights: Tensor, terms: Terms) -> Tensor:
    """With more than two classes, less their mean, which changes no prediction and is slow to decay."""
    return weights - weights.mean(-2, keepdim=True) if terms.hessian.shape[-3] > 1 else weights


def with_offsets(weights: Tensor, offsets: Tensor) -> Tensor:
    """The weights, with [clients, models, outputs, 1] added to their biases."""
    return weights + F.pad(offsets, (weights.shape[-1] - 1, 0))
