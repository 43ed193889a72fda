"""CIFAR-10 and CIFAR-100, from their author's binary archives or from folders of PNG files."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from widefed.data.download import OnDownload, Published, members_of
from widefed.data.federation import Source
from widefed.data.files.array_set import visible
from widefed.data.reading import reading_as
from widefed.data.sets.base import NamedSet, data_folder, images_in_order, labelled_source, pixel_scaling
from widefed.data.sets.cache import Arrays, decoded_once
from widefed.errors import InputError
from widefed.text import count, listed

SHAPE = 3, 32, 32
PIXELS = 3 * 32 * 32
SPLITS = "train", "test"


@dataclass(frozen=True, kw_only=True)
class Cifar(NamedSet):
    archive: Published
    members: Sequence[Sequence[str]]  # The archive's files for each of SPLITS.
    classes_member: str
    label_bytes: int  # A record has these and then its pixels. The last of them is its class.
    classes: int
    per_class: Sequence[int]  # The images in each of SPLITS.
    mean: Sequence[float]
    deviation: Sequence[float]

    def source(self, natural: bool, dtype: torch.dtype, report: OnDownload) -> Source:
        folder = data_folder(self.name)
        if not (folder / self.archive.name).is_file() and any((folder / each).is_dir() for each in SPLITS):
            classes, arrays = self._read_folders(folder)
        else:
            classes, arrays = self._read_archive(self.archive.verified(folder, report))
        scaling = pixel_scaling(SHAPE, self.mean, self.deviation)
        train, test = (images_in_order(arrays[f"x_{s}"], arrays[f"y_{s}"], scaling, dtype) for s in SPLITS)
        return labelled_source(train, test, scaling, classes)

    def _read_archive(self, path: Path) -> tuple[list[str], Arrays]:
        wanted = [self.classes_member, *(name for names in self.members for name in names)]
        contents = {name: file.read() for name, file in members_of(path, wanted)}
        arrays: Arrays = {}
        for split, names in zip(SPLITS, self.members, strict=True):
            records = np.frombuffer(b"".join(contents.pop(name) for name in names), np.uint8)
            records = records.reshape(-1, self.label_bytes + PIXELS)
            arrays[f"x_{split}"] = records[:, self.label_bytes :].copy().reshape(-1, *SHAPE)
            arrays[f"y_{split}"] = records[:, self.label_bytes - 1].copy()
        return contents[self.classes_member].decode().split(), arrays

    def _read_folders(self, folder: Path) -> tuple[list[str], Arrays]:
        """The archives number their classes in alphabetical order too."""
        remedy = (
            f"Give {folder} all of {self.name} as train/CLASS/*.png and test/CLASS/*.png, or put "
            f"{self.archive.name} there. For other images, give their folder as data."
        )
        train, test = (_files_by_class(folder / split) for split in SPLITS)
        for split, found, expected in zip(SPLITS, (train, test), self.per_class, strict=True):
            if len(found) != self.classes:
                classes = count(len(found), "class", "classes")
                raise InputError(f"{folder / split} has {classes}, not {self.classes}. {remedy}")
            for name, own in found.items():
                if len(own) != expected:
                    images = count(len(own), "PNG file")
                    raise InputError(f"{folder / split / name} has {images}, not {expected:,}. {remedy}")
        if differing := sorted(train.keys() ^ test.keys()):
            raise InputError(f"Only one of train and test has the classes {listed(differing)}. {remedy}")
        files = [[file for own in found.values() for file in own] for found in (train, test)]

        def decode() -> Arrays:
            return {f"x_{split}": _read_pngs(own, remedy) for split, own in zip(SPLITS, files, strict=True)}

        arrays = decoded_once(self.name, files[0] + files[1], decode)
        for split, repeats in zip(SPLITS, self.per_class, strict=True):
            arrays[f"y_{split}"] = np.repeat(np.arange(self.classes, dtype=np.uint8), repeats)
        return list(train), arrays


def _files_by_class(folder: Path) -> dict[str, list[Path]]:
    with reading_as("a folder of images", folder):
        classes = sorted(each for each in visible(folder) if each.is_dir()) if folder.is_dir() else []
        return {each.name: [file for file in visible(each) if file.suffix == ".png"] for each in classes}


def _read_pngs(files: Sequence[Path], remedy: str) -> np.ndarray:
    pixels = np.empty((len(files), *SHAPE), np.uint8)
    errors = SyntaxError, Image.DecompressionBombError
    for row, file in zip(pixels, files, strict=True):
        with reading_as("a PNG image", file, *errors), Image.open(file, formats=["PNG"]) as image:
            if image.size != SHAPE[1:]:
                raise InputError(f"{file} has {image.width}×{image.height} pixels, not 32×32. {remedy}")
            row[:] = np.asarray(image.convert("RGB")).transpose(2, 0, 1)
    return pixels
