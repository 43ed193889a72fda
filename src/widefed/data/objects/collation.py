"""Giving all entries' rows the form that the model takes: a tensor, dict or tuple, padded on the right."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from widefed.data.objects.columns import (
    Column,
    Columns,
    Key,
    LengthRange,
    Sequences,
    length_range,
    spanning,
    values_of,
)
from widefed.data.objects.entry import Entry
from widefed.data.trees import Tree
from widefed.errors import InputError
from widefed.text import listed

TOKENS, MASK = "input_ids", "attention_mask"
# The label that PyTorch's cross-entropy ignores.
IGNORED = -100
AS_A_DICT = "Give the inputs as a dict, to which an attention_mask is added for your model to apply"


@dataclass(frozen=True)
class ModelSignature:
    """What is known of a model's inputs before it is built."""

    name: str | None  # None for every built-in model that takes only one tensor.
    keywords: tuple[str, ...] | None = None  # The names of its arguments in order, if they are known.
    takes_tokens: bool = False  # Whether it takes input_ids with an attention_mask.
    pad_id: Callable[[], int | None] = field(default=lambda: None, compare=False)  # If it declares one.

    def takes_bare(self, key: Key) -> bool:
        """Whether a record's only input is passed by position, so that its name does not matter."""
        if not self.keywords:
            return self.keywords is None and key != TOKENS
        return key not in self.keywords or (key == self.keywords[0] and MASK not in self.keywords)


@dataclass(frozen=True)
class Collation:
    widths: Mapping[Key, int] = field(default_factory=dict)  # The length that each sequence is brought to.
    lead: Key = None  # The column of `widths` that has the tokens, and that the mask describes.
    pad_id: int | None = None  # Without one, the tokens are padded with 0.
    adds_mask: bool = False
    renamed: Mapping[Key, Key] = field(default_factory=dict)
    target_width: int | None = None

    def inputs(self, columns: Columns) -> Tree:
        """A column that is not among `widths` is passed on as it is."""
        tensors: dict[Key, Any] = {self.renamed.get(key, key): column for key, column in columns.items()}
        for key, width in self.widths.items():
            fill = (self.pad_id or 0) if key == self.lead else 0
            tensors[self.renamed.get(key, key)] = _padded(columns[key], width, fill)
        if self.adds_mask:
            tensors[MASK] = self._mask(columns)
            return dict(sorted(tensors.items()))
        if None not in tensors:
            return tuple(tensors.values()) if 0 in tensors else tensors
        if self.widths and self.pad_id is None:
            width = self.widths[self.lead]
            if not _padded(columns[self.lead], width, 1).all():
                raise InputError(
                    "The sequences differ in length and use the token 0, so the model could not tell "
                    f"padding from it. {AS_A_DICT}, or set padding_idx in its nn.Embedding."
                )
        return tensors[None]

    def targets(self, column: Column) -> Tensor:
        values = values_of(column)
        if self.target_width is not None:
            values = _padded(column, self.target_width, IGNORED)
        return values

    def _mask(self, columns: Columns) -> Tensor:
        lengths = _lengths(columns[self.lead])
        for key in self.widths:
            if not _lengths(columns[key]).equal(lengths):
                raise InputError(
                    f"{self.lead!r} and {key!r} differ in length within an example, so one attention_mask "
                    "cannot describe both. Add an attention_mask, and a mask for the other sequence."
                )
        return (torch.arange(self.widths[self.lead]) < lengths[:, None]).long()


def _lengths(column: Column) -> Tensor:
    return column.lengths if isinstance(column, Sequences) else torch.full((len(column),), column.shape[1])


def _padded(column: Column, width: int, fill: int) -> Tensor:
    values = values_of(column)[:, :width]
    if fill:  # It may not fit a narrow type.
        values = values.long()
    padded = values.new_full((len(values), width, *values.shape[2:]), fill)
    padded[:, : values.shape[1]] = values
    if fill:
        padded[torch.arange(width) >= _lengths(column)[:, None]] = fill
    return padded


