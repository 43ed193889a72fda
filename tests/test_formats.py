"""A run folder as format 1 first wrote it. It is never regenerated: every later release must open it."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import run
from sklearn.datasets import load_digits
from test_contract import assert_same_outcome

import widefed
from widefed.cli.app import execute

JOB = {"model": "linear", "clients": 3, "algorithm": "scaffold", "local_steps": 5, "dtype": "float64"}


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(Path(__file__).parent / "format-1", tmp_path / "old")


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
