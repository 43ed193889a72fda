"""Scaling arrays of inputs."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from widefed import memory
from widefed.data.federation import Indices
from widefed.data.preprocessing import MOST_DEVIATIONS, ArrayInputs
from widefed.data.records import moments
from widefed.errors import InputError

# Takes bytes to the range from −1 to 1.
MID_GREY = 127.5


def arranged(inputs: NDArray[Any], built_in: bool, origin: object) -> NDArray[Any]:
    """Text as its characters' numbers, and images with their channels first.

    `built_in` says that the model is one of widefed's, which take whole numbers as quantities.
    """
    if inputs.dtype.kind == "U" and inputs.ndim == 1 and len(set(np.char.str_len(inputs))) == 1:
        return np.ascontiguousarray(inputs).view("U1").reshape(len(inputs), -1)[:, : len(inputs[0])]
    if inputs.dtype.kind not in "buif":
        raise InputError(f"The inputs in {origin} must be numbers, or texts of one length.")
    if inputs.ndim == 1:
        inputs = inputs[:, None]
    if inputs.dtype == np.uint8 or built_in:
        if inputs.ndim == 3:
            inputs = inputs[:, None]
        elif inputs.ndim == 4 and inputs.shape[3] in (1, 3) and inputs.shape[1] not in (1, 3):
            inputs = inputs.transpose(0, 3, 1, 2)
    quantities = inputs.dtype.kind == "b" or (
        built_in and inputs.dtype.kind != "f" and not _are_pixels(inputs)
    )
    return inputs.astype(np.float64) if quantities else inputs


def _are_pixels(inputs: NDArray[Any]) -> bool:
    return inputs.dtype == np.uint8 and inputs.ndim == 4


@dataclass(frozen=True)
class ArrayFeatures:
    values: NDArray[Any]

    def fit(self, rows: Indices, standardise: bool) -> ArrayInputs:
        values, shape = self.values, self.values.shape[1:]
        if values.dtype.kind == "U":
            return ArrayInputs(shape=shape, alphabet="".join(np.unique(values[rows])))
        if _are_pixels(values):
            mean, deviation = (MID_GREY, MID_GREY) if standardise else (0, 255)
            return ArrayInputs(shape=shape, mean=(mean,), deviation=(deviation,), pixels=True)
        if values.dtype.kind != "f" or not standardise:
            return ArrayInputs(shape=shape)
        # Flat rows are a table's, with a unit for each column. Images and series have one for all.
        groups = values[rows].T if values.ndim == 2 else [values[rows].ravel()]
        means, deviations = zip(*(moments(group, "the inputs") for group in groups), strict=True)
        return ArrayInputs(shape=shape, mean=means, deviation=deviations)

    def encode(self, fitted: ArrayInputs, dtype: torch.dtype) -> Tensor:
        values = self.values
        memory.require(
            values.size * 8, torch.device("cpu"), "holding the data", "Use fewer or smaller examples."
        )
        if fitted.alphabet is not None:
            alphabet = np.array(list(fitted.alphabet))
            return torch.tensor(np.where(np.isin(values, alphabet), np.searchsorted(alphabet, values) + 1, 0))
        if fitted.mean is None or fitted.deviation is None:
            return (
                torch.tensor(values, dtype=dtype) if values.dtype.kind == "f" else torch.tensor(values).long()
            )
        # Doubles are scaled before they are rounded, which keeps the small differences of large values.
        inputs = torch.tensor(values, dtype=torch.float64 if values.dtype.itemsize == 8 else dtype)
        inputs.sub_(inputs.new_tensor(fitted.mean)).div_(inputs.new_tensor(fitted.deviation))
        return inputs.nan_to_num_(0).clamp_(-MOST_DEVIATIONS, MOST_DEVIATIONS).to(dtype).contiguous()
