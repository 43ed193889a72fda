"""CIFAR, FEMNIST, Shakespeare and MNIST's writers, as small files in their published formats."""

import gzip
import hashlib
import io
import struct
import tarfile
from dataclasses import replace

import h5py
import numpy as np
import pandas as pd
import pytest
import torch
from file_server import serving
from helpers import assert_same_model, run
from PIL import Image
from tables import federation_of

import widefed
from widefed import InputError
from widefed.data.download import Published
from widefed.data.named import NAMED_SETS, named_source
from widefed.data.sets.base import data_folder
from widefed.data.sets.mnist import IDX_FILES

RNG = np.random.default_rng(0)
COLOUR = RNG.integers(256, size=(30, 3, 32, 32), dtype=np.uint8)
LABELS = np.concatenate([np.repeat(np.arange(10), 2), np.arange(10)])
CLASSES = list("abcdefghij")
GREY = RNG.integers(256, size=(12, 28, 28), dtype=np.uint8)
# The rows of GREY that each writer has, for training and for testing. A label is five times its row.
WRITERS = {"f0000_14": ([0, 1, 2], [3]), "f0001_41": ([4, 5], [6, 7]), "f0005_26": ([8, 9, 10], [11])}
LINES = ["Now is the winter of our discontent", "Made glorious summer by this sun of York;"]


def tar(compression, files):
    with tarfile.open(fileobj=(content := io.BytesIO()), mode=f"w:{compression}") as archive:
        for name, body in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(body)
            archive.addfile(member, io.BytesIO(body))
    return content.getvalue()


def hdf5(clients):
    with h5py.File(content := io.BytesIO(), "w") as file:
        for client, arrays in clients.items():
            for name, values in arrays.items():
                file[f"examples/{client}/{name}"] = values
    return content.getvalue()


def records(rows, coarse=b""):
    return b"".join(coarse + bytes([LABELS[row]]) + COLOUR[row].tobytes() for row in rows)


def femnist_split(side):
    rows = {writer: np.array(own[side]) for writer, own in WRITERS.items()}
    return hdf5({key: {"pixels": GREY[own] / np.float32(255), "label": 5 * own} for key, own in rows.items()})


NAMES = "\n".join(CLASSES).encode() + b"\n\n"
ARCHIVES = {
    "cifar10": tar(
        "gz",
        {
            "../outside.txt": b"never extracted",
            "cifar-10-batches-bin/test_batch.bin": records(range(20, 30)),
            "cifar-10-batches-bin/batches.meta.txt": NAMES,
            **{
                f"cifar-10-batches-bin/data_batch_{k + 1}.bin": records(range(4 * k, 4 * k + 4))
                for k in (3, 0, 2, 1, 4)
            },
        },
    ),
    "cifar100": tar(
        "gz",
        {
            "cifar-100-binary/train.bin": records(range(20), coarse=b"\x13"),
            "cifar-100-binary/test.bin": records(range(20, 30), coarse=b"\x13"),
            "cifar-100-binary/fine_label_names.txt": NAMES,
        },
    ),
    "femnist": tar("bz2", {"fed_emnist_test.h5": femnist_split(1), "fed_emnist_train.h5": femnist_split(0)}),
    "shakespeare": tar(
        "bz2",
        {
            "shakespeare_test.h5": hdf5({"RICHARD": {"snippets": [LINES[1]] * 6}, "A": {"snippets": ["Ay"]}}),
            "shakespeare_train.h5": hdf5({"RICHARD": {"snippets": [f"{LINES[0]}\n"] * 6}}),
        },
    ),
}


@pytest.fixture
def server(monkeypatch, tmp_path):
    """It publishes ARCHIVES, and the built-in sets point to it."""
    monkeypatch.setenv("WIDEFED_DATA", str(tmp_path / "data"))
    monkeypatch.setattr("platformdirs.user_cache_path", lambda name: tmp_path / "cache")
    with serving({}, monkeypatch) as server:

        def publish(real, content):
            server.files[real.name] = content
            algorithm = real.checksum.partition(":")[0]
            checksum = f"{algorithm}:{hashlib.new(algorithm, content).hexdigest()}"
            return Published(server.url + real.name, checksum)

        server.publish = publish
        for name, content in ARCHIVES.items():
            smaller = {"classes": 10, "per_class": (2, 1)} if "cifar" in name else {}
            archive = publish(NAMED_SETS[name].archive, content)
            monkeypatch.setitem(NAMED_SETS, name, replace(NAMED_SETS[name], archive=archive, **smaller))
        yield server


