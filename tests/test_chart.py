"""The README's chart of speed shows every job of the benchmark, with the manual's current figures."""

import importlib
import json
from pathlib import Path

import pytest
from PIL import Image


@pytest.fixture
def chart(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    return importlib.import_module("chart")


def test_the_chart_was_drawn_from_the_present_tables(chart):
    with Image.open(chart.CHART) as image:
        assert json.loads(image.info["Description"]) == chart.ratios(), "Run benchmarks/chart.py."


def test_the_chart_leaves_no_job_out(chart):
    left, _ = chart.draw(chart.ratios()).axes
    assert {label.get_text() for label in left.get_yticklabels()} == importlib.import_module(
        "jobs"
    ).JOBS.keys()
