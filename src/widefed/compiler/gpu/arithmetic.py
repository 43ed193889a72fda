"""Triton's expression for each of the IR's elementwise operations."""

import math
from collections.abc import Sequence

import torch

from widefed.compiler.ir.expressions import Expr

TYPES = {
    torch.float32: "tl.float32",
    torch.float64: "tl.float64",
    torch.int64: "tl.int64",
    torch.int32: "tl.int32",
    torch.int16: "tl.int16",
    torch.int8: "tl.int8",
    torch.uint8: "tl.uint8",
    torch.bool: "tl.int1",
}
OPERATORS = {
    **{"add": "{} + {}", "sub": "{} - {}", "mul": "{} * {}", "div": "{} / {}", "neg": "-{}"},
    **{"lt": "{} < {}", "le": "{} <= {}", "eq": "{} == {}", "ne": "{} != {}"},
    **{"and": "{} & {}", "or": "{} | {}", "xor": "{} ^ {}", "shl": "{} << {}"},
    **{"abs": "tl.abs({})", "where": "tl.where({}, {}, {})"},
}
# Triton's own division and square root of float32 are approximate.
IN_FLOAT32 = OPERATORS | {"div": "tl.div_rn({}, {})", "sqrt": "tl.sqrt_rn({})"}
ON_INTEGERS = OPERATORS | {"div": "{} // {}"}  # In Triton it rounds towards zero.
ON_FLAGS = ON_INTEGERS | {"add": OPERATORS["or"], "mul": OPERATORS["and"]}
BY_TYPE = {torch.float32: IN_FLOAT32, torch.float64: OPERATORS, torch.bool: ON_FLAGS}


def filled(shape: Sequence[int], value: float, dtype: torch.dtype) -> str:
    number = float(value) if dtype.is_floating_point else int(bool(value) if dtype == torch.bool else value)
    number = number % 256 if dtype == torch.uint8 else number  # Triton refuses the −1 of an inversion.
    text = repr(number) if math.isfinite(number) else f'float("{number}")'
    return f"tl.full({list(shape)}, {text}, {TYPES[dtype]})"


def expression(node: Expr, args: Sequence[str]) -> str:
    """The node's result, from the variables that hold its arguments."""
    op, dtype = node.op, TYPES[node.dtype]
    if op == "const":
        return filled((), node.value, node.dtype)
    if op in ("cast", "bitcast"):
        return f"{args[0]}.to({dtype}, bitcast={op == 'bitcast'})"
    if op == "shr":  # Triton would shift in a signed number's sign.
        value, places = (f"{each}.to(tl.uint{8 * node.dtype.itemsize}, bitcast=True)" for each in args)
        return f"({value} >> {places}).to({dtype}, bitcast=True)"
    operators = BY_TYPE.get(node.args[-1].dtype, ON_INTEGERS)
    # CUDA's library has the others under the same names.
    return operators[op].format(*args) if op in operators else f"libdevice.{op}({', '.join(args)})"
