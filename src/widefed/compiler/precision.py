"""Holding float32 arithmetic to full precision, whatever the process has asked of TF32 or bfloat16.

PyTorch keeps these settings twice: as `fp32_precision`, and as `allow_tf32` and the matmul precision. Reading
the older ones raises while the two disagree, and `cudnn.flags` reads them, so both are set here.
`cudnn.flags` itself cannot be used to set them, because it resets every flag that it is not given.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

cudnn: Any = torch.backends.cudnn
mkldnn: Any = torch.backends.mkldnn


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Use IEEE float32 in matrix products, convolutions and recurrent layers."""
    layers = cudnn_without_tf32() if device.type == "cuda" else _ieee(mkldnn.conv, mkldnn.rnn)
    with _ieee(torch.backends.cuda.matmul, mkldnn.matmul), ExitStack() as undo:
        undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("highest")
        with layers:
            yield


@contextmanager
def cudnn_without_tf32() -> Iterator[None]:
    # Turning `allow_tf32` off makes the layers inherit from `cudnn.fp32_precision`.
    with _ieee(cudnn.conv, cudnn.rnn, cudnn):
        try:
            allowed = cudnn.allow_tf32
        except RuntimeError:  # It disagrees with the layers, which are now without TF32.
            allowed = True
        cudnn.allow_tf32 = False
        try:
            yield
        finally:
            cudnn.allow_tf32 = allowed


@contextmanager
def _ieee(*groups: Any) -> Iterator[None]:
    """Give each group of settings before the group that it inherits from."""
    before = [group.fp32_precision for group in groups]
    try:
        for group in groups:
            group.fp32_precision = "ieee"
        yield
    finally:
        for group, precision in reversed(list(zip(groups, before, strict=True))):
            # A value that was inherited should stay inherited, so try that first.
            group.fp32_precision = "none"
            if group.fp32_precision != precision:
                group.fp32_precision = precision
