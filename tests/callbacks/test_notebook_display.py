"""Progress in a notebook: the frames that a job sends, and what a real kernel's client saves."""

import asyncio
import base64
import math
import re
from html import unescape
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import pytest
from helpers import random_clients
from hypothesis import given
from hypothesis import strategies as st
from jupyter_core.utils import ensure_async
from kernels import execute, kernel_for, value_of
from nbformat.v4 import new_notebook
from torch import nn

import widefed
from widefed.callbacks import notebook_display
from widefed.callbacks.live_chart import BOTTOM, MAX_CURVES, MAX_POINTS, TOP, LiveChart
from widefed.callbacks.notebook_display import NotebookDisplay

JOB = {"model": "linear", "clients": 3, "local_steps": 1, "executor": "reference", "device": "cpu"}


def drawing(html):
    encoded = re.search(r'base64,([^"]*)', html)
    return encoded and ElementTree.fromstring(base64.b64decode(encoded[1]))


def curves(html):
    """The points of each curve, as a reader would take them from the axes' labels."""
    if (svg := drawing(html)) is None:
        return []
    labels = svg.findall("{*}text")[1:-1]
    axes = []
    for name, anchor in (("x", "middle"), ("y", "end")):
        ticks = [each for each in labels if each.get("text-anchor") == anchor]
        values = [float(each.text.replace("%", "e-2").replace(",", "")) for each in ticks]
        axes.append(np.poly1d(np.polyfit([float(each.get(name)) for each in ticks], values, 1)))
    lines = (
        np.array([p.split(",") for p in each.get("points").split()], float)
        for each in svg.findall("{*}polyline")
    )
    return [(axes[0](line[:, 0]), axes[1](line[:, 1])) for line in lines]


def assert_shows(curve, metrics, column):
    shown = metrics.dropna(subset=column)
    assert curve[0] == pytest.approx(shown["round"].to_numpy(), abs=0.01)
    assert curve[1] == pytest.approx(shown[column].to_numpy(), abs=0.002)


@pytest.fixture
def screen(monkeypatch):
    """As in a notebook, with a clock that only the test and the frames move."""
    screen = SimpleNamespace(frames=[], now=0.0, seconds_per_frame=0.0)

    def show(frame, **_):
        screen.frames.append(frame)
        screen.now += screen.seconds_per_frame
        return SimpleNamespace(update=show)

    monkeypatch.setattr("rich.console._is_jupyter", lambda: True)
    monkeypatch.setattr(notebook_display, "display", show)
    monkeypatch.setattr(notebook_display, "time", SimpleNamespace(monotonic=lambda: screen.now))
    screen.rounds_taking = lambda seconds: [lambda _: setattr(screen, "now", screen.now + seconds)]
    return screen


def test_the_curve_grows_and_the_time_left_falls(screen):
    result = widefed.run(**JOB, rounds=6, callbacks=screen.rounds_taking(10))
    lengths = [[len(x) for x, _ in curves(frame["text/html"])] for frame in screen.frames]
    assert lengths == [[], [2], [3], [4], [5], [6], [6]]
    assert_shows(curves(screen.frames[-1]["text/html"])[0], result.metrics, "test_accuracy")
    # The callback moves the clock after each round's frame, so 5 rounds have taken 40 seconds.
    assert re.search(r"Round 5/6, test accuracy [\d.]+%, 0:00:08 left", screen.frames[4]["text/plain"])
    assert screen.frames[-1]["text/plain"].endswith("done in 0:01:00")


def test_a_short_run_draws_only_its_start_and_its_end(screen):
    widefed.run(**JOB, rounds=20, callbacks=screen.rounds_taking(0.01))
    assert len(screen.frames) == 2


def test_slow_frames_are_drawn_less_often(screen):
    screen.seconds_per_frame = 0.2
    with NotebookDisplay() as display:
        display.start("", 0, 1000)
        for number in range(1, 1001):
            screen.now += 0.1
            display.progress({"round": number})
    assert 0.01 < len(screen.frames) * screen.seconds_per_frame / screen.now < 0.03


def test_a_resumed_run_shows_its_earlier_rounds(screen, tmp_path, without_reports):
    widefed.run(**JOB, rounds=4, eval_every=2, out=tmp_path, progress=False)
    assert screen.frames == []
    result = widefed.resume(tmp_path, rounds=8)
    assert_shows(curves(screen.frames[-1]["text/html"])[0], result.metrics, "test_accuracy")