def fit_collation(
    entries: Sequence[Entry], model: ModelSignature, max_length: int | None, pads_fully: bool
) -> Collation:
    """For entries that are not empty. With `pads_fully`, no row affects the length that another gets."""
    first = entries[0]
    for entry in entries:
        if entry.lengths.keys() != first.lengths.keys():
            raise mismatch(entry.owner, first.owner, "inputs", _form(entry.lengths), _form(first.lengths))
    keys = list(first.lengths)
    is_bare = keys == [None] or (first.is_record and len(keys) == 1 and model.takes_bare(keys[0]))
    collation = Collation(renamed={keys[0]: None} if is_bare else {})
    ranges = {key: spanning(*(entry.lengths[key] for entry in entries)) for key in keys}
    padded = _sequence_keys(entries, ranges, model, is_bare, cuts=max_length is not None)
    for entry in entries:
        for key, column in entry.first_row.items():
            ours, theirs = (describe(each, key in padded) for each in (column, first.first_row[key]))
            if ours != theirs:
                role = "inputs" if key is None else f"inputs[{key!r}]"
                raise mismatch(entry.owner, first.owner, role, ours, theirs)
    if model.name is None and (padded or not is_bare):
        found = "differ in length" if is_bare else f"are {_form(first.lengths)}"
        raise InputError(
            f"A built-in model takes one tensor whose rows have one shape, and these inputs {found}. Set "
            "model to your own module or to hf:NAME, or give one such tensor."
        )

    def width(lengths: LengthRange) -> int:
        if pads_fully and not max_length:
            raise InputError(
                "With privacy, the length that sequences are padded to cannot be taken from the clients' "
                "rows. Set max_length."
            )
        return max_length if pads_fully and max_length else min(lengths[1], max_length or lengths[1])

    if padded:
        collation = _with_padding(collation, first.first_row, {k: width(ranges[k]) for k in padded}, model)
    elif max_length:
        raise InputError("max_length applies to texts and to sequences of tokens, and the data hold neither.")
    targets = spanning(*(length_range(entry.targets) for entry in entries))
    is_ragged = any(isinstance(entry.targets, Sequences) for entry in entries)
    if is_ragged or (padded and targets == ranges[collation.lead]):
        if not any(values_of(entry.targets).is_floating_point() for entry in entries):
            return replace(collation, target_width=width(targets))
        if targets[0] != targets[1]:
            raise InputError(
                "The targets are reals that differ in length, and only labels can be padded. Pad them "
                "yourself, and give a loss that leaves the padding out."
            )
    return collation


def _sequence_keys(
    entries: Sequence[Entry], ranges: dict[Key, LengthRange], model: ModelSignature, is_bare: bool, cuts: bool
) -> list[Key]:
    """The columns to pad or cut. Entries that merely disagree on a number of features have none."""
    varying = [key for key, (shortest, longest) in ranges.items() if shortest != longest]
    first_row = entries[0].first_row
    if cuts and (known := ranges.get(MASK) or ranges.get(TOKENS)):
        return [key for key in ranges if key in varying or ranges[key] == known]
    if MASK in ranges or any(len(set(entry.lengths[key])) > 1 for entry in entries for key in varying):
        return varying
    are_tokens = bool(varying) and all(_are_tokens(first_row[key]) for key in varying)
    knows_padding = isinstance(next(iter(ranges)), str) and not is_bare
    return varying if are_tokens and (knows_padding or model.pad_id() is not None) else []


def _are_tokens(column: Column) -> bool:
    values = values_of(column)
    return values.ndim == 2 and not values.is_floating_point()


def lead_among(sequences: Sequence[Key]) -> Key:
    return min(sequences, key=lambda key: (key != TOKENS, key == MASK), default=None)


def _with_padding(
    collation: Collation, first_row: Columns, widths: dict[Key, int], model: ModelSignature
) -> Collation:
    lead = lead_among(list(widths))
    has_tokens = _are_tokens(first_row[lead]) and lead != MASK
    collation = replace(collation, widths=widths, lead=lead, pad_id=model.pad_id() if has_tokens else None)
    if isinstance(collation.renamed.get(lead, lead), str):
        return replace(collation, adds_mask=MASK not in first_row)
    if isinstance(lead, int) or not has_tokens:
        raise InputError(
            f"The inputs differ in length, and the model could not tell padding from them. {AS_A_DICT}."
        )
    return replace(collation, renamed={lead: TOKENS}, adds_mask=True) if model.takes_tokens else collation


def _form(columns: Mapping[Key, object]) -> str:
    if None in columns:
        return "one tensor"
    return f"a tuple of {len(columns)}" if 0 in columns else f"a dict of {listed(map(str, columns))}"


def describe(column: Column, is_padded: bool = False) -> str:
    values = values_of(column)
    shape = [str(size) for size in values.shape[1:]]
    if is_padded and shape:
        shape[0] = "length"
    return f"{'reals' if values.is_floating_point() else 'integers'} of shape [{', '.join(shape)}]"


def mismatch(owner: str, other: str, role: str, ours: str, theirs: str) -> InputError:
    return InputError(f"{owner} has {role} that are {ours}, but {other[0].lower()}{other[1:]} has {theirs}.")
