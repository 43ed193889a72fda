"""Stacked matrix products, through whichever of PyTorch's libraries suits their shape."""

import torch
from torch import Tensor

# BLAS repacks the right-hand matrix at every call, and MKL leaves AVX-512 unused on AMD processors.
# oneDNN does neither, but takes one matrix a call, so it wins only from this many multiplications.
SMALLEST_FOR_ONEDNN = 4_000_000
HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"


def matrix_product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """left @ right + bias, for stacks of matrices. `bias` has three axes, and broadcasts."""
    _, rows, inner = left.shape
    large = rows * inner * right.shape[2] >= SMALLEST_FOR_ONEDNN and min(right.shape[1:]) >= 64
    if large and HAS_ONEDNN and left.is_cpu and left.dtype == torch.float32 and _is_dense(right):
        linear = torch.ops.mkldnn._linear_pointwise.default
        products = [
            linear(a, b.T, None, "none", [], "") for a, b in zip(left.contiguous(), right, strict=True)
        ]
        result: Tensor = products[0][None] if len(products) == 1 else torch.stack(products)
        return result if bias is None else result.add_(bias)
    return torch.bmm(left, right) if bias is None else torch.baddbmm(bias, left, right)


def _is_dense(stack: Tensor) -> bool:
    """oneDNN is slow on a matrix that is contiguous in neither order."""
    return stack[0].is_contiguous() or stack[0].T.is_contiguous()
