"""oneDNN's fused LSTM layer as one operation of a graph. If it is wide, that beats unrolled steps."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from widefed.compiler.torch_internals import aten

SMALLEST_FUSED_WIDTH = 128
FORWARD, BACKWARD = aten.mkldnn_rnn_layer.default, aten.mkldnn_rnn_layer_backward.default
# The layer keeps what its backward pass needs only while gradients are enabled.
forward_for_training = torch.enable_grad()(partial(FORWARD))


def has_fused_lstm(module: nn.Module) -> bool:
    """PyTorch fuses an LSTM on the CPU only in float32, and without a projection."""
    layers = (each for each in module.modules() if isinstance(each, nn.LSTM) and not each.proj_size)
    return torch.backends.mkldnn.is_available() and any(
        each.hidden_size >= SMALLEST_FUSED_WIDTH and weight.is_cpu and weight.dtype == torch.float32
        for each in layers
        for weight in each.parameters()
    )


def _each_client(op: Any, *args: Any) -> list[list[Tensor]]:
    """Each result, for each client. A stack, or a list of workspaces, has an entry for each client."""

    def own(value: Any, client: int) -> Any:
        is_stack = isinstance(value, Tensor | _Workspaces)
        return value[client].contiguous() if is_stack else value

    results = [op(*(own(each, client) for each in args)) for client in range(len(args[0]))]
    return [list(each) for each in zip(*results, strict=True)]


class _Workspaces(list[Tensor]):
    """They are large, and only the backward pass reads them, so they are not copied into a stack."""


def _forward(*args: Any) -> tuple[Any, ...]:
    *results, workspaces = _each_client(forward_for_training, *args)
    return *map(torch.stack, results), _Workspaces(workspaces)


def _backward(*args: Any) -> tuple[Tensor, ...]:
    return tuple(map(torch.stack, _each_client(BACKWARD, *args)))


RECURRENT_RULES = {FORWARD: _forward, BACKWARD: _backward}
