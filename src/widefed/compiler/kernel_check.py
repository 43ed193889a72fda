"""The equivalence check for kernels: each is compared with PyTorch when it first meets a shape.

The comparison is of one operation, on seeded random numbers of the real type and layout. So the result
depends on shapes alone, and no rounding is magnified by a ReLU, an optimiser or a diverging client.
"""

import math
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch import Tensor

from widefed.algorithms.optimizers import add_scaled
from widefed.compiler.failures import StepFailed
from widefed.compiler.ops import linear_relu, matmul_relu_backward
from widefed.compiler.precision import full_precision
from widefed.compiler.rules import RULES, Rule, Rules, gather_rows
from widefed.compiler.torch_internals import aten, leaves_in, map_tensors, tensors_in

# For these, BLAS, oneDNN and cuDNN choose their kernels by type and size.
LIBRARY_OPERATIONS = (
    *(aten.mm.default, aten.addmm.default, linear_relu, matmul_relu_backward),
    *(aten.convolution.default, aten.convolution_backward.default),
)
# Triton compiles a kernel again for an address that is not a multiple of this.
ALIGNMENT = 16


def checked_kernels(kernels: Rules) -> Rules:
    """The same rules, each of which raises `StepFailed` if its kernel is wrong."""
    return {op: _checked(op, rule, own=True) for op, rule in kernels.items()}


def checked_general_rules() -> Rules:
    return RULES | {op: _checked(op, RULES[op], own=False) for op in LIBRARY_OPERATIONS}


def _checked(op: Any, rule: Rule, own: bool) -> Rule:
    passed: set[Hashable] = set()

    def apply(*args: Any, **kwargs: Any) -> Any:
        result = rule(*args, **kwargs)
        if result is NotImplemented:
            return result
        # Some of the CPU's kernels take a large product only if each thread has a client.
        threads = torch.get_num_threads() if own and args[0].is_cpu else 1
        count = len(args[1] if op is gather_rows else args[0])
        clients = max(min(count, 2), threads if count >= threads else 1)
        case = clients, map_tensors(_layout if own else _shape, args)
        if case not in passed:
            with full_precision(args[0].device):
                pairs = _result_pairs(op, rule, args, kwargs, clients)
                if not all(_agree(*pair, exact=own and args[0].is_cpu) for pair in pairs):
                    shapes = " and ".join(str(list(each.shape[1:])) for each in tensors_in(args)[:2])
                    raise StepFailed(f"{op.__name__.split('.')[0]} did not match PyTorch for shapes {shapes}")
            passed.add(case)
        return result

    return apply


def _shape(stack: Tensor) -> Hashable:
    return stack.dtype, stack.shape[1:]


def _layout(stack: Tensor) -> Hashable:
    return _shape(stack), stack.stride(), stack.is_cuda and stack.data_ptr() % ALIGNMENT


def _result_pairs(
    op: Any, rule: Rule, args: tuple[Any, ...], kwargs: dict[str, Any], clients: int
) -> Iterator[tuple[Tensor, Tensor, int]]:
    """The rule's results beside PyTorch's, each with about the number of terms in one of its sums."""
    if op is gather_rows:
        yield rule(*args), gather_rows(*args), 0
        return
    generator = torch.Generator(args[0].device).manual_seed(0)
    inputs = map_tensors(lambda stack: _random_like(stack[:clients], generator), args)
    largest = max(stack[0].numel() for stack in tensors_in(inputs))
    if op is add_scaled:
        expected = inputs[0].clone()
        add_scaled(expected, *inputs[1:])
        rule(*inputs)
        yield inputs[0], expected, 1
        return
    results = rule(*inputs, **kwargs)
    for client in {0, clients - 1}:
        expected_results = op(*_of_client(inputs, client), **kwargs)
        for ours, theirs in zip(leaves_in(results), leaves_in(expected_results), strict=True):
            if ours is not None:  # A gradient that was not asked for.
                yield ours[client], theirs, max(1, largest // max(1, theirs.numel()))


def _of_client(args: Any, client: int) -> Any:
    return map_tensors(lambda stack: stack[client].contiguous(), args)


def _random_like(stack: Tensor, generator: torch.Generator) -> Tensor:
    """Random values with the same strides and alignment. Integers are kept, because they must be in range."""
    if not stack.is_floating_point() or not stack.numel():
        return stack
    offset = stack.data_ptr() % ALIGNMENT // stack.itemsize
    extent = sum((size - 1) * stride for size, stride in zip(stack.shape, stack.stride(), strict=True))
    numbers = stack.new_empty(offset + extent + 1).uniform_(-1, 1, generator=generator)
    return numbers.as_strided(stack.shape, stack.stride(), offset)


def _agree(ours: Tensor, theirs: Tensor, terms: int, exact: bool) -> bool:
    """Unless `exact`, allow for Winograd's method or an FFT, which have far larger rounding errors."""
    if ours.shape != theirs.shape:
        return False
    if not terms or not theirs.is_floating_point():
        return bool(torch.isclose(ours, theirs, 0, 0, equal_nan=True).all())
    both_nan = theirs.isnan() & ours.isnan()  # The loss of a batch whose labels are all ignored.
    error, size = (each.masked_fill(both_nan, 0).norm() for each in (ours - theirs, theirs))
    eps = torch.finfo(theirs.dtype).eps
    typical_sum = math.sqrt(terms)  # It stands in for the size of a sum that cancels by chance.
    tolerance = eps * (200 + 8 * typical_sum) + (0 if exact else 3 * math.sqrt(eps))
    return bool(error <= tolerance * (size + typical_sum))
