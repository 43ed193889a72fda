"""The IDX format of MNIST and its relatives."""

import gzip
import hashlib
import zlib
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from widefed.errors import InputError, one_line

# Well above the largest published file, so that a wrong archive is refused before it fills memory.
LARGEST_FILE = 1 << 27


def read_published_idx(path: Path, md5: str) -> NDArray[np.uint8]:
    """Read a file of unsigned bytes, gzipped or not, whose decompressed content has a known checksum."""
    remedy = "Delete it to download it again, or replace it with a sound copy."
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            content = file.read(LARGEST_FILE)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path} is damaged or unreadable ({one_line(error)}). {remedy}") from None
    if hashlib.md5(content, usedforsecurity=False).hexdigest() != md5:
        raise InputError(f"{path} is damaged: its checksum differs from the published file's. {remedy}")
    # Byte 3 is the number of dimensions, whose sizes follow as big-endian 32-bit integers.
    shape = np.frombuffer(content, ">u4", count=content[3], offset=4)
    return np.frombuffer(content, np.uint8, offset=4 + shape.nbytes).reshape(shape)
