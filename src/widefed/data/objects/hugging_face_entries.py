"""Entries from Hugging Face Datasets whose inputs are images, tokens or arrays, or come from a transform."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow.compute as pc
import torch
from PIL import Image
from torch import Tensor

from widefed.data.federation import Indices
from widefed.data.files.features import MID_GREY
from widefed.data.files.images import PixelFormat, common_format, decode_images
from widefed.data.generators import Generators
from widefed.data.objects.arrow import ArrowColumns, Kind, as_numbers, kinds_of
from widefed.data.objects.collation import MASK, TOKENS, ModelSignature
from widefed.data.objects.columns import Column, Columns, has_rows, values_of
from widefed.data.objects.datasets import Allowance, DatasetReader
from widefed.data.objects.entry import Entry
from widefed.data.objects.hugging_face import has_transform, shared_class_names, whole_column
from widefed.data.objects.parts import Part
from widefed.data.preprocessing import ArrayInputs
from widefed.data.records import natural_order
from widefed.data.tasks import require_classes
from widefed.errors import InputError
from widefed.randomness import Purpose
from widefed.text import listed

TOKEN_COLUMNS = (
    TOKENS,
    MASK,
    "token_type_ids",
    "position_ids",
    "decoder_input_ids",
    "decoder_attention_mask",
)
IMAGE_COLUMNS = ("img", "image")


def first_item(dataset: Any) -> Mapping[str, Any]:
    """Reading it leaves the random generators as they were."""
    with Generators(dataset).keyed(0, Purpose.SETUP):
        item: Mapping[str, Any] = dataset[0]
    return item


def visible_kinds(dataset: Any) -> dict[str, Kind]:
    """What the columns hold that the Dataset's format or transform gives."""
    if has_transform(dataset):
        return {name: _kind_of(value) for name, value in first_item(dataset).items()}
    shown = dataset.column_names if dataset.format["output_all_columns"] else dataset.format["columns"]
    return {name: kind for name, kind in kinds_of(dataset).items() if name in shown}


def _kind_of(value: object) -> Kind:
    if isinstance(value, Image.Image):
        return "image"
    inner = value
    while isinstance(inner, list) and inner:
        inner = inner[0]
    is_array = isinstance(inner, np.ndarray | np.generic) and inner.dtype.kind in "buif"
    if is_array or isinstance(inner, Tensor | int | float | list):
        return "array" if has_rows(value) else "number"
    return "text" if isinstance(value, str) else "other"


def choose_inputs(kinds: Mapping[str, Kind], model: ModelSignature) -> list[str]:
    """Those that the model's forward names, or else a tokeniser's, or else the image, or else the arrays."""
    arrays = [name for name, kind in kinds.items() if kind in ("image", "array")]
    images = [name for name in arrays if kinds[name] == "image"]
    named = [
        name for name in kinds if name in (model.keywords or ()) and kinds[name] not in ("text", "other")
    ]
    if set(named) & set(arrays):
        return named
    if TOKENS in arrays:
        return [name for name in arrays if name in TOKEN_COLUMNS]
    # A transform may have added a tensor beside the image that it was made from.
    if "pixel_values" in arrays:
        return ["pixel_values"]
    if len(chosen := [name for name in arrays if name in IMAGE_COLUMNS] or images) > 1:
        raise InputError(f"The Dataset has several columns of images: {listed(chosen)}. Drop all but one.")
    if not arrays:
        raise InputError(
            "The Dataset gives no image, tokens or array to predict from, only "
            f"{listed(kinds) or 'its target'}."
        )
    return chosen or arrays


def pixel_scaling(shape: Sequence[int]) -> ArrayInputs:
    """As for a folder of images."""
    return ArrayInputs(shape=tuple(shape), mean=(MID_GREY,), deviation=(MID_GREY,), pixels=True)


