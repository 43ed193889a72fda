"""A kernel for cross-entropy and its gradient over a few classes, where PyTorch's cannot fill a vector."""

import functools

import torch
from torch import Tensor

from widefed.engine.stacked.cpu.program import INDEX, Kernel, Program, Value
from widefed.engine.stacked.cpu.tape import launch


def cross_entropy(scores: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """For each client, −mean log p_label and its gradient (p − onehot)/B, where p = softmax(scores)."""
    clients, rows, classes = scores.shape
    losses, gradient = scores.new_empty(clients), scores.new_empty(scores.shape)
    launch(_kernel(scores.dtype, rows, classes), scores, labels, losses, gradient)
    return losses, gradient


@functools.cache
def _kernel(dtype: torch.dtype, rows: int, classes: int) -> Kernel:
    program = Program(dtype, 4)
    code, number = program.code, program.element

    def write_client(indices: list[Value]) -> None:
        def write_row(row: Value, total: list[Value]) -> list[Value]:
            scores, labels, _, gradient = program.tensors
            place, strides = [*indices, row], [rows * classes, classes]
            scores, gradient = (program.moved(tensor, place, strides) for tensor in (scores, gradient))
            label = code.load(program.moved(labels, place, [rows, 1], INDEX), typ=INDEX)
            values = [code.load(program.at(scores, column), typ=number) for column in range(classes)]
            largest = functools.reduce(lambda a, b: code.select(code.fcmp_ordered(">", a, b), a, b), values)
            powers = [program.apply("exp", code.fsub(value, largest)) for value in values]
            normaliser = functools.reduce(code.fadd, powers)
            inverse, named = code.fdiv(number(1), normaliser), number(float("nan"))
            for column, (value, power) in enumerate(zip(values, powers, strict=True)):
                is_label = code.icmp_signed("==", label, INDEX(column))
                named = code.select(is_label, value, named)
                error = code.fsub(code.fmul(power, inverse), code.uitofp(is_label, number))
                code.store(code.fmul(error, number(1 / rows)), program.at(gradient, column))
            loss = code.fsub(program.apply("log", normaliser), code.fsub(named, largest))
            return [code.fadd(total[0], loss)]

        (total,) = program.repeat(rows, write_row, [number(0)])
        code.store(code.fdiv(total, number(rows)), program.moved(program.tensors[2], indices, [1]))

    return program.compile([], write_client)
