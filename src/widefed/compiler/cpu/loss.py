"""A kernel for cross-entropy and its gradient over a few classes, where PyTorch's cannot fill a vector."""

import functools

import torch
from torch import Tensor

from widefed.compiler.cpu.codegen import INDEX, Kernel, KernelBuilder, Value
from widefed.compiler.cpu.recording import launch


def cross_entropy(logits: Tensor, labels: Tensor, ignored: int) -> tuple[Tensor, Tensor]:
    """`cross_entropy_and_gradient` for each client. A label out of range raises IndexError."""
    clients, rows, classes = logits.shape
    losses, gradient = logits.new_empty(clients), logits.new_empty(logits.shape)
    launch(_kernel(logits.dtype, rows, classes, ignored), logits, labels, losses, gradient)
    return losses, gradient


@functools.cache
def _kernel(dtype: torch.dtype, rows: int, classes: int, ignored: int) -> Kernel:
    builder = KernelBuilder(dtype, 4)
    code, real = builder.code, builder.element
    logits, labels, losses, gradient = builder.tensors
    (client,) = builder.work_item()

    def load_label(row: Value) -> tuple[Value, Value]:
        """The row's label, and whether it counts."""
        label = builder.load_scalar(builder.address(labels, [client, row], [rows, 1], INDEX), element=INDEX)
        return label, code.icmp_signed("!=", label, INDEX(ignored))

    counted = [INDEX(0)]
    for row in builder.loop(rows, counted):
        counted[0] = code.add(counted[0], code.zext(load_label(row)[1], INDEX))
    count = code.uitofp(counted[0], real)
    share = code.fdiv(real(1), count)

    total, strides = [real(0)], [rows * classes, classes]
    for row in builder.loop(rows, total):
        source, target = (builder.address(tensor, [client, row], strides) for tensor in (logits, gradient))
        label, counts = load_label(row)
        message = f"A target is out of bounds for {classes} classes."
        label = builder.checked_index(code.select(counts, label, INDEX(0)), classes, message)
        weight = code.select(counts, share, real(0))
        values = [builder.load_scalar(source, column) for column in range(classes)]
        largest = functools.reduce(lambda a, b: code.select(code.fcmp_ordered(">", a, b), a, b), values)
        powers = [builder.call_math("exp", code.fsub(value, largest)) for value in values]
        normaliser = functools.reduce(code.fadd, powers)
        inverse, label_logit = code.fdiv(real(1), normaliser), real(float("nan"))
        for column, (value, power) in enumerate(zip(values, powers, strict=True)):
            is_label = code.icmp_signed("==", label, INDEX(column))
            label_logit = code.select(is_label, value, label_logit)
            error = code.fsub(code.fmul(power, inverse), code.uitofp(is_label, real))
            code.store(code.fmul(error, weight), builder.offset(target, column))
        loss = code.fsub(builder.call_math("log", normaliser), code.fsub(label_logit, largest))
        total[0] = code.fadd(total[0], code.select(counts, loss, real(0)))
    code.store(code.fdiv(total[0], count), builder.address(losses, [client], [1]))
    return builder.compile()
