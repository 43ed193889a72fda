"""Evaluating a model on each client's rows."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from widefed.compiler.cpu.targets import Target
from widefed.compiler.failures import StepFailed, as_step_failure
from widefed.compiler.torch_internals import Intercept, tensors_in
from widefed.data.federation import Examples, Indices
from widefed.data.trees import Tree, tree_leaves
from widefed.engine.footprint import Footprint
from widefed.engine.ladder import Ladder
from widefed.engine.learner import Learner, ModelState
from widefed.engine.padding import by_length

if TYPE_CHECKING:
    from widefed.engine.compiled.outputs import CompiledOutputs

BATCH_BYTES = {"cpu": 32 << 20, "cuda": 512 << 20}
# A large model still gets this many rows in a batch, as long as they take at most this many times that.
MIN_BATCH_ROWS, LARGE_BATCH_FACTOR = 32, 4
# The outputs and targets that the loss sees at once. A loss that is not a weighted mean gets more.
BLOCK_BYTES, WHOLE_BLOCK_BYTES = 8 << 20, 512 << 20
# A compiled batch's activations should stay in a core's cache. Data with fewer of them go through the module.
COMPILED_BATCH_BYTES, MAX_COMPILED_ROWS, BYTES_TO_REPAY_COMPILING = 2 << 20, 192, 16 << 20
BATCHES_TO_REPAY_WIDTHS = 16  # Texts need a program for each of several widths.

# It is given a holder, and the outputs and the targets of some of its rows.
Observer = Callable[[int, Any, Tensor], None]
# The holders of some rows, the bounds of each one's rows among them, and the outputs and the targets.
_Block = tuple[list[int], Indices, Any, Tensor]


@dataclass(frozen=True)
class Scores:
    """Sums for each holder, so that pooling gives the scores of all their rows together."""

    examples: NDArray[np.float64]  # As the loss counts them, so without ignored labels.
    loss_sums: NDArray[np.float64]
    answers: NDArray[np.float64]  # 0 where accuracy has no meaning
    right_answers: NDArray[np.float64]

    def by_holder(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Each holder's mean loss and accuracy, NaN where there is none."""
        with np.errstate(invalid="ignore"):
            return self.loss_sums / self.examples, self.right_answers / self.answers

    def pooled(self) -> tuple[float, float]:
        with np.errstate(invalid="ignore"):
            loss = self.loss_sums.sum() / self.examples.sum()
            return float(loss), float(self.right_answers.sum() / self.answers.sum())


