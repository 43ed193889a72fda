"""Predicting the next character. The windows of a text overlap, so they are never stored one by one."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from widefed.data.compact import CompactInputs
from widefed.data.federation import Examples, Indices

WINDOW = 80
# The characters that a row covers, with its target. Rows this far apart have none in common.
SPAN = WINDOW + 1


class WindowInputs(CompactInputs):
    """Row i is text[i : i + WINDOW]. What is stored is a view of the text, with a stride of one character."""

    @classmethod
    def of(cls, text: Tensor) -> Self:
        return cls([text.unfold(0, WINDOW, 1)], lambda rows: rows.to(torch.int64).contiguous())

    @property
    def _text(self) -> Tensor:
        return self.stored[0].as_strided((len(self) + WINDOW - 1,), (1,))

    @property
    def nbytes(self) -> int:
        return self._text.nbytes

    def to(self, device: torch.device) -> Self:
        """Moving the view itself would copy each character once for every window that has it."""
        return replace(self, stored=[self._text.to(device).unfold(0, WINDOW, 1)])


@dataclass(frozen=True)
class Windows(Examples):
    """Examples whose row numbers are positions in a text. Consecutive rows form a passage."""

    @classmethod
    def of(cls, text: NDArray[np.uint8]) -> Self:
        """`text` holds the characters' numbers, from 1. A target is the next character's, from 0."""
        numbers = torch.from_numpy(text)
        return cls.in_order(WindowInputs.of(numbers[:-1]), numbers[WINDOW:].long() - 1)

    def split(
        self,
        share: float,
        streams: Iterator[np.random.Generator],
        choose: Callable[[Indices, int, np.random.Generator], tuple[Indices, Indices]],
    ) -> tuple[Self, Self]:
        """Rows that `choose` drew at random would overlap the kept ones."""
        return self.ends_held_out(share)

    def ends_held_out(self, share: float) -> tuple[Self, Self]:
        """Hold out the last `share` of each passage's characters, whoever has its rows.

        The held-out windows share no character with each other or with a kept one. A passage stays whole
        if its share is too short for a window, or would leave none.
        """
        rows = np.sort(self.rows)
        is_kept, is_held = np.zeros((2, len(self.targets)), bool)
        for passage in np.split(rows, 1 + np.flatnonzero(np.diff(rows) > 1)):
            characters = len(passage) + WINDOW
            cut = characters - round(share * characters)
            if min(cut, characters - cut) < SPAN:
                cut = characters
            is_kept[passage[: cut - WINDOW]] = True
            is_held[passage[cut::SPAN]] = True
        return self.only(is_kept), self.only(is_held)


def scored_rows(examples: Examples) -> Examples:
    """The rows to score a model on: all of them, but of a text only each holder's every SPAN-th window."""
    if not isinstance(examples, Windows):
        return examples
    place = np.arange(len(examples)) - np.repeat(examples.offsets[:-1], examples.sizes)
    is_dense = np.isin(examples.rows + 1, examples.rows).any()
    is_scored = np.zeros(len(examples.targets), bool)
    is_scored[examples.rows[place % SPAN == 0]] = True
    return examples.only(is_scored) if is_dense else examples
