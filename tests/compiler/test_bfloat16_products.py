"""Products in bfloat16, against PyTorch's in float64."""

import numpy as np
import pytest
import torch
from compiled import Compiled, needs_a_target, random, with_gradients, with_vectors_of
from torch.nn import functional as F

from widefed.compiler.cpu.arena import Arenas
from widefed.compiler.cpu.assembly import Assembly, Vector, repeated
from widefed.compiler.cpu.executable import Executable
from widefed.compiler.cpu.targets import AVX512_BF16, native_target
from widefed.compiler.cpu.threads import run_jobs
from widefed.compiler.ir.program import Program
from widefed.compiler.lowering.bfloat16 import PAIRS, pair

pytestmark = needs_a_target

ROUNDING = 2.0**-9


def on_bits(code, op, bits, number):
    other = number if isinstance(number, Vector) else repeated(number, torch.int32, bits.width)
    return bits._replace(name=code.value(f"{op} {bits}, {other.name}"))


def cast(code, op, vector, element):
    return Vector(code.value(f"{op} {vector} to <{vector.width} x {element}>"), element, vector.width)


def cvtne2ps2bf16(code, high, low):
    """Finite numbers, rounded to the nearest and on a tie to the even one."""
    bits = cast(code, "bitcast", code.shuffle(low, high, range(2 * low.width)), "i32")
    is_odd = on_bits(code, "and", on_bits(code, "lshr", bits, 16), 1)
    raised = on_bits(code, "add", on_bits(code, "add", bits, 0x7FFF), is_odd)
    return cast(code, "trunc", on_bits(code, "lshr", raised, 16), "i16").name


def dpbf16ps(code, total, *factors):
    for op, number in (("and", -1 << 16), ("shl", 16)):  # The upper halves, and then the lower ones.
        left, right = (cast(code, "bitcast", on_bits(code, op, x, number), "float") for x in factors)
        product = code.value(f"fmul {left}, {right.name}")
        total = total._replace(name=code.value(f"fadd {total}, {product}"))
    return total.name


@pytest.fixture(autouse=True)
def emulated_instructions(monkeypatch):
    """A processor without AVX-512 BF16 gets its two instructions as plain arithmetic."""
    call, emulations = Assembly.call, {"cvtne2ps2bf16": cvtne2ps2bf16, "dpbf16ps": dpbf16ps}

    def emulating(code, result, function, *arguments):
        if function.startswith("llvm.x86.avx512bf16."):
            return emulations[function.split(".")[3]](code, *arguments)
        return call(code, result, function, *arguments)

    if native_target() != AVX512_BF16:
        monkeypatch.setattr(Assembly, "call", emulating)


@pytest.mark.parametrize("size", [1, 2, 3, 8, 37])
def test_pairs_have_the_bits_of_pytorch_in_vectors_of_every_width(size):
    target, program = with_vectors_of(AVX512_BF16), Program(16, uses_bfloat16=True)
    first, second = random(2, 1, size).float()
    stacks = first, second, torch.zeros(1, size, dtype=PAIRS)
    *halves, result = map(program.argument, stacks)
    program.write((result, pair(*halves)))
    executable = Executable(program, program.empty([1], torch.int64), target)
    run_jobs(executable.jobs(stacks, Arenas(), {0: np.zeros((1, 1), np.int64)}))
    assert torch.equal(stacks[2].view(torch.bfloat16), torch.stack([first, second], 2).flatten(1).bfloat16())


def errors(function, *inputs):
    """Of the result and of each gradient, relative to its norm."""
    function, single = with_gradients(function), [each.float() for each in inputs]
    ours = Compiled(function, single, with_vectors_of(AVX512_BF16), uses_bfloat16=True)(*single)
    return [
        ((own - exact).norm() / exact.norm()).item()
        for own, exact in zip(ours, function(*inputs), strict=True)
    ]


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (F.linear, [(50, 70), (34, 70)]),
        (torch.bmm, [(2, 32, 36), (2, 36, 40)]),
        (lambda x, w: F.conv2d(x, w, stride=2, padding=1), [(4, 32, 9, 9), (48, 32, 3, 3)]),
        (lambda x, w: F.conv1d(x, w, padding=2), [(2, 34, 21), (32, 34, 5)]),
    ],
)
def test_the_error_is_that_of_rounding_both_factors(function, shapes):
    assert all(
        0.5 * ROUNDING < error < 1.5 * ROUNDING for error in errors(function, *(random(*s) for s in shapes))
    )


@pytest.mark.parametrize(
    "shapes",
    [[(4, 32, 16, 16), (32, 32, 3, 3)], [(16, 64, 4, 4), (64, 64, 3, 3)], [(4, 32, 14, 14), (64, 32, 5, 5)]],
)
def test_winograd_has_the_error_that_the_manual_states(shapes):
    found = errors(lambda x, w: F.conv2d(x, w, padding=1), *(random(*shape) for shape in shapes))
    assert all(ROUNDING < error < 0.015 for error in found)


def test_small_products_keep_full_precision():
    assert max(errors(F.linear, random(10, 70), random(20, 70))) < 1e-6
