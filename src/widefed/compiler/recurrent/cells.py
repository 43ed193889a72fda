"""The formulas of one time step of each recurrent cell, and of its gradient.

They are elementwise, and use only arithmetic, comparisons and the methods `sigmoid`, `tanh` and `relu`,
so that they apply to tensors and to a compiler's symbolic values alike. Gates are in PyTorch's order.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

Values = Sequence[Any]


class Step(NamedTuple):
    states: Values  # The hidden state comes first.
    saved: Values = ()  # What the gradient needs besides the states.


class StepGradients(NamedTuple):
    inputs: Values  # Of x = W_ih·input + b_ih, for each gate.
    hidden: Values  # Of u = W_hh·h + b_hh, for each gate.
    states: Values  # Of the previous states, without the part that passes through u. None stands for zero.


class Cell(NamedTuple):
    forward: Callable[[Values, Values, Values], Step]  # Of x, u and the previous states.
    # Of the new states' gradients, the previous states and the step.
    backward: Callable[[Values, Values, Step], StepGradients]
    gates: int
    states: int
    saved: int
    additive: bool  # Whether it reads only x + u, so that the two have the same gradient.


def _lstm(x: Values, u: Values, previous: Values) -> Step:
    """c′ = f·c + i·g and h′ = o·tanh(c′), where g = tanh(x + u), and i, f and o are σ(x + u)."""
    i, f, g, o = (a + b for a, b in zip(x, u, strict=True))
    i, f, g, o = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
    c = f * previous[1] + i * g
    tanh_c = c.tanh()
    return Step((o * tanh_c, c), (i, f, g, o, tanh_c))


def _lstm_backward(gradients: Values, previous: Values, step: Step) -> StepGradients:
    (dh, dc), (i, f, g, o, tanh_c) = gradients, step.saved
    dc = dc + dh * o * (1 - tanh_c * tanh_c)
    dg, dc_previous = dc * i, dc * f
    gates = dg * g * (1 - i), dc_previous * previous[1] * (1 - f), dg * (1 - g * g), dh * tanh_c * o * (1 - o)
    return StepGradients(gates, gates, (None, dc_previous))


def _gru(x: Values, u: Values, previous: Values) -> Step:
    """h′ = n + z·(h − n), where n = tanh(x + r·u), and r and z are σ(x + u)."""
    r, z = (x[0] + u[0]).sigmoid(), (x[1] + u[1]).sigmoid()
    reset = r * u[2]
    n = (x[2] + reset).tanh()
    return Step((n + z * (previous[0] - n),), (r, z, n, reset))


def _gru_backward(gradients: Values, previous: Values, step: Step) -> StepGradients:
    (dh,), (r, z, n, reset) = gradients, step.saved
    through_n = dh * (1 - z)
    dn = through_n * (1 - n * n)
    dr, dz = dn * reset * (1 - r), through_n * z * (previous[0] - n)
    return StepGradients((dr, dz, dn), (dr, dz, dn * r), (dh * z,))


def _rnn_tanh(x: Values, u: Values, _previous: Values) -> Step:
    """h′ = tanh(x + u)."""
    return Step(((x[0] + u[0]).tanh(),))


def _rnn_tanh_backward(gradients: Values, _previous: Values, step: Step) -> StepGradients:
    gates = (gradients[0] * (1 - step.states[0] * step.states[0]),)
    return StepGradients(gates, gates, (None,))


def _rnn_relu(x: Values, u: Values, _previous: Values) -> Step:
    """h′ = max(x + u, 0)."""
    return Step(((x[0] + u[0]).relu(),))


def _rnn_relu_backward(gradients: Values, _previous: Values, step: Step) -> StepGradients:
    gates = (gradients[0] * (step.states[0] > 0),)
    return StepGradients(gates, gates, (None,))


# By the name of PyTorch's function for the layer.
CELLS = {
    "lstm": Cell(_lstm, _lstm_backward, gates=4, states=2, saved=5, additive=True),
    "gru": Cell(_gru, _gru_backward, gates=3, states=1, saved=4, additive=False),
    "rnn_tanh": Cell(_rnn_tanh, _rnn_tanh_backward, gates=1, states=1, saved=0, additive=True),
    "rnn_relu": Cell(_rnn_relu, _rnn_relu_backward, gates=1, states=1, saved=0, additive=True),
}
