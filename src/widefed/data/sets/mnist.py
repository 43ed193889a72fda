"""MNIST, and the other sets of grey images in ten classes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from widefed.data.assignment import read_assignment
from widefed.data.download import OnDownload, Published
from widefed.data.federation import Examples, Source
from widefed.data.files.idx import read_published_idx
from widefed.data.partitions import by_client
from widefed.data.preprocessing import ArrayInputs
from widefed.data.records import natural_codes
from widefed.data.sets.base import NamedSet, data_folder, labelled_source

IDX_FILES = (
    "train-images-idx3-ubyte",
    "train-labels-idx1-ubyte",
    "t10k-images-idx3-ubyte",
    "t10k-labels-idx1-ubyte",
)
WRITERS_TABLE = "train-writers.csv"
WRITER_COLUMN = 2


@dataclass(frozen=True, kw_only=True)
class GreySet(NamedSet):
    """A pixel becomes (value / max_value − mean) / deviation."""

    max_value: int
    mean: float
    deviation: float
    class_names: Sequence[str] = tuple("0123456789")

    def read(self, report: OnDownload) -> list[NDArray[Any]]:
        """The raw training images, their labels, the raw test images and their labels."""
        raise NotImplementedError

    def load(self, dtype: torch.dtype, report: OnDownload) -> tuple[Examples, Examples]:
        def standardise(images: NDArray[Any], labels: NDArray[Any]) -> Examples:
            pixels = torch.tensor(images).to(dtype).div_(self.max_value).sub_(self.mean).div_(self.deviation)
            return Examples.in_order(pixels.unsqueeze(1), torch.tensor(labels, dtype=torch.int64))

        arrays = self.read(report)
        return standardise(*arrays[:2]), standardise(*arrays[2:])

    def source(self, natural: bool, dtype: torch.dtype, report: OnDownload) -> Source:
        train, test = self.load(dtype, report)
        mean, deviation = self.mean * self.max_value, self.deviation * self.max_value
        inputs = ArrayInputs(shape=train.inputs.shape[1:], mean=(mean,), deviation=(deviation,), pixels=True)
        return labelled_source(train, test, inputs, self.class_names)


class Digits(GreySet):
    """scikit-learn's 8×8 digits, with every fifth image as the test set."""

    def read(self, report: OnDownload) -> list[NDArray[Any]]:
        # Importing scikit-learn takes longer than training does. A row of its file is 64 pixels and a label.
        file = distribution("scikit-learn").locate_file("sklearn/datasets/data/digits.csv.gz")
        table = np.loadtxt(str(file), np.uint8, delimiter=",")
        images, labels = table[:, :-1].reshape(-1, 8, 8), table[:, -1]
        is_test = np.arange(len(table)) % 5 == 0
        return [array[rows] for rows in (~is_test, is_test) for array in (images, labels)]


@dataclass(frozen=True, kw_only=True)
class IdxSet(GreySet):
    """Four IDX files. The checksums of the archives and of their contents follow `IDX_FILES`."""

    url: str
    archive_md5: Sequence[str]
    content_md5: Sequence[str]

    def read(self, report: OnDownload) -> list[NDArray[Any]]:
        return [
            read_published_idx(self._locate(stem, archive, report), content)
            for stem, archive, content in zip(IDX_FILES, self.archive_md5, self.content_md5, strict=True)
        ]

    def _locate(self, stem: str, md5: str, report: OnDownload) -> Path:
        folder = data_folder(self.name)
        archive = folder / f"{stem}.gz"
        # Unpacking tools that restore the name stored in MNIST's archives write "images.idx3-ubyte".
        for path in (folder / stem, folder / stem.replace("-idx", ".idx"), archive):
            if path.is_file():
                return path
        return Published(self.url + archive.name, f"md5:{md5}").located(folder, report)


@dataclass(frozen=True, kw_only=True)
class Mnist(IdxSet):
    """QMNIST's labels have MNIST's training images in the same order, and say who wrote each."""

    qmnist_labels: Published
    qmnist_content_md5: str

    @property
    def has_clients(self) -> bool:
        return True

    def source(self, natural: bool, dtype: torch.dtype, report: OnDownload) -> Source:
        source = super().source(natural, dtype, report)
        if not natural:
            return source
        names, owners = natural_codes(self._writers(source, report).tolist())
        return replace(
            source, names=names, train=by_client(source.train, source.train.rows, owners, len(names))
        )

    def _writers(self, source: Source, report: OnDownload) -> NDArray[np.str_]:
        folder = data_folder(f"{self.name}-writers")
        for table in (folder / WRITERS_TABLE, folder / f"{WRITERS_TABLE}.gz"):
            if table.is_file():
                names, held = read_assignment(table, source)
                return np.array(names)[held.holders[np.argsort(held.rows)]]
        labels = read_published_idx(self.qmnist_labels.located(folder, report), self.qmnist_content_md5)
        return labels[:, WRITER_COLUMN].astype(str)
