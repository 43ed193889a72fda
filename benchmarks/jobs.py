"""The jobs that widefed is timed on. Their inputs are random, of the real shapes. It uses nothing of widefed.

job = JOBS["resnet8-bn"]
widefed.run(model=job.model(), data=job.client_data(), **job.settings(), rounds=3)
"""

from collections.abc import Callable
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import job_models as models
import numpy as np
import torch
from loop_client import Config, Data, Examples
from torch import Tensor, nn
from torch.utils._pytree import tree_map


@dataclass(frozen=True)
class Job:
    make_model: Callable[[], nn.Module]
    shape: tuple[int, ...]  # Of one input.
    clients: int
    rows: int  # Of a client, on average.
    config: Config
    vocabulary: int = 0  # Without one, the inputs are real numbers.
    sigma: float = 0.0  # The standard deviation of the logarithms of the clients' sizes.
    test_rows: int = 0

    def model(self, seed: int = 0) -> nn.Module:
        torch.manual_seed(seed)
        return self.make_model()

    def data(self) -> Data:
        """Under `mse`, an input is its own target."""
        generator = torch.Generator().manual_seed(0)

        def examples(count: int) -> tuple[Tensor, Tensor]:
            if self.vocabulary:
                inputs = torch.randint(self.vocabulary, (count, *self.shape), generator=generator)
            else:
                inputs = torch.randn(count, *self.shape, generator=generator)
            labels = torch.randint(10, (count,), generator=generator)
            return inputs, inputs if self.config.loss == "mse" else labels

        shares = np.random.default_rng(0).lognormal(0, self.sigma, self.clients)
        offsets = np.cumsum([0, *np.ceil(self.rows * shares / shares.mean()).astype(int)])
        return Data(
            examples(offsets[-1]), offsets, {"test": examples(self.test_rows)} if self.test_rows else {}
        )

    def client_data(self) -> list[Examples]:
        return split_by_client(self.data())

    def settings(self) -> dict[str, Any]:
        """The keywords of `widefed.run`, but for the model and the data."""
        config = self.config
        return {
            "per_round": config.per_round or "all",
            "local_epochs": config.epochs,
            "batch_size": config.batch_size,
            "optimizer": config.optimizer + (f":momentum={config.momentum}" if config.momentum else ""),
            "lr": config.lr,
            "weight_decay": config.weight_decay,
            "loss": config.loss,
            "test_share": 0,
            "device": "cpu",
        }

    def inputs_of_widefed(self) -> dict[str, Any]:
        """The other keywords of `widefed.run`."""
        data = self.data()
        return {"model": self.model(), "data": split_by_client(data)} | data.scored


def split_by_client(data: Data) -> list[Examples]:
    spans = map(slice, data.offsets, data.offsets[1:])
    return [tree_map(itemgetter(span), data.train) for span in spans]


def sgd(batch_size: int, **options: Any) -> Config:
    return Config(batch_size, "sgd", lr=0.01, **options)


def adam(batch_size: int, **options: Any) -> Config:
    return Config(batch_size, "adam", lr=0.001, **options)


DIGIT, IMAGE = (1, 28, 28), (3, 32, 32)
# Ten jobs as the field runs them. Every client trains in every round, for one epoch.
TEN = {
    "mlp-sgd": Job(models.mlp, DIGIT, 10, 600, sgd(10)),
    "mlp-adam": Job(models.mlp, DIGIT, 10, 600, adam(10, weight_decay=1e-4)),
    "mlp-momentum": Job(models.mlp, DIGIT, 10, 640, sgd(32, momentum=0.9, weight_decay=1e-4)),
    "lenet-cifar": Job(models.lenet, IMAGE, 10, 640, sgd(64, momentum=0.9, weight_decay=1e-5)),
    "cifar-cnn": Job(models.cifar_cnn, IMAGE, 20, 50, sgd(10)),
    "resnet8-bn": Job(models.resnet8, IMAGE, 10, 96, sgd(32, momentum=0.9, weight_decay=1e-4)),
    "resnet18-gn": Job(models.resnet18, IMAGE, 4, 40, sgd(20, weight_decay=1e-4)),
    "char-lstm": Job(models.char_lstm, (80,), 10, 30, sgd(10), vocabulary=80),
    "transformer": Job(models.TextTransformer, (32,), 10, 160, adam(16), vocabulary=2000),
    "tabular-bn": Job(models.tabular, (50,), 20, 640, adam(32)),
}
# These show whether the speed carries over to other layers and cohorts, so do not tune to them.
OTHER = {
    "cnn-1d": Job(models.sensor_cnn, (9, 128), 10, 256, adam(32)),
    "mobilenet": Job(models.mobilenet, IMAGE, 6, 64, sgd(32, momentum=0.9, weight_decay=4e-5)),
    "gru": Job(models.word_gru, (40,), 10, 96, adam(16), vocabulary=1000),
    "vit": Job(models.VisionTransformer, IMAGE, 6, 64, Config(32, "adamw", lr=0.001, weight_decay=0.05)),
    "vgg-bn": Job(models.vgg, IMAGE, 6, 64, sgd(32, momentum=0.9, weight_decay=5e-4)),
    "unet": Job(models.UNet, IMAGE, 8, 48, adam(16, loss="mse")),
    "mlp-unequal": Job(models.mlp, DIGIT, 20, 300, sgd(20), sigma=1.0),
    "cnn-unequal": Job(models.lenet, IMAGE, 20, 200, sgd(32, momentum=0.9), sigma=1.0),
    "one-client": Job(models.cifar_cnn, IMAGE, 10, 320, sgd(32, momentum=0.9, per_round=1)),
}
JOBS = TEN | OTHER
