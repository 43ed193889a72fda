"""Instructions that load and store a vector's first lanes at any stride, and touch no other memory."""

import itertools
from collections.abc import Sequence

from widefed.compiler.cpu.assembly import Assembly, Vector, listed
from widefed.compiler.cpu.schedule import SHORT_STRIDE

BYTES = {"i8": 1, "i16": 2, "i32": 4, "float": 4, "i64": 8, "double": 8}


def _mask(used: Sequence[bool]) -> Vector:
    return listed("i1", [int(each) for each in used])


def first_lanes(count: int, width: int) -> Vector:
    return _mask([lane < count for lane in range(width)])


def load(code: Assembly, pointer: str, element: str, width: int, count: int, stride: int = 1) -> Vector:
    like = Vector("zeroinitializer", element, width)
    if not stride or count == 1:
        return code.splat(code.value(f"load {element}, ptr {pointer}"), element, width)
    if stride == 1 and count == width:
        return like._replace(name=code.value(f"load {like.type}, ptr {pointer}, align 1"))
    if stride == 1:
        arguments = f"ptr {pointer}", "i32 1", first_lanes(count, width), like
        return like._replace(name=code.call(like.type, f"llvm.masked.load.{like.suffix}.p0", *arguments))
    if 1 < stride <= SHORT_STRIDE:
        span = (count - 1) * stride + 1
        wide = load(code, pointer, element, 1 << (span - 1).bit_length(), span)
        return code.shuffle(wide, wide, [min(lane, count - 1) * stride for lane in range(width)])
    return gather(code, pointer, element, listed("i64", [lane * stride for lane in range(width)]), count)


def gather(code: Assembly, pointer: str, element: str, offsets: Vector, count: int) -> Vector:
    """One load for each lane, which is no slower than the processors' own instruction."""
    result = Vector("zeroinitializer", element, offsets.width)
    for lane in range(count):
        address = code.value(f"getelementptr {element}, ptr {pointer}, i64 {code.lane(offsets, lane)}")
        scalar = code.value(f"load {element}, ptr {address}")
        result = result._replace(name=code.value(f"insertelement {result}, {element} {scalar}, i32 {lane}"))
    return result


def store(code: Assembly, vector: Vector, pointer: str, count: int, stride: int = 1) -> None:
    if count == 1 or not 0 < stride <= SHORT_STRIDE:
        for lane in range(count):
            address = code.offset(pointer, lane * stride * BYTES[vector.element])
            code.effect(f"store {vector.element} {code.lane(vector, lane)}, ptr {address}")
        return
    span = range(1 << ((count - 1) * stride).bit_length())
    lanes = [None if at % stride or at >= count * stride else at // stride for at in span]
    spread = vector if lanes == list(range(vector.width)) else code.shuffle(vector, vector, lanes)
    if None in lanes:
        used = _mask([lane is not None for lane in lanes])
        code.call("void", f"llvm.masked.store.{spread.suffix}.p0", spread, f"ptr {pointer}", "i32 1", used)
    else:
        code.effect(f"store {spread}, ptr {pointer}, align 1")


def even_and_odd(code: Assembly, vectors: Sequence[Vector]) -> tuple[list[Vector], list[Vector]]:
    """The even lanes and the odd lanes of each pair of vectors."""
    width = vectors[0].width
    pairs = list(
        itertools.zip_longest(vectors[::2], vectors[1::2], fillvalue=vectors[0]._replace(name="poison"))
    )
    even, odd = ([code.shuffle(*pair, range(first, 2 * width, 2)) for pair in pairs] for first in (0, 1))
    return even, odd


def transposed(code: Assembly, rows: Sequence[Vector]) -> list[Vector]:
    """The columns of a square, of which the last rows may be missing."""
    width = rows[0].width
    vectors = [*rows, *[rows[0]._replace(name="poison")] * (width - len(rows))]
    for _ in range(width.bit_length() - 1):
        vectors = list(itertools.chain(*even_and_odd(code, vectors)))
    return vectors


def prefetch(code: Assembly, pointer: str) -> None:
    """Ask for data that will be read soon. The address need not be valid."""
    code.call("void", "llvm.prefetch.p0", f"ptr {pointer}", "i32 0", "i32 3", "i32 1")
