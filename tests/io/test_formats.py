"""Folders as earlier releases wrote them. They are never regenerated: every later release must open them."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import assert_same_model, assert_same_outcome, run
from sklearn.datasets import load_digits
from torch import nn

import widefed
from widefed.cli.app import execute

JOB = {"model": "linear", "clients": 3, "algorithm": "scaffold", "local_steps": 5, "dtype": "float64"}


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(Path(__file__).parents[1] / "format-1", tmp_path / "old")


def test_it_opens_and_reports(folder):
    assert_same_outcome(widefed.load(folder), run(**JOB, rounds=3), 1e-9)
    assert execute(["report", str(folder)]) == 0
    assert "scaffold" in (folder / "report.html").read_text(encoding="utf-8")


def test_it_predicts(folder, tmp_path):
    digits = load_digits()
    np.savez(tmp_path / "new.npz", x=digits.images[:, None])
    predictions = widefed.predict(folder, tmp_path / "new.npz", progress=False)["prediction"].astype(int)
    accuracy = (predictions == digits.target).mean()
    assert accuracy == pytest.approx(widefed.load(folder).summary["test_accuracy"], abs=0.05)
    assert accuracy > 0.3


def test_it_resumes_with_its_clients_state(folder, without_reports):
    assert_same_outcome(widefed.resume(folder, rounds=5, progress=False), run(**JOB, rounds=5), 1e-9)


def visits():
    """Release 0.1.0 took patient_id, zip and rownames for quantities, and stay for an identifier."""
    rows = np.arange(60)
    return pd.DataFrame(
        {
            "rownames": 1 + rows + rows // 3,
            "patient_id": rows * 7 % 20,
            "zip": np.array(["02139", "10001", "94305"])[rows % 3],
            "stay": [f"{row % 5} days 00:{row:02}:00" for row in rows],
            "note": [f"n{row}" for row in rows],
            "dose": rows * 13 % 17 / 4,
            "y": rows * 13 % 17 > 8,
        }
    )


@pytest.mark.parametrize("inner", ["", "runs/002"])
def test_a_run_on_a_table_resumes_with_the_columns_that_it_started_with(inner, tmp_path, without_reports):
    folder = shutil.copytree(Path(__file__).parents[1] / "format-1-sweep", tmp_path / "old")
    before = widefed.predict(folder / "runs/002", visits())
    assert list(before.columns[:2]) == ["stay", "note"]
    widefed.resume(folder / inner, data=visits(), rounds=3, progress=False)
    widefed.resume(folder / inner, data=visits(), rounds=4, progress=False)
    as_started = {"group": "none", "numeric": "rownames,patient_id,zip", "drop": "stay"}
    job = {"data": visits(), "target": "y", "model": "linear", "clients": 2, "dtype": "float64", "seed": 1}
    assert_same_outcome(widefed.load(folder / "runs/002"), run(**job, **as_started, rounds=4), 1e-9)


def partly_frozen():
    """Its weights do not depend on how a version of PyTorch draws random numbers."""
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 10))
    for parameter in model.double().parameters():
        parameter.data = torch.arange(parameter.numel()).double().square().sin().view_as(parameter) / 4
    model[:3].requires_grad_(False).eval()
    return model


FROZEN_JOB = {"clients": 3, "algorithm": "ditto", "local_steps": 5, "validation": 0.1}


@pytest.mark.parametrize("name", ["format-1-frozen", "format-2"])
def test_a_run_with_frozen_weights_opens_and_resumes(name, tmp_path, without_reports):
    folder = shutil.copytree(Path(__file__).parents[1] / name, tmp_path / "old")
    first, later = (run(**FROZEN_JOB, model=partly_frozen(), rounds=rounds).model for rounds in (2, 4))
    assert_same_model(widefed.load(folder, model=partly_frozen()).model, first, 1e-9)
    assert_same_model(
        widefed.resume(folder, model=partly_frozen(), rounds=4, progress=False).model, later, 1e-9
    )
