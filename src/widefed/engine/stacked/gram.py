"""A first dense layer, trained through its inputs' Gram matrix.

A client's rows X do not change, and SGD moves the layer's weights only along them: W = s·W₀ + AᵀX,
where s is what weight decay has left. So it is enough to keep the layer's outputs Z = XWᵀ on all the
rows. With G = XXᵀ, a batch B whose outputs have gradient δ makes the step

    Z ← Z − η·G[:, B]·δ        A[B] ← A[B] − η·δ

and the forward pass is a look-up of Z[B]. This is exact. It pays when a client passes several times
over not many more rows than it has features.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from widefed.algorithms.optimizers import Rates
from widefed.data.federation import Examples, Indices
from widefed.engine.stacked.graphs import Unsupported
from widefed.engine.stacked.products import matrix_product
from widefed.engine.stacked.rewrites import drop_unused, product
from widefed.engine.stacked.rules import rows_at

aten = torch.ops.aten
RESHAPES = (aten.view.default, aten._unsafe_view.default)
# Measured: the Gram form's products are larger, and run at least this much faster per multiplication.
GRAM_ADVANTAGE = 1.2
# The limit on mean‖x‖² / mean‖x − x̄‖².
LARGEST_OFFSET = 10


@dataclass(frozen=True)
class GramPlan:
    parameter: int  # The layer's weight, by position among the trained parameters.
    capacity: int  # The rows of the largest client.

    def bytes_per_slot(self, weight: Tensor) -> int:
        return self.capacity * (self.capacity + 2 * len(weight)) * weight.element_size()


def gram_form_pays(sizes: Indices, examples_seen: Indices, weight: Tensor) -> bool:
    """Compare the multiplications, n²d + 2ndO + RNO against 2RdO, for clients of n ≤ N rows that see R."""
    outputs, features = weight.shape
    rows, seen = sizes.astype(np.float64), examples_seen.sum(dtype=np.float64)
    through_gram = (rows * (rows + 2 * outputs)).sum() * features + seen * rows.max() * outputs
    return bool(through_gram < GRAM_ADVANTAGE * 2 * seen * features * outputs)


def roughly_centred(pool: Examples) -> bool:
    """A large offset common to all rows would swamp, in G's rounding, what tells the rows apart."""
    inputs = pool.inputs[:: max(1, len(pool.inputs) // 1000)].double().nan_to_num(0, 0, 0)
    return bool(inputs.square().sum() <= LARGEST_OFFSET * (inputs - inputs.mean(0)).square().sum())


def find_first_layer(graph: fx.Graph, parameters: Sequence[Tensor], features: int) -> int | None:
    """The position of the dense weight that alone reads the inputs, each row flattened, if there is one."""
    for position, parameter in enumerate(parameters):
        if parameter.ndim == 2 and parameter.shape[1] == features and _match(graph, position):
            return position
    return None


def _match(graph: fx.Graph, position: int) -> tuple[Any, Any, Any] | None:
    """The weight's node, the layer's, and its factored gradient's."""
    *state, inputs, _targets = graph.find_nodes(op="placeholder")
    outputs: Any = graph.output_node().args[0]
    weight, gradient = state[position], outputs[1 + position]
    rows = inputs
    while len(rows.users) == 1 and next(iter(rows.users)).target in RESHAPES:
        (rows,) = rows.users
    if gradient is None or gradient.target is not product or len(weight.users) != 1:
        return None
    (transposed,) = weight.users
    if transposed.target is not aten.t.default or len(transposed.users) != 1:
        return None
    (layer,) = transposed.users
    dense = layer.target in (aten.addmm.default, aten.mm.default) and not layer.kwargs
    if dense and layer.args[-2:] == (rows, transposed) and set(rows.users) == {layer, gradient}:
        return (weight, layer, gradient) if gradient.args[1] is rows else None
    return None


def use_gram_form(graph: fx.Graph, plan: GramPlan) -> None:
    """Make the graph take Z[B] in the weight's place and return δᵀ as its gradient. It reads no inputs."""
    match = _match(graph, plan.parameter)
    if match is None:
        raise Unsupported("the model's first layer changes with the batch size")
    weight, layer, gradient = match
    with graph.inserting_before(layer):
        biased = layer.target is aten.addmm.default
        layer.replace_all_uses_with(
            graph.call_function(aten.add.Tensor, (weight, layer.args[0])) if biased else weight
        )
    gradient.replace_all_uses_with(gradient.args[0])
    drop_unused(graph)


class GramLayer:
    """G, Z and A for every slot. A row's position is slot × capacity + its place in its client's data."""

    def __init__(self, plan: GramPlan, weights: Tensor, pool: Examples) -> None:
        self.plan = plan
        self._weights, self._pool = weights, pool
        slots, outputs, _ = weights.shape
        self._gram = weights.new_zeros((slots, plan.capacity, plan.capacity))
        self._outputs = weights.new_zeros((slots, plan.capacity, outputs))
        self._coefficients = torch.zeros_like(self._outputs)
        # In float32, multiplying by 1 − ηλ would round a small decay away.
        self._remaining = weights.new_ones(slots, dtype=torch.float64)
        self.targets = pool.targets.new_zeros((slots * plan.capacity, *pool.targets.shape[1:]))

    def load(self, slot: int, held: Indices) -> Indices:
        """Set a slot up from the weights that it holds, and return the positions of its rows."""
        inputs, targets = self._pool.take(held)
        rows, count, first = inputs.reshape(1, len(held), -1), len(held), slot * self.plan.capacity
        self._gram[slot, :count, :count] = matrix_product(rows, rows.mT)[0]
        self._gram[slot, :count, count:] = 0
        self._outputs[slot, :count] = matrix_product(rows, self._weights[slot, None].mT)[0]
        self._coefficients[slot] = 0
        self._remaining[slot] = 1
        self.targets[first : first + count] = targets
        return first + np.arange(count)

    def outputs(self, positions: Tensor) -> Tensor:
        return rows_at(self._outputs.flatten(0, 1), positions)

    def step(self, slots: slice, positions: Tensor, gradient: Tensor, rates: Rates) -> None:
        """`gradient` is δᵀ, with shape [clients, outputs, batch size]."""
        if rates.shrink is not None:
            for stack in (self._outputs[slots], self._coefficients[slots]):
                stack.addcmul_(stack, rates.shrink[:, None, None])
            self._remaining[slots].addcmul_(self._remaining[slots], rates.shrink)
        change = gradient.mT * rates.descent[:, None, None]
        self._outputs[slots].baddbmm_(rows_at(self._gram.flatten(0, 1), positions).mT, change)
        # A batch can hold a row twice, so this is an addition at each index, not an assignment.
        self._coefficients.flatten(0, 1).index_add_(0, positions.flatten(), change.flatten(0, 1))

    def store(self, slot: int, held: Indices) -> None:
        """W ← s·W₀ + AᵀX."""
        rows = self._pool.take(held)[0].reshape(1, len(held), -1)
        change = matrix_product(self._coefficients[slot, None, : len(held)].mT, rows)[0]
        torch.add(change, self._weights[slot], alpha=self._remaining[slot].item(), out=self._weights[slot])