@pytest.fixture
def pngs(server):
    for row, image in enumerate(COLOUR):
        path = (
            data_folder("cifar10") / ("train" if row < 20 else "test") / CLASSES[LABELS[row]] / f"{row}.png"
        )
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image.transpose(1, 2, 0)).save(path)
    (data_folder("cifar10") / "train" / ".ipynb_checkpoints").mkdir()
    return data_folder("cifar10")


def load(name, natural=False):
    return named_source(name, natural, torch.float64, lambda *progress: None)


def standardised(images, mean, deviation):
    return (images / 255 - np.reshape(mean, (-1, 1, 1))) / np.reshape(deviation, (-1, 1, 1))


def assert_is_the_colour_set(source, mean=(0.4914, 0.4822, 0.4465), deviation=(0.2470, 0.2435, 0.2616)):
    assert list(source.class_names) == CLASSES
    for examples, rows in ((source.train, slice(20)), (source.test, slice(20, 30))):
        inputs, labels = examples.take(examples.rows)
        np.testing.assert_allclose(inputs, standardised(COLOUR[rows], mean, deviation), atol=1e-12)
        assert labels.tolist() == LABELS[rows].tolist()


def test_cifar_is_read_from_its_archive_without_extracting_it(server, tmp_path):
    assert_is_the_colour_set(load("cifar10"))
    assert_is_the_colour_set(load("cifar10"))
    assert_is_the_colour_set(load("cifar100"), (0.5071, 0.4865, 0.4409), (0.2673, 0.2564, 0.2762))
    assert server.requests == 2
    assert {path.name for path in tmp_path.rglob("*") if path.is_file()} == {
        "cifar-10-binary.tar.gz",
        "cifar-100-binary.tar.gz",
    }


def test_many_images_stay_bytes(server, monkeypatch):
    monkeypatch.setattr("widefed.data.compact.LARGEST_DECODED_BYTES", 0)
    federation = federation_of("cifar10")
    assert federation.train.inputs.nbytes == COLOUR[:20].nbytes
    assert_is_the_colour_set(federation.source)


@pytest.mark.parametrize(
    ("name", "fault", "cause"),
    [
        ("cifar10", "forbidden", "403"),
        ("cifar100", "stall", "timed out"),
        ("femnist", "html", "checksum"),
        ("shakespeare", "cut", "IncompleteRead"),
    ],
)
def test_a_bad_download_keeps_nothing(server, monkeypatch, tmp_path, name, fault, cause):
    monkeypatch.setattr("widefed.data.download.STALL_SECONDS", 0.3 if fault == "stall" else 30)
    server.fault = fault
    with pytest.raises(InputError, match=cause) as caught:
        load(name)
    assert f"by hand into {data_folder(name)}" in str(caught.value)
    assert not any(path.is_file() for path in tmp_path.rglob("*"))


@pytest.mark.parametrize("name", ARCHIVES)
def test_an_archive_that_changed_is_refused(server, name):
    load(name)
    (data_folder(name) / NAMED_SETS[name].archive.name).write_bytes(ARCHIVES[name][:-1])
    with pytest.raises(InputError, match="is damaged: its checksum"):
        load(name)


def test_png_files_are_decoded_again_only_after_a_change(pngs, server, tmp_path, monkeypatch):
    assert_is_the_colour_set(load("cifar10"))
    kept = tmp_path / "cache" / "decoded" / "cifar10.npz"
    content = kept.read_bytes()
    for damaged in (b"", content[:-50], content[:5000] + bytes([content[5000] ^ 1]) + content[5001:]):
        kept.write_bytes(damaged)
        assert_is_the_colour_set(load("cifar10"))
    with monkeypatch.context() as patch:
        patch.delattr(Image, "open")
        assert_is_the_colour_set(load("cifar10"))
    Image.new("RGB", (32, 32)).save(pngs / "train" / "a" / "0.png")
    assert load("cifar10").train.inputs[0, 0].unique().item() == pytest.approx(-0.4914 / 0.2470)
    assert server.requests == 0


def test_a_cache_that_cannot_be_written_is_done_without(pngs, tmp_path):
    (tmp_path / "cache").write_text("A file is in the folder's place.")
    assert_is_the_colour_set(load("cifar10"))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda root: (root / "train/a/0.png").unlink(), "has 1 PNG file, not 2"),
        (lambda root: (root / "test").rename(root / "val"), "test has 0 classes, not 10"),
        (lambda root: (root / "test/a").rename(root / "test/z"), "the classes 'a', 'z'"),
        (lambda root: Image.new("RGB", (32, 31)).save(root / "train/a/0.png"), "32×31 pixels"),
        (lambda root: (root / "train/a/0.png").write_text("<html>"), "Cannot read .*0.png"),
    ],
)
def test_png_folders_must_hold_the_whole_set(pngs, damage, message):
    damage(pngs)
    with pytest.raises(InputError, match=message):
        load("cifar10")


