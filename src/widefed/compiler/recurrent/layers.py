"""PyTorch's recurrent layers, expressed as dense layers around the operations of `ops.py`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from widefed.compiler.recurrent.cells import CELLS
from widefed.compiler.recurrent.ops import (
    for_one_client,
    recurrence,
    recurrence_backward,
    stacked_recurrence,
)
from widefed.compiler.torch_internals import has_saved_tensor_hooks, in_function_transform

NAMES = {getattr(torch, name): name for name in CELLS}


class WholeRecurrences(TorchFunctionMode):
    """Within this, each layer and direction of an LSTM, a GRU or an RNN calls `recurrence` once."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in NAMES and not kwargs and _is_plain(*args):
            return _layers(NAMES[func], *args)
        return func(*args, **(kwargs or {}))


def _is_plain(inputs: Tensor, initial: Any, parameters: Any, has_bias: Any, *_options: Any) -> bool:
    """The other cases are left to PyTorch, which unrolls them."""
    is_packed = not isinstance(has_bias, bool)
    if is_packed:
        return False
    is_projected = not isinstance(initial, Tensor) and initial[0].shape != initial[1].shape
    # Activation checkpointing repeats the layer in the backward pass, where no function mode is active.
    is_wrapped = has_saved_tensor_hooks() or in_function_transform()
    return not (is_projected or is_wrapped or torch.is_autocast_enabled(inputs.device.type))


def _layers(
    name: str,
    inputs: Tensor,
    initial: Tensor | Sequence[Tensor],
    parameters: Sequence[Tensor],
    has_bias: bool,
    layers: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, ...]:
    """The arguments and results are those of `torch.lstm`."""
    initial = [initial] if isinstance(initial, Tensor) else initial
    count = 4 if has_bias else 2
    sequence = inputs.transpose(0, 1).contiguous() if batch_first else inputs
    final: list[Sequence[Tensor]] = []
    for layer in range(layers):
        if layer and training and dropout:
            sequence = functional.dropout(sequence, dropout)
        directions = []
        for reverse in range(1 + bidirectional):
            position = len(final)
            w_ih, w_hh, b_ih, b_hh = (*parameters[position * count :][:count], None, None)[:4]
            assert w_ih is not None
            projected = functional.linear(sequence.flip(0) if reverse else sequence, w_ih, b_ih)
            outputs, *states = _recur(name, projected, w_hh, b_hh, *(each[position] for each in initial))
            directions.append(outputs.flip(0) if reverse else outputs)
            final.append(states)
        sequence = torch.cat(directions, 2) if bidirectional else directions[0]
    if not bidirectional:  # The model may write into its outputs, which must not reach the history.
        sequence = sequence.clone()
    return sequence.transpose(0, 1) if batch_first else sequence, *map(torch.stack, zip(*final, strict=True))


def _results(name: str, history: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """The hidden state after each step, and the final states."""
    return history[0][1:], *(each[-1] for each in history[: CELLS[name].states])


class _Recurrence(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, name: str, projected: Tensor, weights: Tensor, bias: Tensor | None, *initial: Tensor
    ) -> tuple[Tensor, ...]:
        history = recurrence(name, projected, weights, bias, initial)
        ctx.name = name
        ctx.save_for_backward(projected, weights, bias, *initial, *history)
        return _results(name, history)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        states, saved, wanted = CELLS[ctx.name].states, ctx.saved_tensors, ctx.needs_input_grad[1:]
        inputs, history = saved[: 3 + states], saved[3 + states :]
        if torch.is_grad_enabled():
            return None, *_differentiable_gradients(ctx.name, inputs, wanted, gradients)
        results = recurrence_backward(ctx.name, gradients[0], gradients[1:], inputs[1], history)
        of_u = results[-1].flatten(0, 1)
        of_weights = of_u.t().mm(history[0][:-1].flatten(0, 1)) if wanted[1] else None
        return None, results[states], of_weights, of_u.sum(0) if wanted[2] else None, *results[:states]


_recur: Any = _Recurrence.apply


def _differentiable_gradients(
    name: str, inputs: Sequence[Tensor], wanted: Sequence[bool], gradients: Sequence[Tensor]
) -> list[Tensor | None]:
    """For a loss that contains a gradient, the steps are unrolled so that autograd can follow them."""
    # Through aliases, an input that depends on another gets only its own partial derivative.
    inputs = [each.view_as(each) if needed else each for each, needed in zip(inputs, wanted, strict=True)]
    results = _results(name, for_one_client(stacked_recurrence)(name, *inputs[:3], inputs[3:]))
    sources = [each for each, needed in zip(inputs, wanted, strict=True) if needed]
    found = iter(torch.autograd.grad(results, sources, gradients, create_graph=True))
    return [next(found) if needed else None for needed in wanted]