class Evaluator:
    """Holds the outputs of one block of rows at a time, so its memory does not grow with the data."""

    _observer: Observer | None = None

    def __init__(self, learner: Learner, footprint: Footprint, data: Examples) -> None:
        self._learner = learner
        self._target: Target | None = None
        self._compiled: CompiledOutputs | None = None
        probes = {rows: _try_forward(learner, data.first_rows(rows)[0]) for rows in (2, 3)}
        # Autograd saves nothing for frozen layers, so the footprint alone would leave them out. A layer
        # holds about three activations at once, and those are the tensors whose size varies with the rows.
        widest = max(probes[3][1] - probes[2][1], default=0) // 3
        per_example = max(footprint.per_example, 3 * widest)
        batch_bytes = BATCH_BYTES[learner.device.type]
        # Evaluation saves nothing for a backward pass, so a deep model needs no more than its widest layer.
        fitting = LARGE_BATCH_FACTOR * batch_bytes // max(1, 3 * widest)
        self._batch_size = max(2, batch_bytes // per_example, min(MIN_BATCH_ROWS, fitting))
        self._compiled_batch_size = min(
            self._batch_size,
            MAX_COMPILED_ROWS,
            max(MIN_BATCH_ROWS, COMPILED_BATCH_BYTES // max(1, 3 * widest)),
        )
        self._fewest_compiled_rows = max(
            (BATCHES_TO_REPAY_WIDTHS if learner.ignores_padding else 2) * self._compiled_batch_size,
            BYTES_TO_REPAY_COMPILING // per_example,
        )
        # Only a tensor with a row for each example can be joined across batches and cut between holders.
        self._by_row = all(
            isinstance(out, Tensor) and out.shape[:1] == (rows,) for rows, (out, _) in probes.items()
        )
        if self._by_row:
            budget = BLOCK_BYTES if learner.labels.decomposes else WHOLE_BLOCK_BYTES
            two_rows = probes[2][0].nbytes + data.first_rows(2)[1].nbytes
            self._block_size = max(2, 2 * budget // max(1, two_rows))

    def compile_for(self, target: Target, ladder: Ladder) -> None:
        """From now on, evaluate large data by a compiled forward pass."""
        if self._by_row:
            self._target, self._step_down = target, ladder.step_down_evaluation

    @contextmanager
    def observed_by(self, observer: Observer) -> Iterator[None]:
        """Within this, `score` shows `observer` its outputs, so that metrics need no pass of their own."""
        self._observer = observer
        try:
            yield
        finally:
            self._observer = None

    def _compiled_outputs(self, model: ModelState, data: Examples, rows: Indices) -> Tensor | None:
        """None if the module has to be used. It gives the same scores, or raises its own error."""
        if not self._target or len(data) < self._fewest_compiled_rows:
            return None
        from widefed.engine.compiled.outputs import CompiledOutputs  # It needs llvmlite.

        self._learner.eval()
        try:
            with as_step_failure():
                self._compiled = self._compiled or CompiledOutputs(
                    self._learner, self._compiled_batch_size, self._target
                )
                return self._compiled(model, data, rows)
        except StepFailed as failure:
            self._target = self._compiled = None
            self._step_down(str(failure))
            return None

    @torch.no_grad()
    def score(self, model: ModelState, data: Examples, units: tuple[float, ...] = (1.0,)) -> Scores:
        """Outputs and targets are multiplied by `units` along their last axis before the loss sees them."""
        loss, labels = self._learner.loss, self._learner.labels
        sums = np.zeros((4, len(data.offsets) - 1))
        blocks = self._joined(model, data) if self._by_row else self._batch_by_batch(model, data)
        for holders, bounds, outputs, targets in blocks:
            # Counted for a whole block, since a holder may have so few rows that calls would take most time.
            answers = np.add.reduceat(labels.correct_by_row(outputs, targets).cpu().numpy(), bounds[:-1], 1)
            sums[2:, holders] += answers
            sizes = np.diff(bounds).tolist()
            pieces = outputs.split(sizes) if self._by_row else [outputs]
            for holder, own, wanted in zip(holders, pieces, targets.split(sizes), strict=True):
                if self._observer:
                    self._observer(holder, own, wanted)
                if weight := labels.weight(wanted):
                    if set(units) != {1.0}:
                        scale = wanted.new_tensor(units, dtype=torch.float64)
                        own, wanted = own.reshape(wanted.shape) * scale, wanted * scale
                    sums[0, holder] += weight
                    sums[1, holder] += float(loss(own, wanted)) * weight
        return Scores(*sums)

    @torch.no_grad()
    def outputs(self, model: ModelState, data: Examples) -> Tensor:
        """For all the rows at once. The model must give a tensor with a row for each example."""
        return self._outputs_of(model, data, data.rows)[0]

    def _outputs_of(self, model: ModelState, data: Examples, rows: Indices) -> list[Tensor]:
        """The outputs and the targets of these rows.

        They are written into one allocation. Small tensors that were kept between batches would split the
        allocator's free memory, so that each batch took new memory for its activations.
        """
        if (outputs := self._compiled_outputs(model, data, rows)) is not None:
            return [outputs, data.targets.index_select(0, torch.from_numpy(rows))]
        if len(rows) >= self._batch_size:
            self._learner.arenas.make_room()
        self._load(model)
        joined: list[Tensor] = []
        order = by_length(data, rows)[0] if self._learner.ignores_padding else None
        for piece in _cut(0, len(rows), self._batch_size):
            places = piece if order is None else order[piece]
            inputs, targets = data.take(rows[places])
            batch = self._learner.forward(inputs), targets
            joined = joined or [each.new_empty((len(rows), *each.shape[1:])) for each in batch]
            for whole, part in zip(joined, batch, strict=True):
                whole[places] = part
        return joined

    def _load(self, model: ModelState) -> None:
        self._learner.load(model)
        self._learner.eval()

    def _joined(self, model: ModelState, data: Examples) -> Iterator[_Block]:
        for block in _cut(0, len(data), self._block_size):
            outputs, targets = self._outputs_of(model, data, data.rows[block])
            bounds = np.clip(data.offsets, block.start, block.stop) - block.start
            yield np.flatnonzero(np.diff(bounds)).tolist(), np.unique(bounds), outputs, targets

    def _batch_by_batch(self, model: ModelState, data: Examples) -> Iterator[_Block]:
        self._load(model)
        for holder, (first, last) in enumerate(itertools.pairwise(data.offsets.tolist())):
            for rows in _cut(first, last, self._batch_size):
                inputs, targets = data.take(data.rows[rows])
                yield [holder], np.array([0, len(targets)]), self._learner.forward(inputs), targets


def _cut(first: int, last: int, size: int) -> Iterator[slice]:
    """Slices of `size` rows. A lone last row joins the slice before it: a batch of one often fails."""
    while first < last:
        stop = last if first + size + 1 >= last else first + size
        yield slice(first, stop)
        first = stop


@torch.no_grad()
def _try_forward(learner: Learner, inputs: Tree) -> tuple[Any, set[int]]:
    """The outputs, and the sizes in bytes of the tensors on the way to them."""
    sizes = {each.nbytes for each in tree_leaves(inputs)}

    def record(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = op(*args, **kwargs)
        sizes.update(tensor.numel() * tensor.element_size() for tensor in tensors_in(result))
        return result

    learner.eval()
    with Intercept(record):
        return learner.forward(inputs), sizes
