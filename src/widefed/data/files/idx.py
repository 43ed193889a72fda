"""The IDX format of MNIST and its relatives."""

import gzip
import hashlib
import io
import math
import re
import zlib
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from widefed.data.download import DAMAGED_REMEDY, differs_from_published
from widefed.data.files.array_set import ArraySet, require_array
from widefed.data.reading import reading_as
from widefed.errors import InputError, one_line

# Well above the largest published file, so that a wrong archive is refused before it fills memory.
MAX_PUBLISHED_BYTES = 1 << 27
TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
IMAGES_NAME = re.compile(r"images([-.])idx\d(-ubyte)?(\.gz)?$")


def _open(path: Path) -> IO[bytes] | gzip.GzipFile:
    return gzip.open(path) if path.suffix == ".gz" else path.open("rb")


def read_idx(path: Path) -> NDArray[Any]:
    with reading_as("IDX", path), _open(path) as file:
        return _parse(file, path)


def _parse(file: IO[bytes] | gzip.GzipFile, path: Path) -> NDArray[Any]:
    """Two zero bytes, a type, a number of axes, their sizes as big-endian 32-bit integers, and the values."""
    start = file.read(4)
    if len(start) < 4 or start[:2] != b"\0\0" or start[2] not in TYPES:
        raise ValueError("it does not start as IDX files do")
    kind = np.dtype(TYPES[start[2]])
    shape = np.frombuffer(file.read(4 * start[3]), ">u4", start[3]).tolist()
    size = math.prod(shape) * kind.itemsize
    require_array(shape, kind.itemsize, path)
    content = file.read(size + 1)
    if len(content) != size:
        raise ValueError(f"its length does not fit its shape, {shape}")
    return np.frombuffer(content, kind).reshape(shape).astype(kind.newbyteorder("="))


def read_published_idx(path: Path, md5: str) -> NDArray[Any]:
    """A file, gzipped or not, whose decompressed content has a known checksum."""
    try:
        with _open(path) as file:
            content = file.read(MAX_PUBLISHED_BYTES)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path} is damaged or unreadable ({one_line(error)}). {DAMAGED_REMEDY}") from None
    if hashlib.md5(content, usedforsecurity=False).hexdigest() != md5:
        raise differs_from_published(path)
    return _parse(io.BytesIO(content), path)


def read_idx_images(path: Path, is_test: bool = False) -> ArraySet:
    """The images, and the labels from the file of the matching name if that exists."""
    images = read_idx(path)
    if "emnist" in path.name.lower() and images.ndim == 3:  # It stores each image column by column.
        images = images.transpose(0, 2, 1)
    labels = _existing(path.with_name(IMAGES_NAME.sub(r"labels\1idx1\2", path.name)))
    return ArraySet(path, images, None if labels is None else read_idx(labels), is_test=is_test)


def read_idx_pair(path: Path) -> list[ArraySet]:
    """Training images, and the test images of the matching name if those exist."""
    names = [path.name.replace("train", word) for word in ("t10k", "test") if "train" in path.name]
    tests = [found for name in names if (found := _existing(path.with_name(name)))]
    return [read_idx_images(path), *(read_idx_images(test, is_test=True) for test in tests[:1])]


def _existing(path: Path) -> Path | None:
    plain = path.with_name(path.name.removesuffix(".gz"))
    return next((each for each in (plain, plain.with_name(plain.name + ".gz")) if each.is_file()), None)
