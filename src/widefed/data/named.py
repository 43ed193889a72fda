"""The built-in data sets. Each is standardised by fixed constants, never by fitted ones."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs
import torch
from numpy.typing import NDArray

from widefed.data.download import OnDownload, download
from widefed.data.federation import Examples, Source
from widefed.data.files.idx import read_published_idx
from widefed.data.preprocessing import ArrayInputs, Preprocessing, Target

IDX_FILES = (
    "train-images-idx3-ubyte",
    "train-labels-idx1-ubyte",
    "t10k-images-idx3-ubyte",
    "t10k-labels-idx1-ubyte",
)


def data_folder(name: str) -> Path:
    root = os.environ.get("WIDEFED_DATA") or platformdirs.user_cache_dir("widefed")
    return Path(root).expanduser() / name


@dataclass(frozen=True, kw_only=True)
class NamedSet:
    """Grey images with ten classes. A pixel becomes (value / max_value − mean) / deviation."""

    name: str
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


class Digits(NamedSet):
    """scikit-learn's 8×8 digits, with every fifth image as the test set."""

    def read(self, report: OnDownload) -> list[NDArray[Any]]:
        from sklearn.datasets import load_digits

        digits = load_digits()
        is_test = np.arange(len(digits.target)) % 5 == 0
        return [array[rows] for rows in (~is_test, is_test) for array in (digits.images, digits.target)]


@dataclass(frozen=True, kw_only=True)
class IdxSet(NamedSet):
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
        download(self.url + archive.name, md5, archive, report)
        return archive


NAMED_SETS = {
    named.name: named
    for named in (
        Digits(name="digits", max_value=16, mean=0.3052, deviation=0.3763),
        IdxSet(
            name="mnist",
            max_value=255,
            mean=0.1307,
            deviation=0.3081,
            url="https://ossci-datasets.s3.amazonaws.com/mnist/",
            archive_md5=(
                "f68b3c2dcbeaaa9fbdd348bbdeb94873",
                "d53e105ee54ea40749a09fcbcd1e9432",
                "9fb629c4189551a2d022fa330f9573f3",
                "ec29112dd5afa0611ce80d1b7f02629c",
            ),
            content_md5=(
                "6bbc9ace898e44ae57da46a324031adb",
                "a25bea736e30d166cdddb491f175f624",
                "2646ac647ad5339dbf082846283269ea",
                "27ae3e4e09519cfbb04c329615203637",
            ),
        ),
        IdxSet(
            name="fashion-mnist",
            max_value=255,
            mean=0.2860,
            deviation=0.3530,
            class_names=(
                *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
                *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
            ),
            url="http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
            archive_md5=(
                "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
                "25c81989df183df01b3e8a0aad5dffbe",
                "bef4ecab320f06d8554ea6380940ec79",
                "bb300cfdad3c16e7a12a480ee83cd310",
            ),
            content_md5=(
                "f4a8712d7a061bf5bd6d2ca38dc4d50a",
                "9018921c3c673c538a1fc5bad174d6f9",
                "8181f5470baa50b63fa0f6fddb340f0a",
                "15d484375f8d13e6eb1aabb0c3f46965",
            ),
        ),
    )
}


def named_source(name: str, natural: bool, dtype: torch.dtype, report: OnDownload) -> Source:
    """A built-in data set. With `natural`, its own writers or roles are its clients."""
    named = NAMED_SETS[name]
    train, test = named.load(dtype, report)
    classes = tuple(named.class_names)
    mean, deviation = named.mean * named.max_value, named.deviation * named.max_value
    inputs = ArrayInputs(shape=train.inputs.shape[1:], mean=(mean,), deviation=(deviation,), pixels=True)
    fitted = Preprocessing(inputs=inputs, target=Target(name="y", classes=classes, labels=True))
    return Source(train, test, class_names=classes, preprocessing=fitted)
