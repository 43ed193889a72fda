"""NumPy's .npz archives, whose arrays are known by their usual names."""

import math
import re
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.lib import format as npy
from numpy.lib.npyio import NpzFile

from widefed.data.files.bundle import Bundle, reading_as, require_array
from widefed.data.reading import Reading, require_size
from widefed.data.records import listed
from widefed.errors import InputError

INPUTS = ("x", "inputs", "features", "images", "data")
TARGETS = ("y", "targets", "target", "labels", "label")
CLIENTS = ("client", "clients", "client_id", "client_ids")


def read_npz(path: Path, reading: Reading) -> list[Bundle]:
    """A name may have train or test before or after it, as in x_train and test_images."""
    with reading_as("an .npz archive", path):
        with zipfile.ZipFile(path) as entries:
            require_size(sum(entry.file_size for entry in entries.infolist()), path)
        with np.load(path, allow_pickle=False) as archive:
            unread = list(archive.files)
            keys = {_role(key): key for key in archive.files}

            def array(names: tuple[str, ...], chosen: str | None, tested: bool) -> np.ndarray | None:
                options = [_role(chosen)[0]] if chosen else names
                key = next((keys[name, tested] for name in options if (name, tested) in keys), None)
                if key is None and chosen and not tested:
                    raise InputError(f"{path} has no array {chosen!r}. It has {listed(archive.files)}.")
                if key is None:
                    return None
                unread[:] = [each for each in unread if each != key]
                _require_sound_header(archive, key, path)
                return np.asarray(archive[key])

            bundles = []
            for tested in (False, True):
                if (inputs := array(INPUTS, None, tested)) is not None:
                    clients = array(CLIENTS, reading.client_column, tested)
                    names = None if clients is None else clients.astype(str).ravel()
                    bundles.append(
                        Bundle(path, inputs, array(TARGETS, reading.target, tested), names, tested)
                    )
            if not bundles:
                raise InputError(
                    f"{path} needs its inputs in an array named x. It has {listed(archive.files)}."
                )
    return [replace(bundle, unread=unread) for bundle in bundles]


def _require_sound_header(archive: NpzFile, key: str, path: Path) -> None:
    """NumPy allocates whatever a header declares before it reads a value."""
    entries = archive.zip
    assert entries is not None
    name = key if key in entries.namelist() else f"{key}.npy"
    with entries.open(name) as entry:
        old = npy.read_magic(entry) == (1, 0)
        shape, _, dtype = (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(entry)
        stored = entries.getinfo(name).file_size - entry.tell()
    if not dtype.hasobject and math.prod(shape) * dtype.itemsize > stored:
        raise InputError(
            f"{path} is damaged: {key!r} declares the shape {list(shape)}, but holds {stored:,} bytes."
        )
    require_array(shape, dtype.itemsize, f"{key!r} in {path}")


def _role(key: str) -> tuple[str, bool]:
    """The name without its split, and whether that is the test set."""
    marked = re.fullmatch(r"(?:(train|test)_?)?(.+?)(?:_?(train|test))?", key.lower())
    return (marked[2], "test" in (marked[1], marked[3])) if marked else (key, False)
