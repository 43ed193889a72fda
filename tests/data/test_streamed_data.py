"""Data that exceed memory are streamed, and give the bits that they give when they are held."""

import random
import weakref

import numpy as np
import pytest
import torch
from helpers import assert_same_metrics, assert_same_model, run
from PIL import Image
from torch.utils.data import Dataset

import widefed
from widefed.data import compact
from widefed.data.files import features
from widefed.data.files.streamed_array import StreamedArray
from widefed.data.records import array_moments

pytestmark = pytest.mark.usefixtures("without_reports")
RNG = np.random.default_rng(0)
PIXELS = RNG.integers(0, 256, (80, 6, 6, 3), np.uint8)
REALS = RNG.normal(3, 2, (80, 30))
Y = np.arange(80) % 3


class Rows(Dataset):
    def __init__(self, rows=range(80), noise=0):
        self.rows, self.noise, self.own = rows, noise, np.random.default_rng(1)
        self.readings, self.alive, self.most_alive = 0, weakref.WeakSet(), 0

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        row = torch.tensor(REALS[self.rows[index]])
        if self.noise:
            row += torch.randn(30) + np.random.randn() + random.random() + self.own.normal()
        self.readings += 1
        self.alive.add(row.untyped_storage())
        self.most_alive = max(self.most_alive, len(self.alive))
        return row, Y[self.rows[index]]


def memmap(folder):
    np.save(folder / "x.npy", REALS)
    return {"data": (np.load(folder / "x.npy", mmap_mode="r"), Y), "test": (REALS[:40], Y[:40]), "clients": 3}


def images(folder):
    for row, pixels in enumerate(PIXELS):
        path = folder / "images" / ("train" if row < 60 else "test") / f"class{Y[row]}" / f"{row}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path)
    return {"data": folder / "images", "clients": 3, "augment": "flip"}


def archive(folder):
    np.savez(folder / "a.npz", y=Y, x=np.asfortranarray(REALS.astype(">f4")))
    return {"data": folder / "a.npz", "clients": 3, "partition": "features", "local_steps": 3}


def archives(folder):
    (folder / "sites").mkdir()
    np.savez(folder / "sites" / "a.npz", x=PIXELS[:50], y=Y[:50])
    np.savez_compressed(folder / "sites" / "b.npz", x=PIXELS[50:], y=Y[50:])
    return {"data": folder / "sites"}


def hugging_face(folder):
    datasets = pytest.importorskip("datasets")
    columns = {"image": [Image.fromarray(each) for each in PIXELS], "label": Y}
    datasets.Dataset.from_dict(columns).save_to_disk(folder / "arrow")
    return {"data": datasets.load_from_disk(folder / "arrow").shuffle(0), "clients": 3}


def constant(folder):
    return {"data": Rows(), "partition": "dirichlet", "clients": 3}


def redrawn(folder):
    # The first client is small enough to be held.
    return {"data": [Rows(range(3), 1), Rows(range(3, 73), 1), Rows(range(73, 80))], "validation": 0.3}


def lower_memory(monkeypatch):
    monkeypatch.setattr(compact, "RESIDENT_SHARE", {"cpu": 1000 / widefed.memory.total(compact.CPU)})


@pytest.mark.parametrize("make", [constant, redrawn, memmap, images, archive, archives, hugging_face])
def test_a_run_that_is_streamed_and_then_resumed_in_memory_has_the_same_bits(
    make, executor, tmp_path, monkeypatch
):
    job = {"model": "linear", "executor": executor, "batch_size": 7, **make(tmp_path)}
    objects = {key: job[key] for key in ("data", "test") if key in job and not hasattr(job[key], "exists")}
    counts = []
    resident = run(**job, rounds=3)
    with monkeypatch.context() as patch:
        lower_memory(patch)
        for module in ("objects.pool", "files.features"):
            patch.setattr(
                f"widefed.data.{module}.streamed",
                lambda *given: counts.append(given[0]) or compact.streamed(*given),
            )
        streamed = run(**job, rounds=2, out=tmp_path / "run")
    assert counts
    assert_same_metrics(streamed.metrics, resident.metrics.iloc[: len(streamed.metrics)])
    resumed = widefed.resume(tmp_path / "run", rounds=3, progress=False, **objects)
    assert_same_model(resumed.model, resident.model)
    assert resumed.clients.equals(resident.clients)


def test_a_streamed_dataset_is_passed_over_twice_before_training_and_is_never_held(tmp_path, monkeypatch):
    lower_memory(monkeypatch)
    monkeypatch.setattr(compact, "BLOCK_BYTES", 4000)
    data, seen = Rows(list(range(80)) * 25), []

    class Counter(widefed.Callback):
        def on_train_begin(self, run):
            seen.extend([data.readings, data.most_alive])

    job = {"model": "linear", "executor": "reference", "partition": "dirichlet", "local_steps": 1}
    run(**job, data=data, out=tmp_path / "run", callbacks=[Counter()])
    assert seen[0] < 2.5 * len(data)
    assert seen[1] < len(data) / 10


@pytest.mark.parametrize("shape", [(80, 30), (80, 5, 6)])
def test_moments_by_blocks_are_those_of_the_whole(shape, monkeypatch):
    values, rows = (REALS + 1e6).reshape(shape), np.arange(5, 70)
    values[RNG.random(shape) < 0.2] = np.nan
    values[:, 0], values[:30, 1] = 1e6, np.nan
    monkeypatch.setattr(features, "MAX_BYTES", 0)
    monkeypatch.setattr("widefed.data.files.streamed_array.BLOCK_BYTES", 1500)
    fitted = features.ArrayFeatures(StreamedArray(80, values.__getitem__)).fit(rows, standardise=True)
    np.testing.assert_allclose((fitted.mean, fitted.deviation), array_moments(values[rows], "x"), rtol=1e-9)
