"""The Python objects that some settings take, beside the values that `config/settings.py` declares.

They stand here because that module must load without PyTorch. After a change, run `make keywords`.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import pandas as pd
import torch
from torch import Tensor, nn

from widefed.algorithms.fedavg import FedAvg


class Dataset(Protocol):
    """A Dataset of PyTorch or of Hugging Face."""

    def __getitem__(self, index: Any, /) -> Any: ...


class Partitions(Protocol):
    """A Partitioner or a FederatedDataset of Flower."""

    def load_partition(self, partition_id: int, /) -> Any: ...


PathLike = str | os.PathLike[str]
Model = nn.Module
Table = pd.DataFrame | Dataset
Examples = Table | tuple[Any, Any] | Mapping[Any, Any]
Data = Examples | Sequence[Examples] | Partitions
Loss = Callable[[Any, Any], Tensor]
Augment = Callable[[Any], Any]
Algorithm = FedAvg | type[FedAvg]
Optimizer = Callable[..., torch.optim.Optimizer]
MetricFunctions = Mapping[str, Callable[[Any, Any], float | Tensor]]
Metrics = MetricFunctions | Sequence[str | MetricFunctions]


class ObjectType(NamedTuple):
    alias: str  # Its name in this module.
    description: str


OBJECT_TYPES = {
    "data": ObjectType(
        "Data",
        "a DataFrame; a list or dict with an (inputs, targets) pair or a Dataset for each client; one such "
        "entry, to be partitioned; or Flower's partitions",
    ),
    "test": ObjectType("Examples", "a DataFrame, an (inputs, targets) pair or a Dataset"),
    "public": ObjectType("Table", "a DataFrame or a Hugging Face Dataset"),
    "augment": ObjectType("Augment", "a function of one client's batch of inputs"),
    "model": ObjectType("Model", "an nn.Module, which is left untouched"),
    "loss": ObjectType("Loss", "a function from (output, target) to the mean loss"),
    "algorithm": ObjectType("Algorithm", "a class or an object that extends `widefed.algorithms.FedAvg`"),
    "metrics": ObjectType("Metrics", "a dict of named functions of a whole set's outputs and targets"),
    "optimizer": ObjectType(
        "Optimizer", "a class of torch.optim, or a function from parameters to an optimiser"
    ),
}
