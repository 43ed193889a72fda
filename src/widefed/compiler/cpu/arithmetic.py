"""The instructions for each of the IR's elementwise operations."""

import functools
import math
from collections.abc import Sequence

import torch

from widefed.compiler.cpu.assembly import ELEMENTS, Assembly, Vector, repeated
from widefed.compiler.cpu.functions import IN_FLOAT32
from widefed.compiler.cpu.schedule import NARROWEST_SUM
from widefed.compiler.ir.expressions import Expr, nodes_of
from widefed.compiler.ir.values import Value

# `contract` lets LLVM fuse a multiplication with the addition after it.
ON_REALS = {
    **{op: f"f{op} contract" for op in ("add", "sub", "mul")},
    **{"div": "fdiv", "lt": "fcmp olt", "le": "fcmp ole", "eq": "fcmp oeq", "ne": "fcmp une"},
}
ON_INTEGERS = {
    "div": "sdiv",
    "shr": "lshr",
    "lt": "icmp slt",
    "le": "icmp sle",
    "eq": "icmp eq",
    "ne": "icmp ne",
}
ON_UNSIGNED = ON_INTEGERS | {"div": "udiv", "lt": "icmp ult", "le": "icmp ule"}
ON_FLAGS = ON_UNSIGNED | {"add": "or", "mul": "and"}
INTRINSICS = {"abs": "fabs", "sqrt": "sqrt", "floor": "floor"}
UNSIGNED = (torch.uint8, torch.bool)

_remembered = functools.lru_cache(maxsize=4096)(repeated)


def constant(number: float, dtype: torch.dtype, width: int) -> Vector:
    """The cache would take −0 for 0, and so make a kernel depend on those before it."""
    return (repeated if not number and math.copysign(1, number) < 0 else _remembered)(number, dtype, width)


def emit(code: Assembly, node: Expr, args: Sequence[Vector]) -> Vector:
    """The node's result, from those of its arguments."""
    op, given, first = node.op, node.args[-1].dtype, args[0]
    like = Vector("", ELEMENTS[node.dtype], first.width)
    if op in IN_FLOAT32 and given == torch.float32:
        return _expanded(code, op, first)
    if op == "where":
        return like._replace(name=code.value(f"select {first}, {args[1]}, {args[2]}"))
    if op == "pair":
        return _pair(code, *args)
    if op in ("cast", "bitcast"):
        name = _cast(given, node.dtype) if op == "cast" else op
        return like._replace(name=code.value(f"{name} {first} to {like.type}"))
    if given.is_floating_point:
        return like._replace(name=_on_reals(code, op, args))
    if op == "neg":
        return like._replace(name=code.value(f"sub {first.type} zeroinitializer, {first.name}"))
    if op == "abs":
        return (
            first
            if given in UNSIGNED
            else like._replace(name=code.call(like.type, f"llvm.abs.{like.suffix}", first, "i1 0"))
        )
    names = ON_FLAGS if given == torch.bool else ON_UNSIGNED if given in UNSIGNED else ON_INTEGERS
    return like._replace(name=code.value(f"{names.get(op, op)} {first}, {args[1].name}"))


def _on_reals(code: Assembly, op: str, args: Sequence[Vector]) -> str:
    first = args[0]
    if op in ON_REALS:
        return code.value(f"{ON_REALS[op]} {first}, {args[1].name}")
    if op == "neg":
        return code.value(f"fneg {first}")
    if op in INTRINSICS:
        return code.call(first.type, f"llvm.{INTRINSICS[op]}.{first.suffix}", first)
    result, element = "poison", first.element
    for lane in range(first.width):  # The C library has the others under the same names.
        scalars = (f"{element} {code.lane(each, lane)}" for each in args)
        scalar = code.call(element, f"{op}f" if element == "float" else op, *scalars)
        result = code.value(f"insertelement {first.type} {result}, {element} {scalar}, i32 {lane}")
    return result


def _pair(code: Assembly, first: Vector, second: Vector) -> Vector:
    """bfloat16 is spelled as integers, because LLVM 15 has no instructions for its `bfloat` type.

    Later versions translate the intrinsics of that spelling into their own.
    """
    width, lanes = first.width, max(first.width, NARROWEST_SUM)
    padding = [*range(width), *[None] * (lanes - width)]
    low, high = (each if width == lanes else code.shuffle(each, each, padding) for each in (first, second))
    function = f"llvm.x86.avx512bf16.cvtne2ps2bf16.{32 * lanes}"
    bits = Vector(code.call(f"<{2 * lanes} x i16>", function, high, low), "i16", 2 * lanes)
    interleaved = code.shuffle(bits, bits, [lane // 2 + lane % 2 * lanes for lane in range(2 * width)])
    return Vector(code.value(f"bitcast {interleaved} to <{width} x i32>"), "i32", width)


def add_pair_products(code: Assembly, total: Vector, left: Vector, right: Vector) -> Vector:
    """total + the IR's `dot`, which is one instruction of AVX-512 BF16."""
    function = f"llvm.x86.avx512bf16.dpbf16ps.{32 * total.width}"
    return total._replace(name=code.call(total.type, function, total, left, right))


def _cast(source: torch.dtype, target: torch.dtype) -> str:
    grows = source == torch.bool or target.itemsize > source.itemsize
    if source.is_floating_point:
        return (
            ("fpext" if grows else "fptrunc")
            if target.is_floating_point
            else "fptoui"
            if target in UNSIGNED
            else "fptosi"
        )
    if target.is_floating_point:
        return "uitofp" if source in UNSIGNED else "sitofp"
    if grows:
        return "zext" if source in UNSIGNED else "sext"
    return "trunc" if target.itemsize < source.itemsize else "bitcast"


@functools.cache
def _formula(function: str) -> list[Expr]:
    return nodes_of([IN_FLOAT32[function](Value((), Expr("argument", torch.float32))).expr])


def _expanded(code: Assembly, function: str, argument: Vector) -> Vector:
    results: dict[Expr, Vector] = {}
    for node in _formula(function):
        if node.args:
            results[node] = emit(code, node, [results[each] for each in node.args])
        else:
            results[node] = (
                constant(node.value, node.dtype, argument.width) if node.op == "const" else argument
            )
    return results[node]


def combine(code: Assembly, reduction: Expr, first: Vector, second: Vector) -> Vector:
    """One step of a reduction. The maximum keeps a NaN."""
    if reduction.op == "sum":
        name = "fadd contract" if reduction.dtype.is_floating_point else "add"
        return first._replace(name=code.value(f"{name} {first}, {second.name}"))
    larger, is_nan = (
        code.value(f"fcmp {test} {second}, {other.name}") for test, other in (("ogt", first), ("uno", second))
    )
    flags = f"<{first.width} x i1>"
    return first._replace(
        name=code.value(f"select {flags} {code.value(f'or {flags} {larger}, {is_nan}')}, {second}, {first}")
    )
