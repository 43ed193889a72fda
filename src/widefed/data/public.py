"""Rows that are not secret, from which a run takes all that it would otherwise fit on the clients' rows."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from widefed.data.compact import blocks_of
from widefed.data.files.features import ArrayFeatures, are_pixels
from widefed.data.layout import format_of
from widefed.data.paths import read_records
from widefed.data.preprocessing import Preprocessing
from widefed.data.reading import NO_GROUP, Reading, names_in
from widefed.data.records import Records, Targets, listed, quoted
from widefed.data.tables.encoding import renumbered
from widefed.data.tables.formats import TableSource
from widefed.errors import InputError


def read_public(public: TableSource, data: TableSource, reading: Reading, built_in: bool) -> Records:
    """Its rows belong to no client."""
    if (format_of(public) == "table") != (format_of(data) == "table"):
        raise InputError(
            f"public must be in the same format as data ({format_of(data)}), and it is {format_of(public)}."
        )
    paths = [each.resolve() for each in (public, data) if isinstance(each, Path)]
    if public is data or (
        len(paths) == 2 and (paths[0].is_relative_to(paths[1]) or paths[1].is_relative_to(paths[0]))
    ):
        raise InputError(
            "public must be kept apart from data: whatever is fitted on it is published with the model."
        )
    try:
        return read_records(
            public,
            None,
            replace(
                reading, client_column=None, drop=None, group=NO_GROUP if format_of(data) == "table" else None
            ),
            built_in,
            ignored=[reading.client_column or "", reading.group or "", *names_in(reading.drop)],
        )
    except InputError as error:
        raise InputError(f"In public: {error}") from error.__cause__


def conformed(records: Records, public: Records, letter_case: str | None) -> Records:
    """The clients' records, with their classes numbered as the public ones are."""
    ours, theirs = (_form(each) for each in (records, public))
    if ours != theirs:
        raise InputError(f"The examples in data are {ours}, but those in public are {theirs}.")
    notes = [*(f"From public: {note}" for note in public.notes), *records.notes]
    return replace(
        records, targets=_numbered_as_public(records.targets, public.targets, letter_case), notes=notes
    )


def require_no_copies(records: Records, public: Records, fitted: Preprocessing) -> None:
    """Where the clients' rows mostly differ from each other, public ones do not match them by chance."""

    def digests(each: Records) -> NDArray[np.int64]:
        blocks = blocks_of(each.features.encode(fitted.inputs, torch.float32))
        return np.array([hash(row.tobytes()) for block in blocks for row in block.numpy()])

    distinct, counts = np.unique(digests(records)[~records.tested], return_counts=True)
    copied = np.isin(digests(public), distinct)
    if (counts == 1).sum() > 0.9 * counts.sum() and copied.mean() > 0.5:
        raise InputError(
            f"{copied.sum():,} of the {len(copied):,} rows in public are clients' rows, and whatever is "
            "fitted on them is published with the model. Use made-up rows, or take these out of data."
        )


def _form(records: Records) -> str:
    targets = f"targets of shape {list(records.targets.values.shape[1:])}"
    if not isinstance(records.features, ArrayFeatures):
        return f"rows with {targets}"
    values = records.features.values
    kind = (
        "reals"
        if records.features.are_quantities
        else "text"
        if values.dtype.kind == "U"
        else "whole numbers"
    )
    return f"{'bytes' if are_pixels(values) else kind} of shape {list(values.shape[1:])} with {targets}"


def _numbered_as_public(targets: Targets, public: Targets, letter_case: str | None) -> Targets:
    if targets.classes is None or public.classes is None:
        if targets.task == "classification" and targets.values.max() != public.values.max():
            raise InputError("The largest label in public must be the largest in data.")
        return targets
    numbered, stray = renumbered(targets, public.classes, letter_case)
    if stray is not None:
        raise InputError(
            f"data has the class {quoted(stray)}, and public has only {listed(public.classes)}. "
            "Add a row of it there, or if the target is a quantity, set task to regression."
        )
    return replace(numbered, name=public.name)
