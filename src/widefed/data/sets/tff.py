"""TensorFlow Federated's archives. Each split is an HDF5 file, with a group of arrays for each client."""

import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from widefed.data.download import members_of
from widefed.data.reading import reading_as
from widefed.errors import import_optional


def import_h5py(name: str) -> Any:
    """A data set calls this before its download, which takes long."""
    return import_optional("h5py", f"Reading {name}", "hdf5")


def read_clients(archive: Path) -> Iterator[tuple[str, bool, Any]]:
    """Each client's name, whether these are its test rows, and its arrays, which last until the next."""
    h5py = import_h5py(archive.name)
    stem = archive.name.partition(".")[0]
    members = {f"{stem}_train.h5": False, f"{stem}_test.h5": True}
    for member, stream in members_of(archive, members):
        # HDF5 jumps about in its file, which a compressed stream does not allow.
        with reading_as("HDF5 in an archive", archive), tempfile.TemporaryFile() as file:
            shutil.copyfileobj(stream, file)
            with h5py.File(file, "r") as content:
                for client, arrays in content["examples"].items():
                    yield client, members[member], arrays
