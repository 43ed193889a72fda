"""The experiments of widefed flow, small, against published figures and predictions."""

import io
import itertools
import pickle
import re
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from displayed import Fragment, figure_names, listed_figures
from PIL import Image

import widefed
from widefed import wide
from widefed.cli.app import execute
from widefed.research.flow import teacher_student
from widefed.research.flow.settings import EXPERIMENTS, TeacherStudent

SMALL = {
    "activations": "--data digits --model wide-cnn --widths 2,4 --depth 1 --repeats 3",
    "rate-transfer": "--data digits --widths 4,8 --depth 1 --repeats 3 --rounds 1 --optimizers sgd",
    "deep-width": "--data digits --widths 4,8 --depth 1 --repeats 3 --rounds 1 --local-steps 2",
    "trajectories": "--teacher 3 --widths 4,12 --steps 20",
    "teacher-student": "--dim 3 --teacher 2 --widths 1-3 --repeats 3 --steps 9 --escape 1 --gradient sampled",
    "spurious-minima": "--teacher 3 --repeats 4",
    "limit": "--widths 8,16 --repeats 2 --cells 32 --time 0.5",
    "jko": "--width 4 --repeats 1 --steps 2,4 --lrs 0.1",
    "polar": "--width 4 --repeats 1 --time 1",
    "neural-ode": "--depths 2,4 --repeats 1 --steps 1",
    "lazy": "--widths 8 --repeats 1 --steps 10",
    "federated": "--data digits --widths 8,16 --width 8 --rows 50 --repeats 3 --rounds 2",
    "approximation": "--widths 2,4 --depths 1 --repeats 2 --steps 3",
}
COLUMNS = {
    "activations": "optimizer scaling layer width repeat change",
    "rate-transfer": "optimizer scaling width lr repeat test_loss",
    "deep-width": "data width repeat measure value",
    "trajectories": "teacher width step risk aligned",
    "jko": "scheme lr step measure repeat value",
    "polar": "time repeat risk gap mass predicted_mass least_potential",
    "neural-ode": "depth repeat error test_accuracy ode_accuracy",
    "teacher-student": "width repeat risk unfinished enough_signs can_descend risk_after_escape",
    "spurious-minima": "teacher width repeat risk steps outcome",
    "limit": "width repeat risk function_distance measure_distance",
    "lazy": "scaling width repeat movement kernel_change risk test_accuracy",
    "federated": "question problem scaling aggregate start width repeat round measure value",
    "approximation": "axis size parameters repeat largest_error",
}
# A frame for every third of the 21 snapshots and the last, and a frame for each round.
FRAMES = {
    "trajectories": {"trajectories_1.gif": 8, "trajectories_2.gif": 8},
    "federated": {"particles.gif": 2},
}


def flow(experiment, **settings):
    return widefed.flow(experiment, progress=False, device="cpu", **settings)


@pytest.mark.parametrize("experiment", EXPERIMENTS)
def test_each_command_writes_its_table_figures_and_page(experiment, tmp_path, capsys):
    assert execute(["flow", experiment, *SMALL[experiment].split(), "--out", str(tmp_path)]) == 0
    result, page = widefed.load(tmp_path), (tmp_path / "report.html").read_text(encoding="utf-8")
    assert result.summary["findings"][0] in capsys.readouterr().out
    assert not result.results.isna().any(axis=None)
    links = re.findall(r'(?:src|href)="([^"]*)"', page)
    assert (
        page.count("<img alt") == len([*tmp_path.glob("figures/*.svg"), *tmp_path.glob("figures/*.gif")]) > 0
    )
    assert all(link.startswith("data:") for link in links)
    frames = {
        path.name: Image.open(io.BytesIO(path.read_bytes())).n_frames
        for path in tmp_path.glob("figures/*.gif")
    }
    assert frames == FRAMES.get(experiment, {})
    assert result.summary["findings"][0] in Fragment(result).text
    with pytest.raises(widefed.InputError) as raised:
        result.plot("none")
    assert sorted(listed_figures(raised.value)) == figure_names(tmp_path)
    assert list(result.results.columns) == COLUMNS[experiment].split()
    assert execute(["flow", experiment, "--out", str(tmp_path)]) == 2
    assert "already holds a run" in capsys.readouterr().err
    assert execute(["resume", str(tmp_path)]) == 2
    assert "experiment of widefed flow" in capsys.readouterr().err