def test_new_images_are_scaled_by_channel_as_in_training(pngs):
    result = run(data="cifar10", model="linear", clients=2, lr=0.001, dtype="float64")
    inputs = standardised(COLOUR[20:], (0.4914, 0.4822, 0.4465), (0.2470, 0.2435, 0.2616))
    expected = result.model(torch.tensor(inputs)).softmax(1).detach()
    for images in (pngs / "test", COLOUR[20:].transpose(0, 2, 3, 1)):
        np.testing.assert_allclose(widefed.predict(result, images).filter(like="probability"), expected)


def test_femnist_has_a_client_for_each_writer(server):
    for _ in range(2):  # The second reading is from the cache.
        federation = federation_of("femnist")
        assert federation.names == list(WRITERS)
        for side, examples in enumerate((federation.train, federation.own_test)):
            for client, rows in enumerate(WRITERS.values()):
                inputs, labels = examples.take(examples.held_by(client))
                np.testing.assert_allclose(inputs[:, 0], (GREY[rows[side]] / 255 - 0.9637) / 0.1592)
                assert labels.tolist() == [5 * row for row in rows[side]]
    assert [federation.source.class_names[label] for label in (9, 11, 37, 61)] == list("9Bbz")
    pooled = federation_of("femnist", partition="iid", clients=2)
    assert (pooled.train.sizes.tolist(), len(pooled.test), pooled.own_test) == ([4, 4], 4, None)


def test_shakespeares_archive_gives_each_role_its_lines_in_order(server):
    federation = federation_of("shakespeare", model="lstm")
    spoken = " ".join([LINES[0]] * 6 + [LINES[1]] * 6)
    characters = np.array(federation.source.class_names)[federation.train.labels()]
    assert federation.names == ["RICHARD"]
    assert "".join(characters) == spoken[80 : round(0.8 * len(spoken))]


def idx(array, code=8):
    return struct.pack(f">4B{array.ndim}I", 0, 0, code, array.ndim, *array.shape) + array.tobytes()


def test_mnists_writers_come_from_qmnist_or_from_a_table(server, monkeypatch, tmp_path):
    writers, contents = np.array([30, 4, 30, 100] * 3), [idx(GREY), idx(np.arange(12, dtype="u1") % 10)] * 2
    data_folder("mnist").mkdir(parents=True)
    for name, content in zip(IDX_FILES, contents, strict=True):
        (data_folder("mnist") / name).write_bytes(content)
    labels = idx(np.outer(writers, np.arange(8) == 2).astype(">i4"), code=12)
    small = replace(
        NAMED_SETS["mnist"],
        content_md5=[hashlib.md5(content).hexdigest() for content in contents],
        qmnist_labels=server.publish(NAMED_SETS["mnist"].qmnist_labels, gzip.compress(labels)),
        qmnist_content_md5=hashlib.md5(labels).hexdigest(),
    )
    monkeypatch.setitem(NAMED_SETS, "mnist", small)

    def holdings():
        federation = federation_of("mnist", partition="natural")
        return {name: federation.train.held_by(k).tolist() for k, name in enumerate(federation.names)}

    assert holdings() == {"4": [1, 5, 9], "30": [0, 2, 4, 6, 8, 10], "100": [3, 7, 11]}
    table = pd.DataFrame({"row": range(12), "writer": np.where(writers == 4, 5, writers)})
    table[::-1].to_csv(data_folder("mnist-writers") / "train-writers.csv.gz", index=False)
    assert holdings() == {"5": [1, 5, 9], "30": [0, 2, 4, 6, 8, 10], "100": [3, 7, 11]}

    job = {"data": "mnist", "model": "linear", "validation": 0.4, "test_clients": 0.3}
    first = run(**job, partition="natural", out=tmp_path / "run")
    assert_same_model(run(**job, partition=tmp_path / "run" / "partition.csv").model, first.model)


def test_real_mnist_writers(mnist_folder):
    if not (mnist_folder.with_name("mnist-writers") / "train-writers.csv.gz").is_file():
        pytest.skip("WIDEFED_DATA does not hold mnist-writers/")
    sizes = named_source("mnist", True, torch.float32, print).train.sizes
    assert (len(sizes), sizes.sum(), sizes.min(), sizes.max()) == (539, 60_000, 19, 131)
