"""Training a cohort as one stack, a chunk of clients at a time."""

import itertools
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from widefed.algorithms.optimizers import Rates
from widefed.data.federation import Examples, Indices
from widefed.engine.learner import Learner, ModelState
from widefed.engine.stacked.lifting import StackedGraph
from widefed.engine.stacked.replay import STEPS_BEFORE_CAPTURE, Replayer
from widefed.engine.stacked.rewrites import simplify
from widefed.engine.stacked.rules import empty_stack
from widefed.engine.stacked.tracing import trace_gradients
from widefed.engine.work import LocalWork, Trained
from widefed.randomness import Purpose, private_globals, seed_globals

# A lone client's odd-sized batch is traced up to this size. Beyond it there may be as many sizes as
# clients, and a step is long enough to hide PyTorch's overhead.
LARGEST_TRACED_ODD_BATCH = 32


class StackedExecutor:
    """Each client of a chunk has a slot: a row of every stack. Nothing is padded or masked.

    Slots are filled from the largest client down. Those with steps left are then always neighbours,
    so a step works on a slice of the stacks, and a client outside it is frozen whole.
    """

    def __init__(
        self,
        learner: Learner,
        data: Examples,
        work: LocalWork,
        chunk_size: int,
        steps_before_capture: int = STEPS_BEFORE_CAPTURE,
    ) -> None:
        self._learner, self._data, self._work, self._chunk_size = learner, data, work, chunk_size
        self._sizes = data.sizes
        self._weights = [empty_stack(parameter.detach(), chunk_size) for parameter in learner.parameters]
        self._optimizer_state = [work.optimizer.new_state(stack) for stack in self._weights]
        self._buffers = {
            name: buffer.new_empty((chunk_size, *buffer.shape)) for name, buffer in learner.buffers().items()
        }
        like = self._weights[0]
        self._flat_weights = like.new_empty((chunk_size, sum(p.numel() for p in learner.parameters)))
        self._loss_sums = like.new_empty(chunk_size)
        self._rates = like.new_empty((len(Rates._fields), chunk_size))
        largest_batch = work.largest_batch(int(self._sizes.max()))
        self._rows = torch.empty(chunk_size * largest_batch, dtype=torch.int64, device=learner.device)
        self._graphs: dict[int, StackedGraph | None] = {}
        self._replayer = Replayer(learner.device, steps_before_capture)

    def train(self, start: ModelState, cohort: Indices, round_number: int, lr: float) -> Iterator[Trained]:
        decay = self._work.weight_decay
        self._rates.copy_(torch.tensor([[-lr], [decay], [-lr * decay]], dtype=torch.float64))
        largest_first = cohort[np.argsort(-self._sizes[cohort], kind="stable")]
        for first in range(0, len(cohort), self._chunk_size):
            yield self._train_chunk(start, largest_first[first : first + self._chunk_size], round_number)

    def trace(self, batch_size: int) -> StackedGraph:
        """The graph for batches of this size. Raises if the model cannot be traced."""
        learner, batch = self._learner, self._data.first_rows(batch_size)
        with private_globals(learner.device):
            graph = trace_gradients(learner, *batch)
            simplify(graph)
            stacked = StackedGraph(graph)
            # A dry run finds an operation that cannot be stacked, before a client is halfway through a step.
            spare_buffers = [buffer.clone() for buffer in learner.buffers().values()]
            stacked([tensor.detach()[None] for tensor in (*learner.parameters, *spare_buffers, *batch)])
        self._graphs[batch_size] = stacked
        return stacked

    @torch.no_grad()
    def _train_chunk(self, start: ModelState, clients: Indices, round_number: int) -> Trained:
        count = len(clients)
        seed_globals(self._learner.device, self._work.seed, Purpose.LAYERS, round_number, int(clients[0]))
        self._reset(start, count)
        seen = np.zeros(count, np.int64)
        plans = [self._work.batches(round_number, k, self._data.span(k)) for k in clients.tolist()]
        for blocks in zip(*plans, strict=True):
            seen += [block.size for block in blocks]
            for first_slot, rows in abreast(blocks):
                self._take_steps(first_slot, torch.from_numpy(rows).to(self._learner.device))
        weights = self._flat_weights[:count]
        for piece, stack in zip(self._learner.unflatten(weights), self._weights, strict=True):
            piece.copy_(stack[:count])
        buffers = {name: stack[:count] for name, stack in self._buffers.items()}
        return Trained(clients, weights, buffers, self._loss_sums[:count], seen)

    def _reset(self, start: ModelState, count: int) -> None:
        for stack, values in zip(self._weights, self._learner.unflatten(start.weights), strict=True):
            stack[:count] = values
        for name, stack in self._buffers.items():
            stack[:count] = start.buffers[name]
        for stack in (self._loss_sums, *itertools.chain(*self._optimizer_state)):
            stack[:count].zero_()

    def _take_steps(self, first_slot: int, schedule: Tensor) -> None:
        """`schedule` holds row numbers, with shape [steps, clients, batch size]."""
        _, count, batch_size = schedule.shape
        graph = self._graph_for(count, batch_size)
        if graph is None:
            for rows in schedule:
                for offset in range(count):
                    self._plain_step(first_slot + offset, rows[offset])
            return
        current = self._rows[: count * batch_size].view(count, batch_size)
        step = partial(self._stacked_step, graph, slice(first_slot, first_slot + count), current)
        for rows in schedule:
            current.copy_(rows)
            self._replayer.run((first_slot, count, batch_size), step)

    def _graph_for(self, clients: int, batch_size: int) -> StackedGraph | None:
        """Decided by shapes alone, never by what ran before, so that a resumed run takes the same steps."""
        if clients == 1 and LARGEST_TRACED_ODD_BATCH < batch_size != self._work.batch_size:
            return None
        if batch_size not in self._graphs:
            try:
                self.trace(batch_size)
            except (MemoryError, torch.OutOfMemoryError):
                raise
            except Exception:  # The model takes another branch at this size.
                self._graphs[batch_size] = None
        return self._graphs[batch_size]

    def _stacked_step(self, graph: StackedGraph, slots: slice, rows: Tensor) -> None:
        batch = [
            tensor.index_select(0, rows.flatten()).unflatten(0, rows.shape)
            for tensor in (self._data.inputs, self._data.targets)
        ]
        state = [stack[slots] for stack in (*self._weights, *self._buffers.values())]
        loss, *gradients = graph([*state, *batch])
        self._descend(slots, loss, gradients, rows.shape[1])

    def _plain_step(self, slot: int, rows: Tensor) -> None:
        """One client's step through the module itself."""
        learner = self._learner
        for parameter, stack in zip(learner.parameters, self._weights, strict=True):
            parameter.copy_(stack[slot])
        for name, buffer in learner.buffers().items():
            buffer.copy_(self._buffers[name][slot])
        learner.module.train()
        loss, gradients = learner.gradients(self._data.inputs[rows], self._data.targets[rows])
        for name, buffer in learner.buffers().items():
            self._buffers[name][slot] = buffer
        stacked = [None if gradient is None else gradient[None] for gradient in gradients]
        self._descend(slice(slot, slot + 1), loss, stacked, len(rows))

    def _descend(self, slots: slice, loss: Tensor, gradients: Sequence[Any], batch_size: int) -> None:
        self._loss_sums[slots].add_(loss, alpha=batch_size)
        descent, decay, shrink = self._rates[:, slots]
        rates = Rates(descent, decay, shrink) if self._work.weight_decay else Rates(descent, None, None)
        for weights, gradient, state in zip(self._weights, gradients, self._optimizer_state, strict=True):
            if gradient is not None:
                self._work.optimizer.step(weights[slots], gradient, [stack[slots] for stack in state], rates)


def abreast(blocks: Sequence[Indices]) -> Iterator[tuple[int, Indices]]:
    """Cut one block of batches for each slot into rectangles: neighbours whose batches have equal size.

    Yields a rectangle's first slot and its rows, [steps, clients, batch size]. Each slot's steps stay
    in order. Among neighbours with one batch size, a later slot must not have more steps.
    """
    first = 0
    for _, neighbours in itertools.groupby(blocks, key=lambda block: block.shape[1]):
        group = list(neighbours)
        taken = 0
        for count in range(len(group), 0, -1):
            steps = len(group[count - 1])
            if steps > taken:
                yield first, np.stack([block[taken:steps] for block in group[:count]], axis=1)
                taken = steps
        first += len(group)
