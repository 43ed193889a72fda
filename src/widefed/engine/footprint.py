"""How much memory a model's training takes, estimated from shapes."""

from dataclasses import dataclass

import torch
from torch import Tensor

from widefed.algorithms.optimizers import Optimizer
from widefed.compiler.torch_internals import storage_of
from widefed.data.federation import Examples
from widefed.data.trees import tree_leaves
from widefed.engine.learner import Learner, named_tensors

PROBE_ROWS = (2, 4)
# Copies of the weights outside the clients: the user's, the working copy and its gradient, the global weights
# and the running sum.
SERVER_COPIES = 5


@dataclass(frozen=True)
class Footprint:
    """Sizes in bytes."""

    weights: int
    state: int  # One client's weights, buffers and optimiser state.
    per_example: int  # What the backward pass holds for each row of a batch.

    def client(self, batch_size: int) -> int:
        return self.state + batch_size * self.per_example


def measure_footprint(learner: Learner, data: Examples, optimizer: Optimizer) -> Footprint:
    """Run two tiny batches, and extrapolate from the tensors that autograd saves."""
    weights = sum(parameter.nbytes for parameter in learner.parameters)
    optimizer_state = sum(
        tensor.nbytes
        for parameter in learner.parameters
        for tensor in optimizer.new_state(torch.empty_like(parameter, device="meta")[None])
    )
    buffers = sum(buffer.nbytes for buffer in learner.buffers().values())
    small, large = (_working_bytes(learner, data, rows) for rows in PROBE_ROWS)
    per_example = max(1, (large - small) // (PROBE_ROWS[1] - PROBE_ROWS[0]))
    return Footprint(weights, weights + optimizer_state + buffers, per_example)


def _working_bytes(learner: Learner, data: Examples, count: int) -> int:
    inputs, targets = data.first_rows(count)
    saved: dict[object, int] = {storage_of(each): each.nbytes for each in tree_leaves(inputs)}

    def record(tensor: Tensor) -> Tensor:
        if tensor.layout == torch.strided:
            saved[storage_of(tensor)] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    learner.train()
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
        learner.batch_loss(inputs, targets)
    for tensor in named_tensors(learner.module).values():
        saved.pop(storage_of(tensor), None)
    # The gradients on both sides of the widest layer exist at the same time.
    return sum(saved.values()) + 2 * max(saved.values())