def scaled_pixels(pixels: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Bytes go to the range from −1 to 1. Images of a higher depth keep their values."""
    return pixels.to(dtype).sub_(MID_GREY).div_(MID_GREY) if pixels.dtype == torch.uint8 else pixels


class HuggingFaceEntries:
    """Reads all the parts alike. The training parts decide the images' size, unless they are secret."""

    def __init__(
        self,
        parts: Sequence[Part],
        inputs: Mapping[str, Kind],
        target: str,
        image_size: int | None,
        keeps_bytes: bool,
        rows_are_secret: bool,
    ) -> None:
        """With `keeps_bytes`, images are left for the caller to scale, which saves memory."""
        self._inputs, self._target, self._keeps_bytes = inputs, target, keeps_bytes
        parts = [part for part in parts if len(part.examples)]
        self.class_names = shared_class_names(parts, target)
        self.has_text_labels = kinds_of(parts[0].examples).get(target) == "text"
        if self.has_text_labels and rows_are_secret:
            raise InputError(
                "With privacy, the classes cannot be taken from the clients' rows. Name them with "
                f"dataset.cast_column({target!r}, ClassLabel(names=[…]))."
            )
        if self.has_text_labels:
            texts = (pc.unique(whole_column(part, target).cast("string")).to_pylist() for part in parts)
            self.class_names = natural_order(set(itertools.chain(*texts)))
            require_classes(len(self.class_names), target)
        self._numbers = {name: number for number, name in enumerate(self.class_names or ())}
        self.pixel_format: PixelFormat | None = None
        if images := [name for name, kind in inputs.items() if kind == "image"]:
            if rows_are_secret:
                parts = [part for part in parts if part.split != "train" and part.client is None]
            else:
                parts = [part for part in parts if part.split == "train"] or parts
            if parts:
                sources = itertools.chain.from_iterable(self._images(part, images) for part in parts)
                self.pixel_format = common_format(sources, image_size)
            elif image_size:
                self.pixel_format = PixelFormat(3, image_size, image_size, high_depth=False)
            else:
                raise InputError(
                    "With privacy, the images' size and channels cannot be taken from the clients' rows. "
                    "Give a test set to take them from, or set image_size, which reads the images in "
                    "colour."
                )
        elif image_size:
            raise InputError("image_size applies to images, and the Dataset gives none that are not tensors.")

    def _images(self, part: Part, names: list[str]) -> Any:
        if has_transform(part.examples):  # Its first image stands for all, which saves a pass.
            return [image for name, image in first_item(part.examples).items() if name in names]
        self._require_columns(part)
        return ArrowColumns(part.examples, names, part.owner).images()

    def _require_columns(self, part: Part) -> None:
        found = visible_kinds(part.examples)
        for name, kind in self._inputs.items():
            if found.get(name) != kind:
                raise InputError(
                    f"{part.owner} has no {kind} column {name!r}, as the training data have. Give it the "
                    "same columns, and the same map or transform."
                )

    def entry(self, part: Part, allowance: Allowance) -> Entry:
        dataset = part.examples
        if not len(dataset):
            return Entry(part.owner, torch.empty(0), lambda rows: {}, {})
        self._require_columns(part)
        if has_transform(dataset):
            entry = DatasetReader(dataset, part.owner, self._as_record).entry(allowance)
            stored = (
                self._targets(part)
                if kinds_of(dataset).get(self._target) in ("number", "array", "text")
                else None
            )
            if stored is None or not torch.equal(
                values_of(stored).double(), values_of(entry.targets).double()
            ):
                self.class_names = None  # They do not describe the labels that the transform gives.
            return entry
        columns = ArrowColumns(dataset, list(self._inputs), part.owner)

        def read(rows: Indices) -> Columns:
            read = columns.read(rows, self.pixel_format)
            for name, kind in self._inputs.items():
                if kind == "image" and not self._keeps_bytes:
                    read[name] = scaled_pixels(values_of(read[name]))
            return read

        return Entry(part.owner, self._targets(part), read, columns.lengths(), is_record=True)

    def _targets(self, part: Part) -> Column:
        kind, where = kinds_of(part.examples)[self._target], f"{part.owner}: the target {self._target!r}"
        if kind not in (("text",) if self.has_text_labels else ("number", "array")):
            raise InputError(
                f"{where} must hold numbers, lists of numbers or class names, in every split alike."
            )
        cells = whole_column(part, self._target)
        if self.has_text_labels:
            return torch.tensor([self._numbers[name] for name in cells.cast("string").to_pylist()])
        return as_numbers(cells, where)

    def _as_record(self, item: Mapping[str, Any]) -> dict[str, Any]:
        record = {name: item[name] for name in self._inputs}
        for name, value in record.items():
            if self.pixel_format and isinstance(value, Image.Image):
                record[name] = scaled_pixels(torch.from_numpy(decode_images([value], self.pixel_format)))[0]
        if self._target not in item:
            raise InputError(f"The Dataset's transform gives no {self._target!r}, only {listed(item)}.")
        label = item[self._target]
        return {**record, "labels": self._numbers.get(label, label) if isinstance(label, str) else label}