def test_a_sweep_has_a_curve_for_each_run_and_a_name_for_each_setting(screen):
    sweep = widefed.sweep(**JOB, rounds=3, vary={"lr": [0.01, 0.1], "seed": [0, 1]})
    html = screen.frames[-1]["text/html"]
    for curve, result in zip(curves(html), sweep.results, strict=True):
        assert_shows(curve, result.metrics, "test_accuracy")
    colours = [each.get("stroke") for each in drawing(html).findall("{*}polyline")]
    assert colours[0] == colours[1] != colours[2] == colours[3]
    assert re.findall(r'(#\w+)"></span> ([^<]*)', html) == [(colours[0], "lr=0.01"), (colours[2], "lr=0.1")]
    assert "Round 12/12" in html


def test_another_study_has_only_its_bar(screen):
    widefed.compare(**JOB, rounds=2, seeds=2, tune=False)
    assert re.search(r"Round (\d+)/\1, done", screen.frames[-1]["text/html"])
    assert drawing(screen.frames[-1]["text/html"]) is None


def test_under_dp_sgd_the_training_loss_is_not_drawn(screen):
    job = JOB | {"data": random_clients([20] * 3), "rounds": 3, "model": nn.Linear(6, 3)}
    result = widefed.run(**job)
    assert_shows(curves(screen.frames[-1]["text/html"])[0], result.metrics, "train_loss")
    screen.frames.clear()
    widefed.run(**job, privacy="dp-sgd:noise=1", callbacks=screen.rounds_taking(1))
    assert not any("loss" in frame["text/html"] or "<img" in frame["text/html"] for frame in screen.frames)
    assert ", ε " in screen.frames[-1]["text/plain"]


def test_names_stay_text_and_a_download_counts_bytes(screen):
    name = '<b onclick="x">$a$ & b</b>'
    with NotebookDisplay() as display:
        display.download(name, 2000, 4000)
        assert "2.0 kB/4.0 kB" in screen.frames[-1]["text/plain"]
        display.start(name, 0, 1, unit=name)
        display.curve(0, name, {"round": 1, "test_loss": 1.0})
    html = screen.frames[-1]["text/html"]
    assert "<b " not in html
    assert unescape(html).count(name) == 4


@given(st.lists(st.floats(), min_size=1, max_size=4), st.booleans())
def test_any_scores_lie_within_the_axes(values, is_share):
    chart = LiveChart()
    for number, value in enumerate(values, 1):
        score = {"test_accuracy": min(abs(value), 1)} if is_share else {"test_loss": value}
        chart.add(0, "", {"round": number, **score})
    if (svg := drawing(chart.html())) is not None:
        heights = [float(each.split(",")[1]) for each in svg.find("{*}polyline").get("points").split()]
        assert all(TOP <= each <= BOTTOM for each in heights)


def test_a_frame_does_not_grow_with_the_job():
    chart = LiveChart()
    for run in range(MAX_CURVES + 5):
        for number in range(1, 401):
            chart.add(run, f"lr={run}", {"round": number, "test_loss": 2 + math.sin(number)})
    drawn = curves(chart.html())
    assert len(drawn) == MAX_CURVES
    assert all(len(x) <= MAX_POINTS + 1 and round(x[-1]) == 400 for x, _ in drawn)


def test_a_real_kernel_saves_one_frame_and_its_interrupt_keeps_the_result(tmp_path):
    with kernel_for(new_notebook(), tmp_path, allow_errors=True) as client:
        process = client.process_message

        def interrupt_once_a_curve_shows(message, *cell):
            if message["msg_type"] == "update_display_data" and "<img" in str(message["content"]):
                client.process_message = process
                client.interrupting = asyncio.ensure_future(ensure_async(client.km.interrupt_kernel()))
            return process(message, *cell)

        client.process_message = interrupt_once_a_curve_shows
        frame, error = execute(client, f"import widefed\nresult = widefed.run(**{JOB}, rounds=10**5)")
        assert (frame.output_type, error.ename) == ("display_data", "KeyboardInterrupt")
        assert "interrupted after" in frame.data["text/plain"]
        assert "widefed.interrupted_result()" in frame.data["text/html"]
        assert "widefed.interrupted_result()" in error.traceback[-1]
        comparison = f"""
import torch
partial = widefed.interrupted_result()
shorter = widefed.run(**{JOB}, rounds=len(partial.metrics), progress=False)
torch.testing.assert_close(partial.model.state_dict(), shorter.model.state_dict(), rtol=0, atol=0)
assert partial.metrics["test_loss"].equals(shorter.metrics["test_loss"])
"""
        assert execute(client, comparison) == []
        assert value_of(client, "[partial.summary['status'], 'result' in globals()]") == ["unfinished", False]
