"""Closed forms for ReLU neurons under standard normal inputs, or standard normal weights. θ is an angle."""

import math
from typing import Any

import torch
from torch import Tensor

from widefed.errors import InputError
from widefed.wide.arrays import as_reals, broadcast_repeats, unit
from widefed.wide.network import Network

# Pairs of neurons are taken this many at a time, so that memory grows with the width and not its square.
PAIRS_PER_BLOCK = 1 << 21


def _with_angles(u: Any, v: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Both as tensors, and π − θ for every pair of their rows."""
    left = as_reals(u, "u")
    right = left if v is None else as_reals(v, "v", left)
    if min(left.ndim, right.ndim) < 2 or left.shape[-1] != right.shape[-1]:
        raise InputError(
            f"Both should have shape [..., n, d], not {list(left.shape)} and {list(right.shape)}."
        )
    # In float64, because the arc cosine loses half the digits of a small angle.
    cosines = unit(left.double()) @ unit(right.double()).mT
    return left, right, cosines.clamp_(-1, 1).neg_().acos_().to(left.dtype)


def _relu_kernel(left: Tensor, right: Tensor, supplement: Tensor) -> Tensor:
    lengths: Tensor = left.norm(dim=-1)[..., None] * right.norm(dim=-1)[..., None, :]
    return (lengths * supplement.sin() + supplement * (left @ right.mT)) / (2 * math.pi)


def relu_kernel(u: Any, v: Any = None) -> Tensor:
    """The arc-cosine kernel, for every pair of a row of `u` and a row of `v`, which defaults to `u`.

        k(u, v) = E[relu(u·x)·relu(v·x)] = ‖u‖‖v‖(sin θ + (π − θ)cos θ)/(2π)

    Example:
        >>> from widefed import wide
        >>> wide.relu_kernel([[1, 0], [-1, 0]]).tolist()
        [[0.5, 0.0], [0.0, 0.5]]
    """
    return _relu_kernel(*_with_angles(u, v))


def tangent_kernel(x: Any, other: Any = None, *, variance: float = 1.0) -> Tensor:
    """The tangent kernel of an infinitely wide lazy ReLU network, for every pair of rows.

        Θ(x, x′) = variance·k(x, x′) + (x·x′)(π − θ)/(2π)

    k is `relu_kernel`. `variance` is that of each of w's entries at the start, and a's is 1.
    """
    left, right, supplement = _with_angles(x, other)
    return variance * _relu_kernel(left, right, supplement) + (left @ right.mT) * supplement / (2 * math.pi)


def relu_field(c: Tensor, u: Tensor, at: Tensor) -> tuple[Tensor, Tensor]:
    """At each row w of `at`, g(w) = Σ c_j k(w, u_j) and ∇g = Σ c_j (‖u_j‖ sin θ·w/‖w‖ + (π − θ)u_j)/(2π).

    An error in a small θ cancels between the two terms, so the arc cosine is accurate enough.
    """
    lengths = torch.linalg.vector_norm(u, dim=-1, keepdim=True)
    opposites = u / lengths.clamp(min=torch.finfo(u.dtype).tiny).neg_()
    weights = c[..., None] / (2 * math.pi)
    pulls, sizes = weights * u, weights * lengths

    def along(directions: Tensor) -> Tensor:
        supplement: Tensor = (directions @ opposites.mT).clamp_(-1, 1).acos_()
        return (supplement @ pulls).addcmul_(directions, supplement.sin_() @ sizes)

    rows = max(1, PAIRS_PER_BLOCK // c.numel())
    if at.shape[-2] <= rows:
        gradient = along(unit(at))
    else:
        # Pieces kept in a list would lie between the large blocks, and stop the allocator from reusing them.
        gradient = at.new_empty((*broadcast_repeats(at.shape[:-2], pulls.shape[:-2]), *at.shape[-2:]))
        for piece, directions in zip(gradient.split(rows, -2), unit(at).split(rows, -2), strict=True):
            piece.copy_(along(directions))
    return (at * gradient).sum(-1), gradient  # By Euler's identity, since g is homogeneous.


def difference_neurons(student: Network, teacher: Network) -> tuple[Tensor, Tensor]:
    """The c and u for which f − f* = Σ c_j relu(u_j·x)."""
    if student.dim != teacher.dim:
        raise InputError(f"The student has {student.dim} inputs, and the teacher {teacher.dim}.")
    c = [student.scale * student.a, -teacher.scale * teacher.a.to(student.a)]
    u = [student.w, teacher.w.to(student.w)]
    if student.repeats != teacher.repeats:
        repeats = broadcast_repeats(student.repeats, teacher.repeats)
        c, u = [each.expand(*repeats, -1) for each in c], [each.expand(*repeats, -1, -1) for each in u]
    return torch.cat(c, -1), torch.cat(u, -2)


class _HalfSquare(torch.autograd.Function):
    """½cᵀKc, with the closed-form gradient, because autograd through the arc cosine fails at θ = 0."""

    @staticmethod
    def forward(ctx: Any, c: Tensor, u: Tensor) -> Tensor:
        values, gradients = relu_field(c, u, u)
        ctx.save_for_backward(values, c[..., None] * gradients)
        return ((c * values).sum(-1) / 2).clamp(min=0)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, weight: Tensor) -> tuple[Tensor, Tensor]:
        of_c, of_u = ctx.saved_tensors
        return weight[..., None] * of_c, weight[..., None, None] * of_u


def exact_risk(student: Network, teacher: Network) -> Tensor:
    """½E(f − f*)². It is summed in float64, as it is a small difference of large terms."""
    c, u = difference_neurons(student.to(torch.float64), teacher)
    risk: Tensor = _HalfSquare.apply(c, u)
    return risk.to(student.w.dtype)


def population_risk(a: Any, w: Any, teacher_a: Any, teacher_w: Any) -> Any:
    """The exact risk of a student against a teacher, from their weights.

    For x ~ N(0, I), it is ½E(f − f*)², where

        f = (1/m)Σ a_i relu(w_i·x),   f* = Σ a*_j relu(w*_j·x).

    Shapes are [m], [m, d], [k] and [k, d], after any axes for repeats. Tensors give a tensor, which can be
    differentiated. Arrays give a float, or an array over the repeats.
    """
    risk = exact_risk(Network(a, w), Network(teacher_a, teacher_w, "sum"))
    if any(isinstance(each, Tensor) for each in (a, w, teacher_a, teacher_w)):
        return risk
    return risk.numpy() if risk.ndim else float(risk)
