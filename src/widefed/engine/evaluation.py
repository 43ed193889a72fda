"""Evaluating a model on each client's rows."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from widefed.compiler.failures import StepFailed, as_step_failure
from widefed.compiler.graphs import Unsupported
from widefed.compiler.torch_internals import Intercept, tensors_in
from widefed.data.federation import Examples, Indices
from widefed.data.trees import Tree, tree_leaves
from widefed.engine.footprint import Footprint
from widefed.engine.ladder import VARIABLE_CHANGES, Ladder
from widefed.engine.learner import Learner, ModelState
from widefed.engine.padding import MASK
from widefed.engine.stacked.forward import StackedForward
from widefed.errors import one_line

BATCH_BYTES = {"cpu": 32 << 20, "cuda": 512 << 20}
# A large model still gets this many rows in a batch, as long as they take at most this many times that.
MIN_BATCH_ROWS, LARGE_BATCH_FACTOR = 32, 4
# The outputs and targets that the loss sees at once. A loss that is not a weighted mean gets more.
BLOCK_BYTES, WHOLE_BLOCK_BYTES = 8 << 20, 512 << 20
MASKS_AT_ONCE = 1024

# It is given a holder, and the outputs and the targets of some of its rows.
Observer = Callable[[int, Any, Tensor], None]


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
        self._traced: StackedForward | None = None
        probes = {rows: _try_forward(learner, data.first_rows(rows)[0]) for rows in (2, 3)}
        # Autograd saves nothing for frozen layers, so the footprint alone would leave them out. A layer
        # holds about three activations at once, and those are the tensors whose size varies with the rows.
        widest = max(probes[3][1] - probes[2][1], default=0) // 3
        per_example = max(footprint.per_example, 3 * widest)
        batch_bytes = BATCH_BYTES[learner.device.type]
        # Evaluation saves nothing for a backward pass, so a deep model needs no more than its widest layer.
        fitting = LARGE_BATCH_FACTOR * batch_bytes // max(1, 3 * widest)
        self._batch_size = max(2, batch_bytes // per_example, min(MIN_BATCH_ROWS, fitting))
        # Only a tensor with a row for each example can be joined across batches and cut between holders.
        self._by_row = all(
            isinstance(out, Tensor) and out.shape[:1] == (rows,) for rows, (out, _) in probes.items()
        )
        if self._by_row:
            budget = BLOCK_BYTES if learner.labels.decomposes else WHOLE_BLOCK_BYTES
            two_rows = probes[2][0].nbytes + data.first_rows(2)[1].nbytes
            self._block_size = max(2, 2 * budget // max(1, two_rows))

    @torch.no_grad()
    def trace(self, data: Examples, ladder: Ladder) -> None:
        """From now on, run full batches on the CPU through a traced forward pass with the stack's kernels."""
        self._step_down = ladder.step_down_evaluation
        # A graph would unroll a recurrent layer, which PyTorch runs many times faster as one operation.
        is_recurrent = any(isinstance(layer, nn.RNNBase) for layer in self._learner.module.modules())
        # Batches of texts are cut to different lengths, so one trace would not serve them.
        suits = self._by_row and self._learner.device.type == "cpu" and not self._learner.ignores_padding
        if suits and not is_recurrent and len(data.inputs) >= 2 * self._batch_size:
            try:
                self._traced = StackedForward(self._learner, data, self._batch_size)
                self._batch_size = self._traced.batch_size
            except Unsupported as error:
                self._step_down(str(error))
            except Exception as error:
                self._step_down(f"the forward pass could not be traced ({one_line(error)})")

    @contextmanager
    def observed_by(self, observer: Observer) -> Iterator[None]:
        """Within this, `score` shows `observer` its outputs, so that metrics need no pass of their own."""
        self._observer = observer
        try:
            yield
        finally:
            self._observer = None

    def _outputs(self, inputs: Tree, rows: int) -> Any:
        if self._traced and rows == self._batch_size:
            try:
                with as_step_failure():
                    return self._traced(inputs)
            except StepFailed as failure:  # The module itself gives the same scores, or raises its own error.
                self._traced = None
                self._step_down(f"the traced forward pass failed ({failure})")
        return self._learner.forward(inputs)

    def _load(self, model: ModelState) -> None:
        self._learner.load(model)
        self._learner.eval()
        if self._traced and (changed := self._traced.traced_with.changed()):
            self._traced = None
            self._step_down(VARIABLE_CHANGES.format(changed[0].path))
        if self._traced:
            self._traced.refresh()

    @torch.no_grad()
    def outputs(self, model: ModelState, data: Examples) -> Tensor | None:
        """The outputs for `data`, or None unless the model returns one tensor with a row for each example."""
        self._load(model)
        return self._outputs_of(data, slice(0, len(data)))[0] if self._by_row else None

    @torch.no_grad()
    def score(self, model: ModelState, data: Examples, units: tuple[float, ...] = (1.0,)) -> Scores:
        """Outputs and targets are multiplied by `units` along their last axis before the loss sees them."""
        self._load(model)
        loss, labels = self._learner.loss, self._learner.labels
        sums = np.zeros((4, len(data.offsets) - 1))
        for holder, outputs, targets in self._joined(data) if self._by_row else self._batch_by_batch(data):
            if self._observer:
                self._observer(holder, outputs, targets)
            weight = labels.weight(targets)
            if not weight:
                continue
            answers = labels.count_correct(outputs, targets)
            if set(units) != {1.0}:
                scale = targets.new_tensor(units, dtype=torch.float64)
                outputs, targets = outputs.reshape(targets.shape) * scale, targets * scale
            sums[:, holder] += weight, float(loss(outputs, targets)) * weight, *answers
        return Scores(*sums)

    def _outputs_of(self, data: Examples, block: slice) -> list[Tensor]:
        """The outputs and the targets of these rows.

        They are written into one allocation. Small tensors that were kept between batches would split the
        allocator's free memory, so that each batch took new memory for its activations.
        """
        joined: list[Tensor] = []
        rows = data.rows[block]
        order = _by_length(data, rows) if self._learner.ignores_padding else None
        for piece in _cut(0, len(rows), self._batch_size):
            places = piece if order is None else order[piece]
            inputs, targets = data.take(rows[places])
            batch = self._outputs(inputs, len(targets)), targets
            joined = joined or [each.new_empty((len(rows), *each.shape[1:])) for each in batch]
            for whole, part in zip(joined, batch, strict=True):
                whole[places] = part
        return joined

    def _joined(self, data: Examples) -> Iterator[tuple[int, Tensor, Tensor]]:
        size = self._block_size
        if size > self._batch_size:  # Only whole batches take the traced forward pass.
            size -= size % self._batch_size
        for block in _cut(0, len(data), size):
            outputs, targets = self._outputs_of(data, block)
            bounds = np.clip(data.offsets, block.start, block.stop) - block.start
            for holder in np.flatnonzero(np.diff(bounds)).tolist():
                own = slice(bounds[holder], bounds[holder + 1])
                yield holder, outputs[own], targets[own]

    def _batch_by_batch(self, data: Examples) -> Iterator[tuple[int, Any, Tensor]]:
        for holder, (first, last) in enumerate(itertools.pairwise(data.offsets.tolist())):
            for rows in _cut(first, last, self._batch_size):
                inputs, targets = data.take(data.rows[rows])
                yield holder, self._learner.forward(inputs), targets


def _by_length(data: Examples, rows: Indices) -> Indices:
    """For padded texts, an order of `rows` in which a batch needs little padding."""
    inputs: Iterator[Any] = (data.take(rows[piece])[0] for piece in _cut(0, len(rows), MASKS_AT_ONCE))
    lengths = torch.cat([each[MASK].count_nonzero(1) for each in inputs])
    return np.argsort(lengths.cpu().numpy(), kind="stable")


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
