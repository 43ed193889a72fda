"""The equivalence check for kernels: each is held against PyTorch when it first meets a shape.

The comparison is of one operation, on seeded random numbers of the real type and layout. So its verdict
depends on shapes alone, and no rounding is magnified by a ReLU, an optimiser or a diverging client.
"""

import math
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor

from widefed.algorithms.optimizers import add_scaled
from widefed.compiler.failures import StepFailed
from widefed.compiler.fusions import gated_product, rectified_dense
from widefed.compiler.kernels import Rules
from widefed.compiler.precision import full_precision
from widefed.compiler.rules import RULES, rows_at
from widefed.compiler.torch_internals import tensors_in

aten = torch.ops.aten

# For these, BLAS, oneDNN and cuDNN choose their kernels by type and size.
LIBRARY_OPERATIONS = (
    *(aten.mm.default, aten.addmm.default, rectified_dense, gated_product),
    *(aten.convolution.default, aten.convolution_backward.default),
)
# Triton compiles a kernel again for an address that is not a multiple of this.
ALIGNMENT = 16


def checked_kernels(kernels: Rules) -> Rules:
    """widefed's kernels, raising `StepFailed` where one is wrong."""
    return {op: _checked(op, rule, own=True) for op, rule in kernels.items()}


def checked_general_rules() -> Rules:
    return RULES | {op: _checked(op, RULES[op], own=False) for op in LIBRARY_OPERATIONS}


def _checked(op: Any, rule: Callable[..., Any], own: bool) -> Callable[..., Any]:
    passed: set[Hashable] = set()

    def apply(*args: Any, **kwargs: Any) -> Any:
        result = rule(*args, **kwargs)
        if result is NotImplemented:
            return result
        # Some of the CPU's kernels take a large product only if each thread has a client.
        threads = torch.get_num_threads() if own and args[0].is_cpu else 1
        count = len(args[1] if op is rows_at else args[0])
        clients = max(min(count, 2), threads if count >= threads else 1)
        case = clients, _mapped(args, _layout if own else _shape)
        if case not in passed:
            with full_precision(args[0].device):
                pairs = _both_ways(op, rule, args, kwargs, clients)
                if not all(_agree(*pair, exact=own and args[0].is_cpu) for pair in pairs):
                    shapes = " and ".join(str(list(each.shape[1:])) for each in tensors_in(args)[:2])
                    raise StepFailed(f"{op.__name__.split('.')[0]} did not match PyTorch for shapes {shapes}")
            passed.add(case)
        return result

    return apply


def _mapped(value: Any, function: Callable[[Tensor], Any]) -> Any:
    """`function` of each tensor among some arguments. Lists become tuples, so the result can be a key."""
    if isinstance(value, Tensor):
        return function(value)
    if not isinstance(value, list | tuple):
        return value
    return getattr(value, "_make", tuple)(_mapped(item, function) for item in value)


def _shape(stack: Tensor) -> Hashable:
    return stack.dtype, stack.shape[1:]


def _layout(stack: Tensor) -> Hashable:
    return _shape(stack), stack.stride(), stack.is_cuda and stack.data_ptr() % ALIGNMENT


def _both_ways(
    op: Any, rule: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], clients: int
) -> Iterator[tuple[Tensor, Tensor, int]]:
    """The rule's results beside PyTorch's, each with about the number of terms in one of its sums."""
    if op is rows_at:
        yield rule(*args), rows_at(*args), 0
        return
    generator = torch.Generator(args[0].device).manual_seed(0)
    made = _mapped(args, lambda stack: _random_like(stack[:clients], generator))
    largest = max(stack[0].numel() for stack in tensors_in(made))
    if op is add_scaled:
        expected = made[0].clone()
        add_scaled(expected, *made[1:])
        rule(*made)
        yield made[0], expected, 1
        return
    results = rule(*made, **kwargs)
    for client in {0, clients - 1}:
        alone = op(*_of_client(made, client), **kwargs)
        for ours, theirs in zip(_as_tuple(results), _as_tuple(alone), strict=True):
            if ours is not None:  # A gradient that was not asked for.
                yield ours[client], theirs, max(1, largest // max(1, theirs.numel()))


def _of_client(args: Any, client: int) -> Any:
    return _mapped(args, lambda stack: stack[client].contiguous())


def _as_tuple(results: Any) -> tuple[Any, ...]:
    return (results,) if isinstance(results, Tensor) else tuple(results)


def _random_like(stack: Tensor, generator: torch.Generator) -> Tensor:
    """With the same strides and alignment. Labels and indices are kept, because they must be in range."""
    if not stack.is_floating_point() or not stack.numel():
        return stack
    offset = stack.data_ptr() % ALIGNMENT // stack.itemsize
    reach = sum((size - 1) * stride for size, stride in zip(stack.shape, stack.stride(), strict=True))
    numbers = stack.new_empty(offset + reach + 1).uniform_(-1, 1, generator=generator)
    return numbers.as_strided(stack.shape, stack.stride(), offset)


def _agree(ours: Tensor, theirs: Tensor, terms: int, exact: bool) -> bool:
    """Unless `exact`, the libraries may use Winograd's method or an FFT, which round far more."""
    if ours.shape != theirs.shape:
        return False
    if not terms or not theirs.is_floating_point():
        return bool(torch.isclose(ours, theirs, 0, 0, equal_nan=True).all())
    absent = theirs.isnan() & ours.isnan()  # The loss of a batch whose labels are all ignored.
    error, size = (each.masked_fill(absent, 0).norm() for each in (ours - theirs, theirs))
    eps, spread = torch.finfo(theirs.dtype).eps, math.sqrt(terms)
    tolerance = eps * (200 + 8 * spread) + (0 if exact else 3 * math.sqrt(eps))
    # `spread` is the usual size of a sum, which stands in for one that cancels by chance.
    return bool(error <= tolerance * (size + spread))
