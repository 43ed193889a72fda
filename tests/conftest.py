import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

if not torch.cuda.is_available():  # Triton then runs its kernels in NumPy, so they are tested everywhere.
    os.environ["TRITON_INTERPRET"] = "1"

settings.register_profile("widefed", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("widefed")


@pytest.fixture
def mnist_folder():
    folder = Path(os.environ.get("WIDEFED_DATA", "nowhere")) / "mnist"
    if len(list(folder.glob("*-ubyte*"))) < 4:
        pytest.skip("WIDEFED_DATA does not hold mnist/")
    return folder


@pytest.fixture
def without_reports(monkeypatch):
    """Drawing takes longer than a tiny run, so tests of other things leave it out."""
    monkeypatch.setattr("widefed.report.run_report.write_page", lambda *page: None)
    monkeypatch.setattr("widefed.studies.sweep.report.write_page", lambda *page: None)
    monkeypatch.setattr("widefed.studies.advise.report.write_page", lambda *page: None)
    monkeypatch.setattr("widefed.studies.compare.report.write_page", lambda *page: None)
    monkeypatch.setattr("widefed.research.reproduce.report.write_page", lambda *page: None)
    # Last, or a module first imported above would keep the stand-in for good.
    monkeypatch.setattr("widefed.report.page.write_page", lambda *page: None)
