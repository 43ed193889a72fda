"""Batching rules for layers whose weights all clients share. The stack is then one large batch.

A rule takes the operation's arguments as they are, so only the activations have a client axis.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from widefed.compiler.products import matrix_product
from widefed.compiler.rules import Rule
from widefed.compiler.torch_internals import aten


class FrozenRule(NamedTuple):
    weight: int  # The weight's position among the arguments.
    activations: tuple[int, ...]  # The rule applies if exactly these have a client axis.
    run: Rule


def _merged(stack: Tensor) -> Tensor:
    batch = stack.flatten(0, 1)
    return batch.contiguous(memory_format=torch.channels_last) if batch.ndim == 4 else batch


def _split(batch: Tensor, like: Tensor) -> Tensor:
    return torch.unflatten(batch, 0, like.shape[:2])


def _matmul(inputs: Tensor, weights: Tensor) -> Tensor:
    return _split(matrix_product(_merged(inputs)[None], weights[None])[0], inputs)


def _addmm(bias: Tensor, inputs: Tensor, weights: Tensor) -> Tensor:
    return _matmul(inputs, weights).add_(bias)


def _embedding(table: Tensor, indices: Tensor, *options: Any) -> Any:
    return aten.embedding.default(table, indices, *options)


def _convolution(images: Tensor, *others: Any) -> Tensor:
    return _split(aten.convolution.default(_merged(images), *others), images)


def _convolution_backward(gradient: Tensor, images: Tensor, *others: Any) -> Any:
    wanted: Sequence[bool] = others[-1]
    if any(wanted[1:]):
        return NotImplemented
    image_grad, _, _ = aten.convolution_backward.default(_merged(gradient), _merged(images), *others)
    return _split(image_grad, images), None, None


def _batch_norm(inputs: Tensor, *others: Any) -> Any:
    *_, training, _momentum, _eps = others
    if training:
        return NotImplemented
    output, *saved = aten.native_batch_norm.default(_merged(inputs), *others)
    return _split(output, inputs), *(each.expand(len(inputs), *each.shape) for each in saved)


FROZEN_RULES: dict[Any, FrozenRule] = {
    aten.embedding.default: FrozenRule(0, (1,), _embedding),
    aten.mm.default: FrozenRule(1, (0,), _matmul),
    aten.addmm.default: FrozenRule(2, (1,), _addmm),
    aten.convolution.default: FrozenRule(1, (0,), _convolution),
    aten.convolution_backward.default: FrozenRule(2, (0, 1), _convolution_backward),
    aten.native_batch_norm.default: FrozenRule(3, (0,), _batch_norm),
}
