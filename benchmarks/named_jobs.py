"""Jobs on a real data set and a built-in model, which widefed is given by name."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import job_models as models
import numpy as np
import torch
from jobs import DIGIT, Job, sgd
from loop_client import Data


@dataclass(frozen=True)
class NamedJob(Job):
    model_name: str = ""
    data_name: str = "mnist"
    arrays: Path | None = None  # The folder in which `save_arrays` leaves the rows for the other simulators.

    def inputs_of_widefed(self) -> dict[str, Any]:
        return {"model": self.model_name, "data": self.data_name, "clients": self.clients}

    def save_arrays(self) -> None:
        """The same standardised pixels as widefed's, shuffled so that equal cuts are IID."""
        from widefed.data.named import NAMED_SETS

        splits = NAMED_SETS[self.data_name].load(torch.float32, lambda *_: None)
        for name, split in zip(("train", "test"), splits, strict=True):
            order = np.random.default_rng(0).permutation(len(split))
            for part in ("inputs", "targets"):
                np.save(self.arrays / f"{name}-{part}.npy", getattr(split, part).numpy()[order])

    def data(self) -> Data:
        """The arrays are mapped, so that workers share one copy."""
        train, test = (
            tuple(
                torch.from_numpy(np.load(self.arrays / f"{name}-{part}.npy", mmap_mode="c"))
                for part in ("inputs", "targets")
            )
            for name in ("train", "test")
        )
        return Data(train, np.arange(self.clients + 1) * len(train[1]) // self.clients, {"test": test})


def on_mnist(name: str, model: Any, epochs: int) -> NamedJob:
    return NamedJob(
        model, DIGIT, 100, 600, sgd(10, per_round=10, epochs=epochs), test_rows=10_000, model_name=name
    )


MLP2 = on_mnist("mlp2", models.mlp, epochs=5)
CNN1 = on_mnist("cnn1", partial(models.mnist_cnn, 5, 10, 50), epochs=5)
CNN2 = on_mnist("cnn2", partial(models.mnist_cnn, 32, 64, 512), epochs=1)
DIGITS = NamedJob(
    models.digits_mlp,
    (1, 8, 8),
    10,
    144,
    sgd(10, epochs=5),
    test_rows=360,
    model_name="mlp1",
    data_name="digits",
)
