"""The features of a pool's rows, each computed when it is first needed.

Kernels round differently with the shape of a batch and with a row's place in it. So every batch has the same
size, and a row always takes the same place, which gives it the same bits whatever was computed before.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from widefed.compiler.precision import full_precision
from widefed.data.compact import Inputs, blocks_of, first_row, streamed
from widefed.data.federation import Indices
from widefed.data.trees import Tree, tree_map
from widefed.engine.frozen.recording import Recorder
from widefed.engine.padding import cut_to, mask_of, rounded_up
from widefed.errors import InputError
from widefed.randomness import Purpose, fork_global_rngs, stream


@dataclass(frozen=True)
class FrozenPart:
    recorder: Recorder
    like: Sequence[Tensor]  # The features of a few rows.
    batch_size: int
    layout: torch.memory_format = torch.preserve_format  # For images.

    @property
    def row_bytes(self) -> int:
        return sum(each[0].nbytes for each in self.like)

    @torch.no_grad()
    def features(self, inputs: Tree) -> list[Tensor]:
        """The recorder's module must be in evaluation mode."""
        inputs = tree_map(lambda x: x.to(memory_format=self.layout) if x.ndim == 4 else x, inputs)
        features = self.recorder.record(inputs).features
        if [each.shape[1:] for each in features] != [each.shape[1:] for each in self.like]:
            raise InputError(
                "The model's frozen part gives features of another shape for some rows, so they cannot be "
                "reused. Set executor to reference, which runs the whole model on every batch."
            )
        return features


class FeatureStore:
    """`inputs` stands in for the pool's inputs. On a CPU, a row that is never needed takes no memory."""

    def __init__(self, part: FrozenPart, pool: Inputs) -> None:
        self.pool, self._part = pool, part
        self._stored = [each.new_empty((len(pool), *each.shape[1:])) for each in part.like]
        self._is_known = np.zeros(len(pool), bool)
        self.gives_samples = False  # While set, any rows' features will do, so that none are computed.

    def inputs(self) -> Inputs:
        return streamed(len(self.pool), self.read).to(self.pool.device)

    def read(self, rows: Indices) -> Tree:
        source = self._stored
        if self.gives_samples:
            source, rows = list(self._part.like), rows % len(self._part.like[0])
        elif not (is_known := self._is_known[rows]).all():
            with fork_global_rngs(self.pool.device), full_precision(self.pool.device):
                self._compute(np.unique(rows[~is_known]))
        index = torch.from_numpy(rows).to(self.pool.device)
        features = tuple(each.index_select(0, index) for each in source)
        return features if len(features) > 1 else features[0]

    def _compute(self, missing: Indices) -> None:
        kinds = self._kinds
        for kind in np.unique(kinds[missing]).tolist():
            for batch, is_new in self._batches(missing[kinds[missing] == kind], kind):
                inputs = self.pool.index_select(0, torch.from_numpy(batch).to(self.pool.device))
                features = self._part.features(cut_to(inputs, abs(kind)) if kind else inputs)
                for stored, each in zip(self._stored, features, strict=True):
                    stored[batch[is_new]] = each[is_new]
                self._is_known[batch[is_new]] = True

    def _batches(self, missing: Indices, kind: int) -> list[tuple[Indices, Indices]]:
        """Batches that cover `missing`, with the places that hold new rows.

        A place that is left over gets another unknown row, since that costs nothing, or else a repeat.
        """
        size, places = self._part.batch_size, self._places
        count = int(np.bincount(places[missing]).max())
        is_spare = ~self._is_known & (self._kinds == kind)
        is_spare[missing] = False
        rows = np.concatenate([missing, np.flatnonzero(is_spare)[: 2 * count * size]])
        rows = rows[np.argsort(places[rows], kind="stable")]
        turns = np.arange(len(rows)) - np.searchsorted(places[rows], places[rows])
        batches = np.full((count, size), -1)
        batches[turns[turns < count], places[rows[turns < count]]] = rows[turns < count]
        return [(np.where(batch < 0, missing[0], batch), np.flatnonzero(batch >= 0)) for batch in batches]

    @cached_property
    def _places(self) -> Indices:
        """At random, so that any client's rows fill the places evenly."""
        return stream(0, Purpose.SETUP).permutation(len(self.pool)) % self._part.batch_size

    @cached_property
    def _kinds(self) -> Indices:
        """Only rows of one kind share a batch. A text's kind is its width, and any other row's is 0.

        It is negated for a text without padding, since a model may skip the mask of a batch that has none.
        """
        if mask_of(first_row(self.pool)) is None:
            return np.zeros(len(self.pool), np.int64)
        return np.concatenate([self._kinds_of_texts(block) for block in blocks_of(self.pool)])

    def _kinds_of_texts(self, inputs: Tree) -> Indices:
        mask = mask_of(inputs)
        assert mask is not None
        used, full = (mask != 0).cpu().numpy(), mask.shape[1]
        cuts = self._part.recorder.learner.ignores_padding
        by_length = np.array(
            [min(full, rounded_up(length + 1)) if cuts else full for length in range(full + 1)]
        )
        widths = by_length[(used * np.arange(1, full + 1)).max(1)]
        kinds: Indices = np.where(used.all(1), -widths, widths)
        return kinds
