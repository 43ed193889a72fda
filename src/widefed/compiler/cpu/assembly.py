"""Writing one function of LLVM's assembly language. An instruction that is already in scope is not repeated.

The text is written directly, because a step has hundreds of kernels, and building them from llvmlite's
objects takes longer than compiling them.
"""

import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch

ELEMENTS = {
    **{
        torch.float32: "float",
        torch.float64: "double",
        torch.bool: "i1",
        torch.uint8: "i8",
        torch.int8: "i8",
    },
    **{torch.int16: "i16", torch.int32: "i32", torch.int64: "i64"},
}
# How an intrinsic's name spells a type.
SUFFIXES = {"float": "f32", "double": "f64"}


class Vector(NamedTuple):
    name: str
    element: str
    width: int

    @property
    def type(self) -> str:
        return f"<{self.width} x {self.element}>"

    @property
    def suffix(self) -> str:
        return f"v{self.width}{SUFFIXES.get(self.element, self.element)}"

    def __str__(self) -> str:
        return f"<{self.width} x {self.element}> {self.name}"


def listed(element: str, numbers: Sequence[int | str]) -> Vector:
    return Vector(f"<{', '.join(f'{element} {number}' for number in numbers)}>", element, len(numbers))


def repeated(number: float, dtype: torch.dtype, width: int) -> Vector:
    if dtype.is_floating_point:
        rounded = torch.tensor(number, dtype=torch.float64, device="cpu").to(dtype).item()
        text = "0x" + struct.pack(">d", rounded).hex()
    else:
        text = str(int(bool(number) if dtype == torch.bool else number))
    return listed(ELEMENTS[dtype], [text] * width)


class Assembly:
    """The function takes its first work item, the one after its last, and an array of 64-bit words."""

    def __init__(self) -> None:
        self.declarations: set[str] = set()
        self._lines = ["entry:"]
        self._block, self._names = "%entry", 0
        self._in_scope: dict[str, str] = {}
        self._words: list[str] = []

    def text(self) -> str:
        return "\n".join([self._lines[0], *self._words, *self._lines[1:], "ret void"])

    def word(self, kind: str) -> str:
        """The next word of the array, which is read when the function starts."""
        at = len(self._words)
        self._words.append(
            f"%a{at} = getelementptr i64, ptr %words, i64 {at}\n%w{at} = load {kind}, ptr %a{at}"
        )
        return f"%w{at}"

    def value(self, instruction: str) -> str:
        name = self._in_scope.get(instruction)
        if name is None:
            name = self._in_scope[instruction] = self._name()
            self._lines.append(f"{name} = {instruction}")
        return name

    def effect(self, instruction: str) -> None:
        self._lines.append(instruction)

    def call(self, result: str, function: str, *arguments: object) -> str:
        """Each argument starts with its type."""
        given = [str(argument) for argument in arguments]
        kinds = (each[: each.index(">") + 1] if each[0] == "<" else each.split()[0] for each in given)
        self.declarations.add(f"declare {result} @{function}({', '.join(kinds)})")
        instruction = f"call {result} @{function}({', '.join(given)})"
        if result != "void":
            return self.value(instruction)
        self.effect(instruction)
        return ""

    def offset(self, pointer: str, nbytes: int | str) -> str:
        return self.value(f"getelementptr i8, ptr {pointer}, i64 {nbytes}") if nbytes else pointer

    def shuffle(self, first: Vector, second: Vector, lanes: Sequence[int | None]) -> Vector:
        """These lanes of the two vectors' concatenation. None is a lane that does not matter."""
        mask = listed("i32", ["poison" if lane is None else lane for lane in lanes])
        return Vector(self.value(f"shufflevector {first}, {second}, {mask}"), first.element, len(lanes))

    def splat(self, scalar: str, element: str, width: int) -> Vector:
        kind = f"<{width} x {element}>"
        first = self.value(f"insertelement {kind} poison, {element} {scalar}, i32 0")
        name = self.value(f"shufflevector {kind} {first}, {kind} poison, <{width} x i32> zeroinitializer")
        return Vector(name, element, width)

    def lane(self, vector: Vector, lane: int) -> str:
        return self.value(f"extractelement {vector}, i32 {lane}")

    def loop(self, first: int | str, stop: int | str, carried: list[Vector] | None = None) -> Iterator[str]:
        """Emit a loop around the body of a `for` statement. It runs at least once, and updates `carried`."""
        carried = [] if carried is None else carried
        before, initial, index = self._block, list(carried), self._name()
        top = self._enter()
        phis = len(self._lines)
        carried[:] = current = [each._replace(name=self._name()) for each in carried]
        with self._scope():
            yield index
            following = self.value(f"add nsw i64 {index}, 1")
            goes_on = self.value(f"icmp slt i64 {following}, {stop}")
        self._lines[phis:phis] = [f"{index} = phi i64 [{first}, {before}], [{following}, {self._block}]"] + [
            f"{own.name} = phi {own.type} [{start.name}, {before}], [{end.name}, {self._block}]"
            for own, start, end in zip(current, initial, carried, strict=True)
        ]
        after = self._name()
        self._start(after, f"br i1 {goes_on}, label {top}, label {after}")

    def branches(self, condition: str) -> Iterator[bool]:
        """Emit the body of a `for` statement twice: for a true condition, and for a false one."""
        then, otherwise, after = self._name(), self._name(), self._name()
        self._start(then, f"br i1 {condition}, label {then}, label {otherwise}")
        for taken, following in ((True, otherwise), (False, after)):
            with self._scope():
                yield taken
            self._start(following, f"br label {after}")

    @contextmanager
    def _scope(self) -> Iterator[None]:
        outer = dict(self._in_scope)
        yield
        self._in_scope = outer

    def _name(self) -> str:
        self._names += 1
        return f"%v{self._names}"

    def _enter(self) -> str:
        block = self._name()
        self._start(block, f"br label {block}")
        return block

    def _start(self, block: str, terminator: str) -> None:
        self._lines += terminator, f"{block[1:]}:"
        self._block = block
