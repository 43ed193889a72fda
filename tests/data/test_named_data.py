"""Reading and downloading the named sets. Downloads come from a server on this machine."""

import gzip
import hashlib
import struct
from dataclasses import replace

import numpy as np
import pytest
import torch
from file_server import serving

from widefed import InputError
from widefed.data.named import NAMED_SETS
from widefed.data.sets.base import data_folder
from widefed.data.sets.mnist import IDX_FILES

IMAGES = np.arange(3 * 2 * 4, dtype=np.uint8).reshape(3, 2, 4) * 10
LABELS = np.array([7, 0, 9], np.uint8)
CONTENTS = [
    struct.pack(f">4B{a.ndim}I", 0, 0, 8, a.ndim, *a.shape) + a.tobytes() for a in (IMAGES, LABELS) * 2
]
ARCHIVES = {f"{stem}.gz": gzip.compress(content) for stem, content in zip(IDX_FILES, CONTENTS, strict=True)}


@pytest.fixture
def server(monkeypatch, tmp_path):
    monkeypatch.setenv("WIDEFED_DATA", str(tmp_path))
    with serving(ARCHIVES, monkeypatch) as server:
        server.folder = tmp_path / "mnist"
        server.named = replace(
            NAMED_SETS["mnist"],
            url=server.url,
            archive_md5=[hashlib.md5(archive).hexdigest() for archive in ARCHIVES.values()],
            content_md5=[hashlib.md5(content).hexdigest() for content in CONTENTS],
        )
        yield server


def load(named, report=lambda *progress: None):
    return named.load(torch.float64, report)


def assert_is_the_sample(examples):
    np.testing.assert_allclose(examples.inputs[:, 0], (IMAGES / 255 - 0.1307) / 0.3081, atol=1e-12)
    assert examples.targets.tolist() == [7, 0, 9]


def test_files_are_downloaded_once_with_progress(server):
    reports = []
    assert_is_the_sample(load(server.named, lambda *progress: reports.append(progress))[0])
    assert {(name, len(archive), len(archive)) for name, archive in ARCHIVES.items()} <= set(reports)
    assert_is_the_sample(load(server.named)[1])
    assert server.requests == 4


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("forbidden", "403"), ("html", "checksum"), ("cut", "IncompleteRead"), ("stall", "timed out")],
)
def test_a_bad_download_keeps_nothing_and_says_where_files_go(server, monkeypatch, fault, cause):
    monkeypatch.setattr("widefed.data.download.STALL_SECONDS", 0.3 if fault == "stall" else 30)
    server.fault = fault
    with pytest.raises(InputError, match=cause) as caught:
        load(server.named)
    assert f"by hand into {server.folder}" in str(caught.value)
    assert list(server.folder.iterdir()) == []


@pytest.mark.parametrize("form", ["plain", "dotted", "rewrapped"])
def test_files_placed_by_hand_are_read_in_any_usual_form(server, form):
    server.folder.mkdir()
    for stem, content in zip(IDX_FILES, CONTENTS, strict=True):
        name = {"plain": stem, "dotted": stem.replace("-idx", ".idx"), "rewrapped": f"{stem}.gz"}[form]
        (server.folder / name).write_bytes(
            gzip.compress(content, 1, mtime=1) if form == "rewrapped" else content
        )
    assert_is_the_sample(load(server.named)[0])
    assert server.requests == 0


@pytest.mark.parametrize(
    "damaged",
    [b"", b"<html>", gzip.compress(CONTENTS[0])[:-12], gzip.compress(CONTENTS[0][:-1] + b"\x01")],
    ids=["empty", "page", "cut", "changed"],
)
def test_a_damaged_file_is_named_and_left_alone(server, damaged):
    server.folder.mkdir()
    path = server.folder / f"{IDX_FILES[0]}.gz"
    path.write_bytes(damaged)
    with pytest.raises(InputError, match=f"{path.name} is damaged"):
        load(server.named)
    assert path.read_bytes() == damaged


def assert_standardised(name, shape, test_rows):
    train, test = load(NAMED_SETS[name])
    assert (train.inputs.shape, len(test)) == (shape, test_rows)
    assert (train.inputs.mean().item(), train.inputs.std().item()) == pytest.approx((0, 1), abs=1e-3)
    assert set(train.targets.tolist()) == set(test.targets.tolist()) == set(range(10))


def test_digits():
    assert_standardised("digits", (1437, 1, 8, 8), 360)


def test_digits_are_those_that_scikit_learn_loads():
    from sklearn.datasets import load_digits

    digits, (images, labels, test_images, test_labels) = load_digits(), NAMED_SETS["digits"].read(print)
    for train, test, whole in ((images, test_images, digits.images), (labels, test_labels, digits.target)):
        assert np.array_equal(test, whole[::5])
        assert np.array_equal(train, np.delete(whole, np.s_[::5], axis=0))


def test_real_mnist(mnist_folder):
    assert_standardised("mnist", (60_000, 1, 28, 28), 10_000)


def test_real_fashion_mnist():
    if len(list(data_folder("fashion-mnist").glob("*-ubyte*"))) < 4:
        pytest.skip("WIDEFED_DATA does not hold fashion-mnist/")
    assert_standardised("fashion-mnist", (60_000, 1, 28, 28), 10_000)