def test_a_result_plots_its_table_in_memory_and_when_loaded(tmp_path):
    settings = {"widths": [8, 16], "repeats": 2, "steps": 10}
    flow("lazy", **settings, out=tmp_path)
    in_memory, loaded = pickle.loads(pickle.dumps(flow("lazy", **settings))), widefed.load(tmp_path)
    for result in (in_memory, loaded):
        means = result.results.groupby(["scaling", "width"])["movement"].mean()
        for bars in result.plot().axes[0].containers:
            assert list(bars.lines[0].get_ydata()) == pytest.approx(list(means[bars.get_label()]))
    # A boundary needs the networks, so the loaded result shows the picture that its report saved.
    assert len(in_memory.plot("boundary_lazy").axes[0].lines) == 2
    (picture,) = loaded.plot("boundary_lazy").axes[0].images
    assert (picture.get_array() == np.asarray(Image.open(tmp_path / "figures/boundary_lazy.png"))).all()
    shutil.rmtree(tmp_path / "figures")
    with pytest.raises(widefed.InputError, match=r"Choose from: movement, kernel_change\.$"):
        loaded.plot("boundary_lazy")


def test_displaying_a_result_makes_no_animation(monkeypatch):
    monkeypatch.delattr("widefed.research.flow.particle_plots.animation")
    result = flow("trajectories", teacher=3, widths=[4, 4], steps=20)
    assert len(Fragment(result).images) == 1
    risks = [y for line in result.plot("risk").axes[0].lines for y in line.get_ydata()]
    assert risks == result.results.query("step > 0")["risk"].tolist()


@pytest.mark.parametrize(("width", "chance"), [(9, 0), (10, 0.18), (12, 0.48), (15, 0.77), (20, 0.96)])
def test_sign_counting_has_its_reference_values(width, chance):
    assert teacher_student.sign_counting(10, width) == pytest.approx(chance, abs=0.005)


def test_sign_counting_is_a_count_of_all_signs():
    signs = list(itertools.product((0, 1), repeat=3 + 5))
    enough = [sum(each[3:]) >= sum(each[:3]) and 5 - sum(each[3:]) >= 3 - sum(each[:3]) for each in signs]
    assert teacher_student.sign_counting(3, 5) == pytest.approx(sum(enough) / len(signs))


def test_descent_in_the_neurons_span_is_descent_in_all_dimensions():
    student, teacher = (
        wide.Network.random(4, 30, repeats=2),
        wide.Network.random(3, 30, repeats=2, scaling="sum"),
    )
    reduced = teacher_student.train(student, teacher, TeacherStudent(dim=30, teacher=3), range(50))
    whole = wide.simulate(student, wide.TeacherRisk(teacher), wide.Descent(0.2), 50).network
    torch.testing.assert_close(reduced.particles, whole.particles, rtol=0, atol=1e-4)


def test_the_defaults_converge_as_published_and_signs_explain_the_failures():
    result = flow("teacher-student", widths=[9, 15, 25], steps=4000)
    assert [row["agrees"] for row in result.summary["by_width"]] == [True] * 3
    assert result.summary["by_width"][-1]["successes"] >= 28
    assert ((result.results["risk"] <= 1e-3) == result.results["enough_signs"]).mean() > 0.9


