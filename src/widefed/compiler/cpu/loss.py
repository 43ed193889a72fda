"""A kernel for cross-entropy and its gradient over a few classes, where PyTorch's cannot fill a vector."""

import functools

import torch
from torch import Tensor

from widefed.compiler.cpu.program import INDEX, Kernel, Program, Value
from widefed.compiler.cpu.tape import launch
from widefed.compiler.rewrites import IGNORE_INDEX


def cross_entropy(scores: Tensor, labels: Tensor, ignored: int = IGNORE_INDEX) -> tuple[Tensor, Tensor]:
    """`cross_entropy_and_gradient` for each client. A label out of range raises IndexError."""
    clients, rows, classes = scores.shape
    losses, gradient = scores.new_empty(clients), scores.new_empty(scores.shape)
    launch(_kernel(scores.dtype, rows, classes, ignored), scores, labels, losses, gradient)
    return losses, gradient


@functools.cache
def _kernel(dtype: torch.dtype, rows: int, classes: int, ignored: int) -> Kernel:
    program = Program(dtype, 4)
    code, number = program.code, program.element

    def write_client(indices: list[Value]) -> None:
        def label_of(row: Value) -> tuple[Value, Value]:
            """And whether it counts."""
            label = code.load(program.moved(program.tensors[1], [*indices, row], [rows, 1], INDEX), typ=INDEX)
            return label, code.icmp_signed("!=", label, INDEX(ignored))

        def count_row(row: Value, count: list[Value]) -> list[Value]:
            return [code.add(count[0], code.zext(label_of(row)[1], INDEX))]

        count = code.uitofp(program.repeat(rows, count_row, [INDEX(0)])[0], number)
        share = code.fdiv(number(1), count)

        def write_row(row: Value, total: list[Value]) -> list[Value]:
            scores, _, _, gradient = program.tensors
            place, strides = [*indices, row], [rows * classes, classes]
            scores, gradient = (program.moved(tensor, place, strides) for tensor in (scores, gradient))
            label, counts = label_of(row)
            complaint = f"A target is out of bounds for {classes} classes."
            label = program.checked_index(code.select(counts, label, INDEX(0)), classes, complaint)
            weight = code.select(counts, share, number(0))
            values = [code.load(program.at(scores, column), typ=number) for column in range(classes)]
            largest = functools.reduce(lambda a, b: code.select(code.fcmp_ordered(">", a, b), a, b), values)
            powers = [program.apply("exp", code.fsub(value, largest)) for value in values]
            normaliser = functools.reduce(code.fadd, powers)
            inverse, named = code.fdiv(number(1), normaliser), number(float("nan"))
            for column, (value, power) in enumerate(zip(values, powers, strict=True)):
                is_label = code.icmp_signed("==", label, INDEX(column))
                named = code.select(is_label, value, named)
                error = code.fsub(code.fmul(power, inverse), code.uitofp(is_label, number))
                code.store(code.fmul(error, weight), program.at(gradient, column))
            loss = code.fsub(program.apply("log", normaliser), code.fsub(named, largest))
            return [code.fadd(total[0], code.select(counts, loss, number(0)))]

        (total,) = program.repeat(rows, write_row, [number(0)])
        code.store(code.fdiv(total, count), program.moved(program.tensors[2], indices, [1]))

    return program.compile([], write_client)
