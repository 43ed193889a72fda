"""Every client's rows, concatenated once, with offsets that say who holds which."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Indices = NDArray[np.int64]


def offsets_of(sizes: Sequence[int] | Indices) -> Indices:
    return np.concatenate([[0], np.cumsum(sizes)]).astype(np.int64)


@dataclass(frozen=True)
class Examples:
    """Inputs and targets. Holder k has the rows from `offsets[k]` up to `offsets[k + 1]`."""

    inputs: Tensor
    targets: Tensor
    offsets: Indices

    @classmethod
    def pooled(cls, inputs: Tensor, targets: Tensor) -> Self:
        return cls(inputs, targets, offsets_of([len(inputs)]))

    def __len__(self) -> int:
        return len(self.inputs)

    @property
    def sizes(self) -> Indices:
        return np.diff(self.offsets)

    @property
    def has_labels(self) -> bool:
        """Whether each row's target is one class number."""
        return self.targets.dtype == torch.int64 and self.targets.ndim == 1

    def span(self, holder: int) -> range:
        return range(self.offsets[holder], self.offsets[holder + 1])

    def regroup(self, holdings: Sequence[Indices]) -> Self:
        """New holders, each with the listed rows."""
        rows = torch.from_numpy(np.concatenate(holdings)).to(self.inputs.device)
        offsets = offsets_of([len(held) for held in holdings])
        return type(self)(self.inputs[rows], self.targets[rows], offsets)

    def to(self, device: torch.device, dtype: torch.dtype, real_inputs: bool = False) -> Self:
        """Move to `device`. Real numbers take `dtype`; labels and, unless asked, integer inputs do not."""
        input_type = dtype if real_inputs or self.inputs.is_floating_point() else self.inputs.dtype
        target_type = dtype if self.targets.is_floating_point() else self.targets.dtype
        inputs, targets = self.inputs.to(device, input_type), self.targets.to(device, target_type)
        return replace(self, inputs=inputs.contiguous(), targets=targets.contiguous())

    def first_rows(self, count: int) -> tuple[Tensor, Tensor]:
        """A copy of a batch to try a model on. Rows repeat if there are too few."""
        rows = torch.arange(count, device=self.inputs.device) % len(self)
        return self.inputs[rows], self.targets[rows]


@dataclass(frozen=True)
class Federation:
    """All the data of a run. `train` and `validation` have a holder for each of `names`."""

    names: list[str]
    train: Examples
    test: Examples | None = None
    validation: Examples | None = None
    class_names: Sequence[str] | None = None

    @property
    def splits(self) -> list[Examples]:
        return [split for split in (self.train, self.validation, self.test) if split is not None]

    def to(self, device: torch.device, dtype: torch.dtype, real_inputs: bool) -> Self:
        def move(split: Examples) -> Examples:
            return split.to(device, dtype, real_inputs)

        test, validation = (split and move(split) for split in (self.test, self.validation))
        return replace(self, train=move(self.train), test=test, validation=validation)

    def hold_out(self, share: float, rng: np.random.Generator) -> Self:
        """Move `share` of each client's rows to validation, leaving each at least one to train on."""
        kept, held = [], []
        for client in range(len(self.names)):
            span = self.train.span(client)
            rows = span.start + rng.permutation(len(span))
            count = max(0, min(round(share * len(rows)), len(rows) - 1))
            held.append(rows[:count])
            kept.append(rows[count:])
        return replace(self, train=self.train.regroup(kept), validation=self.train.regroup(held))

    def fingerprint(self) -> str:
        """A digest that changes with any value, name or assignment of rows."""
        digest = hashlib.sha256(repr(self.names).encode())
        for split in self.splits:
            digest.update(split.offsets.tobytes())
            for tensor in (split.inputs, split.targets):
                digest.update(f"{tensor.dtype}{list(tensor.shape)}".encode())
                digest.update(tensor.cpu().flatten().view(torch.uint8).numpy().data)
        return digest.hexdigest()