def test_the_certificates_neurons_free_the_runs_that_were_stuck():
    results = flow("teacher-student", dim=12, teacher=3, widths=3, repeats=12, steps=1500, escape=3).results
    assert results["can_descend"].equals(results["risk"] > 1e-3)
    assert results["can_descend"].sum() >= 4
    assert (results["risk_after_escape"] <= 1e-3).all()


def test_spurious_minima_come_as_often_as_published():
    result = flow("spurious-minima", teacher=10, widths=[10, 11], repeats=150)
    assert all(row["low"] <= row["published"] <= row["high"] for row in result.summary["by_case"])
    assert set(result.results["outcome"]) == {"solved", "stalled"}


def test_particles_approach_the_grid_at_the_root_of_the_width():
    orders = flow("limit", widths=[16, 64, 256], repeats=24, cells=256, time=2).summary["orders"]
    assert [each["order"] for each in orders.values()] == pytest.approx([-0.5, -0.5], abs=0.12)


def test_lazy_neurons_move_less_with_width_and_mean_field_ones_do_not():
    orders = flow("lazy", widths=[256, 2048], repeats=2, examples=36, steps=600).summary["orders"]
    assert [orders[name]["order"] for name in ("mean-field", "lazy")] == pytest.approx([0, -0.5], abs=0.1)


def test_a_users_function_is_fitted_ever_better_with_width_and_depth(tmp_path):
    (tmp_path / "wave.py").write_text("def wave(x):\n    return (9 * x[:, 0]).cos()\n")
    results = flow(
        "approximation",
        function=f"{tmp_path / 'wave.py'}:wave",
        widths=[1, 8],
        depths=[1, 4],
        repeats=3,
        steps=80,
    ).results
    best = results.groupby(["axis", "size"])["largest_error"].min()
    # One neuron is monotone, so it misses a cosine's rise and fall by half their height.
    assert best["width", 1] >= 0.99 > 0.01 > best["width", 8]
    assert best["depth", 4] < 0.3 * best["depth", 1]


def test_runs_that_diverge_are_counted_and_said(tmp_path):
    result = flow("teacher-student", dim=5, teacher=2, widths=3, repeats=2, steps=100, lr=50, out=tmp_path)
    assert pd.read_csv(tmp_path / "results.csv")["risk"].isna().all()
    assert "diverged" in result.summary["cautions"][0]


@pytest.mark.parametrize(
    ("experiment", "settings", "message"),
    [
        ("lazzy", {}, "Did you mean 'lazy'"),
        ("limit", {"width": 3}, "Did you mean 'widths'"),
        ("limit", {"widths": "30-1"}, "widths should be a valid integer"),
        ("limit", {"widths": "4,4"}, "twice"),
        ("limit", {"widths": "1-999999999"}, "at most 1000"),
        ("trajectories", {"teacher": "2,3,4", "widths": "5,20"}, "one for each width"),
        ("teacher-student", {"repeats": 10**6, "dim": 10**6}, "Not enough memory"),
        ("approximation", {"function": "math:sin"}, "failed on a tensor"),
    ],
)
def test_bad_settings_are_named(experiment, settings, message):
    with pytest.raises(widefed.InputError, match=message):
        flow(experiment, **settings)


@pytest.mark.parametrize(
    ("experiment", "settings", "caution"),
    [
        ("teacher-student", {"widths": 20, "repeats": 4, "steps": 20}, "Raise steps"),
        ("spurious-minima", {"teacher": 8, "widths": 8, "repeats": 9, "steps": 20}, "Raise steps"),
        ("limit", {"widths": [64, 1024], "repeats": 2, "time": 1, "cells": 16}, "Raise cells"),
        ("lazy", {"widths": 8, "repeats": 2, "steps": 100, "lr": 100}, "Lower lr"),
    ],
)
def test_nothing_is_concluded_from_runs_that_cannot_show_it(experiment, settings, caution):
    summary = flow(experiment, **settings).summary
    assert caution in " ".join(summary["cautions"])
    assert not re.search("published|Bach", " ".join(summary["findings"]))
