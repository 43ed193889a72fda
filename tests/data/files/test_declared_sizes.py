"""A small file that declares a huge array is refused before anything is allocated."""

import struct
import zipfile

import numpy as np
import pytest
import torch
from helpers import run
from numpy.lib import format as npy

from widefed import InputError
from widefed.cli.app import execute


def declaring(path, **shapes):
    with zipfile.ZipFile(path, "w") as archive:
        for name, (descr, shape, stored) in shapes.items():
            with archive.open(f"{name}.npy", "w") as entry:
                npy.write_array_header_1_0(entry, {"descr": descr, "fortran_order": False, "shape": shape})
                entry.write(bytes(stored))
    return str(path)


VALID = {"x": ("<f4", (4, 2), 32), "y": ("<i8", (4,), 32)}


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": ("<f4", (10**14, 0), 0), "y": ("<i8", (10**14, 0), 0)}, "rows hold no values"),
        ({"x": ("<f4", (10**7, 10**7), 16)}, "declares the shape [10000000, 10000000], but holds 16 bytes"),
        ({"y": ("<i8", (10**14,), 0)}, "declares the shape"),
        ({"client": ("<U0", (10**14,), 0)}, "rows hold no values"),
        ({"x_test": ("<f4", (10**14, 3, 0), 0), "y_test": ("<i8", (10**14, 0), 0)}, "rows hold no values"),
    ],
)
def test_an_npz(arrays, message, tmp_path, capsys):
    data = declaring(tmp_path / "a.npz", **VALID | arrays)
    assert execute(["run", "--data", data, "--out", str(tmp_path / "run")]) == 2
    assert message in " ".join(capsys.readouterr().err.split())


def test_an_idx_file(tmp_path):
    (tmp_path / "train-images-idx3-ubyte").write_bytes(b"\0\0\x08\x03" + struct.pack(">3I", 4 * 10**9, 0, 28))
    with pytest.raises(InputError, match="rows hold no values"):
        run(data=tmp_path)


def test_more_rows_than_memory_can_number(tmp_path, monkeypatch):
    with pytest.raises(InputError, match="Not enough memory"):
        run(data=(torch.empty(10**14, 0), torch.empty(10**14, 0)))
    np.savez_compressed(tmp_path / "a.npz", x=np.zeros(10**6, np.uint8), y=np.zeros(10**6, np.uint8))
    monkeypatch.setattr("widefed.memory.available", lambda device: 10**7)
    with pytest.raises(InputError, match="reading 1,000,000 rows of 'x'"):
        run(data=tmp_path / "a.npz")
