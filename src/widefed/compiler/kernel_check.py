"""The equivalence check for kernels: each is compared with PyTorch when it first meets a shape.

The comparison is of one operation, or of one fused run of them, on seeded random numbers of the real type
and layout. So no rounding is magnified by many layers, by many steps or by a diverging client.
"""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from widefed.algorithms.optimizers import add_scaled
from widefed.compiler.draws import constant_draws
from widefed.compiler.failures import StepFailed
from widefed.compiler.ops import linear_relu, matmul_relu_backward
from widefed.compiler.precision import full_precision
from widefed.compiler.rules import RULES, Rule, Rules, gather_rows
from widefed.compiler.torch_internals import Intercept, aten, leaves_in, map_tensors, tensors_in
from widefed.randomness import fork_global_rngs

# For these, BLAS, oneDNN and cuDNN choose their kernels by type and size.
LIBRARY_OPERATIONS = (
    *(aten.mm.default, aten.addmm.default, linear_relu, matmul_relu_backward),
    *(aten.convolution.default, aten.convolution_backward.default),
)
# Triton compiles a kernel again for an address that is not a multiple of this.
ALIGNMENT = 16
# After other operations, a ReLU or a maximum can round the other way, so a mismatch is tried on new numbers.
ATTEMPTS = 3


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
        case = clients, map_tensors(layout_of if own else _shape, args)
        if case not in passed:
            with full_precision(args[0].device):
                pairs = _result_pairs(op, rule, args, kwargs, clients)
                if not all(_agree(*pair, exact=own and args[0].is_cpu) for pair in pairs):
                    shapes = " and ".join(str(list(each.shape[1:])) for each in tensors_in(args)[:2])
                    raise StepFailed(f"{op.__name__.split('.')[0]} did not match PyTorch for shapes {shapes}")
            passed.add(case)
        return result

    return apply


def require_same_results(
    name: str,
    ours: Callable[[list[Tensor]], Sequence[Tensor] | None],
    theirs: Callable[[list[Tensor]], Sequence[Tensor]],
    stacks: Sequence[Tensor],
) -> None:
    """Raise `StepFailed` unless two functions of stacks like these return and write the same numbers.

    `ours` returns None if an index is out of range. That shows nothing, and PyTorch would assert on it.
    """
    device = stacks[0].device

    def inputs(seed: int) -> list[Tensor]:
        generator = torch.Generator(device).manual_seed(seed)
        return [_random_like(stack[:2], generator, keeps_signs=True) for stack in stacks]

    def matches(seed: int) -> bool:
        given, copies = inputs(seed), inputs(seed)
        if (results := ours(given)) is None:
            return True
        with fork_global_rngs(device), constant_draws(), Intercept(_zeros_for_empty), full_precision(device):
            expected = theirs(copies)
        largest = max(stack[0].numel() for stack in (*given, *expected))
        return all(
            _agree_where_finite(*pair, largest // pair[1][0].numel())
            for pair in zip(results, expected, strict=True)
        ) and all(
            _agree_where_finite(*pair, 1) for pair in zip(given, copies, strict=True) if pair[1].numel()
        )

    if not any(map(matches, range(ATTEMPTS))):
        raise StepFailed(f"{name} did not match PyTorch for shape {list(stacks[0].shape[1:])}")


def _zeros_for_empty(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The lowering rules give zeros where PyTorch leaves memory as it finds it."""
    result = op(*args, **kwargs)
    return result.zero_() if "empty" in op.__name__ else result


def _agree_where_finite(ours: Tensor, theirs: Tensor, terms: int) -> bool:
    """Integers are compared as real numbers, because they may follow from comparisons of rounded ones."""
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        return False
    if not theirs.is_floating_point():
        return _agree(ours.float(), theirs.float(), 1, exact=False)
    # Random numbers may lie outside a function's domain. An infinity, as in a mask, must be the same.
    skipped = theirs.isnan() | (theirs.isinf() & (ours == theirs))
    return _agree(ours.masked_fill(skipped, 0), theirs.masked_fill(skipped, 0), terms, exact=False)


def _shape(stack: Tensor) -> Hashable:
    return stack.dtype, stack.shape[1:]


def layout_of(stack: Tensor) -> Hashable:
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


def _random_like(stack: Tensor, generator: torch.Generator, keeps_signs: bool = False) -> Tensor:
    """Random values with the same strides and alignment. Integers are kept, because they must be in range.

    With its signs kept, a variance stays positive and a ReLU's result keeps its zeros, unless all are zeros.
    """
    if not stack.is_floating_point() or not stack.numel():
        return stack
    offset = stack.data_ptr() % ALIGNMENT // stack.itemsize
    extent = sum((size - 1) * stride for size, stride in zip(stack.shape, stack.stride(), strict=True))
    numbers = stack.new_empty(offset + extent + 1).uniform_(-1, 1, generator=generator)
    if keeps_signs:
        signs = stack.as_strided([extent + 1], [1]).nan_to_num(1).sign() if stack.any() else 1
        numbers[offset:].abs_().mul_(0.75).add_(0.25).mul_(signs)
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
    return bool(error.isfinite() & (error <= tolerance * (size + typical_sum)))
