"""A model's outputs for many rows, from a compiled forward pass for each width of text and each branch."""

from collections import defaultdict
from collections.abc import Iterator
from operator import itemgetter

import numpy as np
import torch
from torch import Tensor

from widefed.compiler.cpu.targets import Target
from widefed.compiler.graphs import Unsupported
from widefed.data.compact import row_bytes
from widefed.data.federation import Examples, Indices
from widefed.data.trees import Tree, tree_map
from widefed.engine.compiled.forward import CompiledForward
from widefed.engine.ladder import VARIABLE_CHANGES
from widefed.engine.learner import Learner, ModelState
from widefed.engine.padding import by_length, cut_to, rounded_up
from widefed.engine.stacked.side_effects import outside_state

DECODED_BYTES = 16 << 20  # Of inputs that are not stored as one tensor.
# Shorter texts get a narrower program only after this many batches, so that few are compiled.
FEWEST_BATCHES_OF_A_WIDTH = 8


class CompiledOutputs:
    def __init__(self, learner: Learner, batch_size: int, target: Target) -> None:
        self._learner, self._batch_size, self._target = learner, batch_size, target
        self._passes: dict[int | None, list[CompiledForward]] = defaultdict(list)
        self._traced_with = outside_state(learner)  # The variables whose values are fixed in the graphs.

    def __call__(self, model: ModelState, data: Examples, rows: Indices) -> Tensor:
        """Raises `Unsupported` if the module has to be used."""
        if changed := self._traced_with.changed():
            raise Unsupported(VARIABLE_CHANGES.format(changed[0].path))
        if isinstance(data.inputs, Tensor) and data.inputs.is_contiguous():
            return self._outputs(model, data.inputs, rows, None)
        joined = None
        for places, width in self._pieces(data, rows):
            taken = data.take(rows[places])[0]
            inputs = tree_map(Tensor.contiguous, cut_to(taken, width) if width else taken)
            outputs = self._outputs(model, inputs, np.arange(len(places)), width)
            joined = outputs.new_empty((len(rows), *outputs.shape[1:])) if joined is None else joined
            joined[places] = outputs
        assert joined is not None
        return joined

    def _pieces(self, data: Examples, rows: Indices) -> Iterator[tuple[Indices, int | None]]:
        """Positions among the rows that are decoded together, with the width to which their texts are cut."""
        size = self._batch_size
        most = size * max(torch.get_num_threads(), DECODED_BYTES // (size * row_bytes(data.inputs)))
        if not self._learner.ignores_padding:
            yield from (
                (np.arange(first, min(first + most, len(rows))), None) for first in range(0, len(rows), most)
            )
            return
        order, lengths = by_length(data, rows)
        widths = [rounded_up(length) for length in lengths[order[::size]].tolist()]
        first = 0
        while first < len(widths):
            count = min(most // size, max(FEWEST_BATCHES_OF_A_WIDTH, widths[first:].count(widths[first])))
            yield order[first * size : (first + count) * size], widths[first]
            first += count

    def _outputs(self, model: ModelState, inputs: Tree, rows: Indices, width: int | None) -> Tensor:
        """The last batch is filled up with the first rows."""
        batches = np.resize(rows, (-(-len(rows) // self._batch_size), self._batch_size))
        passes, left, parts = self._passes[width], np.arange(len(batches)), []
        while len(left):
            first = batches[left[:1]]
            forward = next((each for each in passes if each.suits(inputs, first)[0]), None)
            if forward is None:
                sample = tree_map(itemgetter(first[0]), inputs)
                passes.append(forward := CompiledForward(self._learner, model, sample, self._target))
            suits = forward.suits(inputs, batches[left])
            if not suits[0]:
                raise Unsupported("the model's branches differ from call to call")
            parts.append((left[suits], forward(model, inputs, batches[left[suits]])))
            left = left[~suits]
        positions, outputs = zip(*parts, strict=True)
        joined = outputs[0] if len(parts) == 1 else torch.cat(outputs)[np.argsort(np.concatenate(positions))]
        return joined.flatten(0, 1)[: len(rows)]
