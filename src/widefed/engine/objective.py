"""A model's loss as a function of flat weights, for many pairs of weights and rows at once.

It is what training descends without its chance: dropout is off, and BatchNorm takes each batch's own
statistics.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.modules.batchnorm import _BatchNorm

from widefed.algorithms.optimizers import SGD
from widefed.data.federation import Examples, Indices
from widefed.engine.footprint import measure_footprint
from widefed.engine.internals import overridden, quiet_vmap
from widefed.engine.learner import Learner, ModelState

# For the weights, gradients and activations of the pairs that are taken together.
BYTES_AT_ONCE = 128 << 20


class Objective:
    """mean loss + (weight_decay/2)‖w‖², on rows of `data`."""

    def __init__(self, learner: Learner, model: ModelState, data: Examples, weight_decay: float) -> None:
        # A copy, because a functional call can leave a module that reuses a submodule changed.
        self._learner = own = Learner(learner.export(model), learner.loss)
        self._data, self._decay, self._stacks = data, weight_decay, True
        self.footprint = measure_footprint(own, data, SGD())
        self._buffers = {name: buffer.clone() for name, buffer in model.buffers.items()}
        self._names = [name for name, each in own.module.named_parameters() if each.requires_grad]
        training = {id(layer) for layer in own.module.train().modules() if layer.training}
        for layer in own.module.eval().modules():
            if isinstance(layer, _BatchNorm) and id(layer) in training:
                layer.train()
        self.examples_differentiated = 0  # A product with the Hessian counts twice.

    def losses(self, points: Tensor, batches: Sequence[Indices]) -> Tensor:
        """For each batch, at its row of `points`, or at the one point."""
        result = points.new_empty(len(batches))
        with torch.no_grad():
            for positions, weights, rows in self._groups(points, batches):
                result[positions] = self._losses(weights, rows)
        return result

    def gradients(
        self, point: Tensor, batches: Sequence[Indices]
    ) -> Iterator[tuple[Indices, Tensor, Tensor]]:
        """Some batches' positions at a time, with their losses and gradients at `point`."""
        for positions, weights, rows in self._groups(point, batches):
            losses, gradients = self._differentiate(weights.detach().requires_grad_(), rows)
            yield positions, losses.detach(), gradients

    def hessian_products(self, point: Tensor, batches: Sequence[Indices]) -> Callable[[Tensor], Tensor]:
        """The function that multiplies each batch's Hessian at `point` with its row of a stack of vectors."""
        groups = []
        for positions, weights, rows in self._groups(point, batches):
            weights = weights.detach().requires_grad_()
            groups.append((positions, weights, rows, self._differentiate(weights, rows, again=True)[1]))

        def multiply(vectors: Tensor) -> Tensor:
            products = torch.empty_like(vectors)
            for positions, weights, rows, gradients in groups:
                products[positions] = self._product(weights, rows, gradients, vectors[positions])
            return products

        return multiply

    @cached_property
    def is_mean_over_rows(self) -> bool:
        """Whether each row has a loss of its own. BatchNorm and class weights tie a batch's rows together."""
        weights = self._learner.state().weights
        shake = torch.randn(weights.shape, generator=torch.Generator().manual_seed(0)).to(weights)
        rows = self._data.rows[np.linspace(0, len(self._data) - 1, 12).astype(np.int64)]
        try:
            together, *apart = self.losses(weights + 0.05 * shake, [rows, *rows[:, None]]).tolist()
        except (RuntimeError, ValueError, IndexError):  # The model cannot take a batch of one.
            return False
        return bool(np.isclose(together, np.mean(apart), rtol=1e-5, atol=1e-7))

    def _product(self, weights: Tensor, rows: Indices, gradients: Tensor, vectors: Tensor) -> Tensor:
        if self._differentiates_twice:
            self.examples_differentiated += 2 * rows.size
            if not gradients.requires_grad:  # The loss is linear.
                return torch.zeros_like(vectors)
            return torch.autograd.grad(
                gradients, weights, vectors, retain_graph=True, materialize_grads=True
            )[0]
        size = vectors.norm(dim=1, keepdim=True).clamp(min=1e-30)
        step = (
            torch.finfo(vectors.dtype).eps ** (1 / 3)
            * weights.detach().norm(dim=1, keepdim=True).clamp(min=1)
            / size
        )
        ahead, behind = (
            self._differentiate((weights.detach() + sign * step * vectors).requires_grad_(), rows)[1]
            for sign in (1, -1)
        )
        return torch.div(ahead - behind, 2 * step)

    @cached_property
    def _differentiates_twice(self) -> bool:
        """An operation that does not, either raises or is silently left out. Differences serve then."""
        weights = self._learner.state().weights[None].requires_grad_()
        rows = self._data.rows[np.arange(2) % len(self._data)][None]
        gradients = self._differentiate(weights, rows, again=True)[1]
        try:
            if gradients.requires_grad:
                gradients.sum().backward()
        except RuntimeError:
            return False
        return True

    def _differentiate(self, weights: Tensor, rows: Indices, again: bool = False) -> tuple[Tensor, Tensor]:
        self.examples_differentiated += rows.size
        with torch.enable_grad():
            losses = self._losses(weights, rows)
            return losses, torch.autograd.grad(losses.sum(), weights, create_graph=again)[0]

    def _groups(
        self, points: Tensor, batches: Sequence[Indices]
    ) -> Iterator[tuple[Indices, Tensor, Indices]]:
        """Batches of one size, as many as fit: their positions, their weights, and their rows as a matrix."""
        sizes = np.array([len(rows) for rows in batches])
        for size in np.unique(sizes).tolist():
            alike = np.flatnonzero(sizes == size)
            most = max(1, BYTES_AT_ONCE // (3 * self.footprint.weights + size * self.footprint.per_example))
            for first in range(0, len(alike), most):
                positions = alike[first : first + most]
                weights = points[positions] if points.ndim == 2 else points.expand(len(positions), -1)
                yield positions, weights, np.stack([batches[position] for position in positions])

    def _losses(self, weights: Tensor, rows: Indices) -> Tensor:
        batch = [torch.unflatten(tensor, 0, rows.shape) for tensor in self._data.take(rows.ravel())]
        buffers = [buffer.expand(len(rows), *buffer.shape).clone() for buffer in self._buffers.values()]
        with _general_kernels():
            if self._stacks and len(rows) > 1:
                try:
                    with quiet_vmap():
                        stacked: Tensor = torch.vmap(self._loss, randomness="same")(weights, *batch, *buffers)
                    return stacked
                except (MemoryError, torch.OutOfMemoryError):
                    raise
                except Exception:  # The model branches on its data, or has an operation that does not stack.
                    self._stacks = False
            return torch.stack(
                [
                    self._loss(*(each.clone() for each in one))
                    for one in zip(weights, *batch, *buffers, strict=True)
                ]
            )

    def _loss(self, weights: Tensor, inputs: Tensor, targets: Tensor, *buffers: Tensor) -> Tensor:
        learner = self._learner
        tensors = dict(
            zip((*self._names, *self._buffers), (*learner.unflatten(weights), *buffers), strict=True)
        )
        loss = learner.loss(torch.func.functional_call(learner.module, tensors, (inputs,)), targets).reshape(
            ()
        )
        return loss + self._decay / 2 * weights.square().sum() if self._decay else loss


@contextmanager
def _general_kernels() -> Iterator[None]:
    """Fused attention and cuDNN's recurrent layers have no second derivative."""
    with (
        warnings.catch_warnings(action="ignore"),
        sdpa_kernel(SDPBackend.MATH),
        overridden(torch.backends.cudnn, enabled=False),
    ):
        yield
