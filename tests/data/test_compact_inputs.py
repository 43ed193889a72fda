"""Large inputs are held as bytes or category codes, and train exactly as their decoded form does."""

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import assert_same_metrics, assert_same_model, run
from tables import COLUMNS, federation_of, patients

import widefed

pytestmark = pytest.mark.usefixtures("without_reports")


def keep_compact(monkeypatch):
    """Whatever the size, and with a staging buffer so small that every epoch refills it."""
    monkeypatch.setattr("widefed.data.compact.LARGEST_DECODED_BYTES", 0)
    monkeypatch.setattr("widefed.data.compact.BLOCK_BYTES", 5000)
    monkeypatch.setattr("widefed.engine.stacked.pools.MAX_STAGED_ROWS", 250)


def towns(rows=300):
    town = np.random.default_rng(1).integers(60, size=rows)
    return patients(rows).assign(town=[f"town {each}" for each in town])


def images(path, rows=200, shape=(8, 8, 3)):
    rng = np.random.default_rng(0)
    np.savez(path, x=rng.integers(256, size=(rows, *shape), dtype=np.uint8), y=rng.integers(3, size=rows))
    return path


def test_a_column_of_many_categories_is_held_as_codes():
    rng = np.random.default_rng(0)
    codes, x = rng.integers(1000, size=30_000), rng.normal(size=30_000)
    frame = pd.DataFrame({"town": [f"t{each}" for each in codes], "x": x, "y": codes % 2})
    train = federation_of(frame, target="y", test_share=0).train
    assert train.inputs.nbytes <= 10 * len(frame)
    one_hot = np.eye(1000)[codes[:50]] - np.bincount(codes) / len(codes)
    expected = np.column_stack([one_hot, (x[:50] - x.mean()) / x.std()])
    np.testing.assert_allclose(train.take(np.arange(50))[0], expected, atol=1e-12)


@pytest.mark.parametrize("shape", [(32, 32, 3), (3072,)])
def test_images_are_held_as_bytes(shape, tmp_path):
    train = federation_of(images(tmp_path / "a.npz", 4000, shape), test_share=0).train
    assert train.inputs.nbytes == 4000 * 3072
    pixels = np.load(tmp_path / "a.npz")["x"]
    expected = (
        pixels[:5].transpose(0, 3, 1, 2) / 127.5 - 1
        if len(shape) == 3
        else (pixels[:5] - pixels.mean(0)) / pixels.std(0)
    )
    np.testing.assert_allclose(train.take(np.arange(5))[0], expected, atol=1e-12)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"executor": "reference"},
        {"local_epochs": 2, "batch_size": 7, "algorithm": "scaffold", "validation": 0.2},
        {"batch_size": "full"},
        {"faults": "label-flip:share=0.4", "watch": True},
    ],
    ids=str,
)
def test_a_table_trains_and_predicts_with_the_same_bits(settings, monkeypatch):
    job = {"data": towns(), **COLUMNS, "rounds": 2, **settings}
    decoded, new = run(**job), towns(40).assign(blood="unseen")
    with pytest.warns(widefed.RunWarning, match="never saw"):
        expected = widefed.predict(decoded, new)
    keep_compact(monkeypatch)
    assert not isinstance(federation_of(towns(), **COLUMNS).train.inputs, torch.Tensor)
    compact = run(**job)
    assert compact.summary["executor"] == decoded.summary["executor"]
    assert_same_model(compact.model, decoded.model)
    assert_same_metrics(compact.metrics, decoded.metrics)
    with pytest.warns(widefed.RunWarning, match="never saw"):
        assert widefed.predict(compact, new).equals(expected)


def test_a_run_resumes_whichever_way_its_inputs_are_held(tmp_path, monkeypatch):
    job = {"data": images(tmp_path / "a.npz"), "model": "cnn1", "partition": "features", "clients": 3}
    straight = run(**job, rounds=3)
    run(**job, out=tmp_path / "run")
    keep_compact(monkeypatch)
    assert_same_model(widefed.resume(tmp_path / "run", rounds=3, progress=False).model, straight.model)


def test_runs_with_different_encodings_share_a_stack(monkeypatch, level):
    keep_compact(monkeypatch)
    job = {"data": towns(2000), **COLUMNS, "rounds": 2, "batch_size": 50, "dtype": "float64", "device": "cpu"}
    swept = widefed.sweep(**job, vary={"seed": [0, 1, 2]}, progress=False)
    for seed, result in enumerate(swept.results):
        assert result.summary["chunk_size"] > 3
        assert_same_model(result.model, run(**job, seed=seed, executor="reference").model, 1e-9)


def test_bytes_from_python_train_as_their_floats_do(monkeypatch):
    keep_compact(monkeypatch)
    generator = torch.Generator().manual_seed(0)
    x, y = torch.randint(4, (90, 6), generator=generator), torch.randint(3, (90,), generator=generator)
    assert_same_model(run(data=(x.byte(), y), clients=3).model, run(data=(x.float(), y), clients=3).model)
