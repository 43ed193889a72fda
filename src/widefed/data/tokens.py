"""Texts as tokens. They are stored end to end, and padded on the right for a model."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from widefed.data.compact import LARGEST_DECODED_BYTES, CompactInputs, Inputs, as_inputs, row_bytes
from widefed.data.federation import Indices, offsets_of
from widefed.data.preprocessing import TextInputs
from widefed.errors import InputError
from widefed.text import count

BYTES = "bytes"
# The default max_length of a model that has no limit of its own.
USUAL_MAX_LENGTH = 512
TEXTS_AT_ONCE = 256
# A tokeniser reads a whole text before it cuts it, so it is given only this many characters for each token.
MAX_CHARACTERS_PER_TOKEN = 100
SEPARATOR = b"\xff"  # UTF-8 never uses this byte.


class Encoding(NamedTuple):
    """One example's tokens."""

    ids: Sequence[int] | NDArray[np.int32]
    type_ids: Sequence[int] | None  # Which text of a pair each token is from, if the model takes that.
    was_cut: bool


@dataclass(frozen=True)
class Tokeniser(ABC):
    name: str
    max_length: int
    # Whether to pad to `max_length`, so that no text affects another's inputs. Otherwise to the longest.
    pads_fully: bool = False
    padding_id: int = 0
    vocabulary: str | None = None

    @abstractmethod
    def added_tokens(self, is_pair: bool) -> int:
        """The number of tokens that mark an example's start, middle and end."""

    @abstractmethod
    def encode(self, columns: Sequence[list[str]]) -> list[Encoding]:
        """The examples of one column of texts, or of a pair of columns, cut to `max_length`."""

    def fit(self, columns: Sequence[str], longest: int) -> TextInputs:
        return TextInputs(
            columns=tuple(columns),
            tokeniser=self.name,
            vocabulary=self.vocabulary,
            padding_id=self.padding_id,
            max_length=self.max_length,
            length=self.max_length if self.pads_fully else longest,
        )


@dataclass(frozen=True)
class ByteTokeniser(Tokeniser):
    """A token is a UTF-8 byte plus 1, and 0 pads. Nothing is fitted, so nothing is revealed."""

    def added_tokens(self, is_pair: bool) -> int:
        return len(SEPARATOR) * is_pair

    def encode(self, columns: Sequence[list[str]]) -> list[Encoding]:
        return [self._encode([text.encode() for text in texts]) for texts in zip(*columns, strict=True)]

    def _encode(self, texts: list[bytes]) -> Encoding:
        was_cut = len(SEPARATOR.join(texts)) > self.max_length
        if len(texts) == 2:  # The longer text of a pair is cut first.
            room = self.max_length - len(SEPARATOR)
            texts[0] = texts[0][: max(room - len(texts[1]), room // 2)]
        kept = np.frombuffer(SEPARATOR.join(texts)[: self.max_length], np.uint8)
        return Encoding(kept.astype(np.int32) + 1, None, was_cut)


@dataclass(frozen=True, eq=False)
class Tokens:
    """Every example's tokens, end to end."""

    tokeniser: Tokeniser
    ids: Tensor
    type_ids: Tensor | None
    lengths: Indices
    was_cut: NDArray[np.bool_]

    @classmethod
    def of(cls, columns: Sequence[Sequence[str]], tokeniser: Tokeniser) -> Self:
        """A text without tokens gets one of padding, unmasked, since a model must have something to read."""
        if tokeniser.max_length < (least := tokeniser.added_tokens(len(columns) == 2) + len(columns)):
            raise InputError(f"max_length must be at least {least}, to leave room for a token of each text.")
        most = MAX_CHARACTERS_PER_TOKEN * tokeniser.max_length
        ids, type_ids, was_cut = [], [], []
        lengths: list[int] = []
        for first in range(0, len(columns[0]), TEXTS_AT_ONCE):
            texts = [column[first : first + TEXTS_AT_ONCE] for column in columns]
            block = tokeniser.encode([[text[:most] for text in column] for column in texts])
            rows = [each.ids if len(each.ids) else [tokeniser.padding_id] for each in block]
            ids.append(np.concatenate(rows, dtype=np.int32))
            if block[0].type_ids is not None:
                type_ids.append(np.concatenate([each.type_ids or [0] for each in block]).astype(np.int8))
            lengths += map(len, rows)
            for each, *own in zip(block, *texts, strict=True):
                was_cut.append(each.was_cut or max(map(len, own)) > most)
        types = torch.from_numpy(np.concatenate(type_ids)) if type_ids else None
        return cls(
            tokeniser, torch.from_numpy(np.concatenate(ids)), types, np.array(lengths), np.array(was_cut)
        )

    @property
    def longest(self) -> int:
        return int(self.lengths.max())

    def inputs(self, length: int) -> Inputs:
        """Dicts of tensors, padded to `length`. If they are large, they are padded a batch at a time."""

        def padded(starts: Tensor, lengths: Tensor) -> dict[str, Tensor]:
            positions = torch.arange(length)
            mask = positions < lengths.cpu()[:, None]
            index = (starts.cpu()[:, None] + positions) * mask
            batch = {"input_ids": self.ids[index].where(mask, self.tokeniser.padding_id)}
            batch["attention_mask"] = mask
            if self.type_ids is not None:
                batch["token_type_ids"] = self.type_ids[index] * mask
            return {name: each.to(starts.device, torch.int64) for name, each in batch.items()}

        stored = [torch.from_numpy(each) for each in (offsets_of(self.lengths)[:-1], self.lengths)]
        compact = CompactInputs(stored, padded)  # type: ignore[arg-type]
        return compact if len(compact) * row_bytes(compact) > LARGEST_DECODED_BYTES else as_inputs(compact[:])

    def describe(self) -> str:
        name = self.tokeniser.name
        unit = "bytes" if name == BYTES else f"tokens of {name}"
        return f"Lengths, in {unit}: median {np.median(self.lengths):,.0f}, longest {self.longest:,}."

    def notes_on_cuts(self) -> list[str]:
        if not (cut := int(self.was_cut.sum())):
            return []
        return [
            f"Cut to max_length, {self.tokeniser.max_length:,}: {cut:,} of "
            f"{count(len(self.lengths), 'text')}."
        ]
