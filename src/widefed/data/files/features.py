"""Scaling arrays of inputs."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from widefed.data.compact import Inputs, compact_if_large
from widefed.data.federation import Indices
from widefed.data.preprocessing import MAX_DEVIATIONS, ArrayInputs
from widefed.data.records import array_moments
from widefed.data.tensors import require_room
from widefed.errors import InputError

# Maps bytes to the range from −1 to 1.
MID_GREY = 127.5


def to_model_layout(inputs: NDArray[Any], as_images: bool, origin: object) -> NDArray[Any]:
    """Split texts into characters, and put the channels of images first."""
    if inputs.dtype.kind == "U" and inputs.ndim == 1 and len(set(np.char.str_len(inputs))) == 1:
        return np.ascontiguousarray(inputs).view("U1").reshape(len(inputs), -1)[:, : len(inputs[0])]
    if inputs.dtype.kind not in "buif":
        raise InputError(f"The inputs in {origin} must be numbers, or texts of one length.")
    if inputs.ndim == 1:
        inputs = inputs[:, None]
    if inputs.dtype == np.uint8 or as_images:
        if inputs.ndim == 3:
            inputs = inputs[:, None]
        elif inputs.ndim == 4 and inputs.shape[3] in (1, 3) and inputs.shape[1] not in (1, 3):
            inputs = inputs.transpose(0, 3, 1, 2)
    return inputs


def are_pixels(inputs: NDArray[Any]) -> bool:
    return inputs.dtype == np.uint8 and inputs.ndim == 4


def kind_of(values: NDArray[Any]) -> str:
    return "text" if values.dtype.kind == "U" else "bytes" if are_pixels(values) else "numbers"


@dataclass(frozen=True)
class ArrayFeatures:
    values: NDArray[Any]
    built_in_model: bool = False  # Such a model takes integers as quantities, not as tokens.

    @property
    def are_quantities(self) -> bool:
        return self.values.dtype.kind in "fb" or (self.built_in_model and kind_of(self.values) == "numbers")

    def fit(self, rows: Indices, standardise: bool) -> ArrayInputs:
        values, shape = self.values, self.values.shape[1:]
        if values.dtype.kind == "U":
            return ArrayInputs(shape=shape, alphabet="".join(np.unique(values[rows])))
        if are_pixels(values):
            mean, deviation = (MID_GREY, MID_GREY) if standardise else (0, 255)
            return ArrayInputs(shape=shape, mean=(mean,), deviation=(deviation,), pixels=True)
        if not self.are_quantities or not standardise:
            return ArrayInputs(shape=shape)
        means, deviations = array_moments(values[rows], "the inputs")
        return ArrayInputs(shape=shape, mean=means, deviation=deviations)

    def encode(self, fitted: ArrayInputs, dtype: torch.dtype) -> Inputs:
        values = self.values
        if fitted.alphabet is not None:
            require_room(values.size * 8)
            alphabet = np.array(list(fitted.alphabet))
            return torch.tensor(np.where(np.isin(values, alphabet), np.searchsorted(alphabet, values) + 1, 0))
        # PyTorch has no extended precision, and cannot index unsigned types wider than a byte.
        native = np.promote_types(values.dtype, np.int8) if values.itemsize > 1 else values.dtype
        native = np.dtype(np.float64) if native.itemsize > 8 else native.newbyteorder("=")
        stored = torch.from_numpy(np.require(values, native, ["C", "W"]))
        # Doubles are scaled before they are rounded, which keeps the small differences of large values.
        is_narrow = values.itemsize < 8 and (values.dtype.kind == "f" or are_pixels(values))
        working = dtype if is_narrow else torch.float64
        unscaled = dtype if self.are_quantities else torch.int64

        def decode(rows: Tensor) -> Tensor:
            if fitted.mean is None or fitted.deviation is None:
                return rows.to(unscaled, copy=True)
            inputs = rows.to(working, copy=True)
            inputs.sub_(inputs.new_tensor(fitted.mean)).div_(inputs.new_tensor(fitted.deviation))
            if fitted.pixels and rows.dtype == torch.uint8:
                return inputs.to(dtype)
            if rows.is_floating_point():
                inputs.nan_to_num_(0)
            return inputs.clamp_(-MAX_DEVIATIONS, MAX_DEVIATIONS).to(dtype)

        return compact_if_large([stored], decode, "Use fewer or smaller examples.")
