"""Training a grid of runs, choosing its best setting, and resuming it."""

import itertools
import math
import re
import shutil

import numpy as np
import pandas as pd
import pytest
import zoo
from helpers import (
    Point,
    assert_same_metrics,
    assert_same_model,
    half_square,
    holding,
    random_clients,
    run,
    seeded,
)

import widefed
from widefed.cli.app import execute
from widefed.io import folder as files
from widefed.report.digits import with_margin
from widefed.reporter import Reporter


def sweep(**settings):
    return widefed.sweep(**{"rounds": 2, "per_round": "all", "device": "cpu", "progress": False, **settings})


class Recorder(Reporter):
    def __init__(self, stop_at=None):
        self.stop_at, self.description, self.count = stop_at, None, 0

    def start(self, description, rounds_done, rounds, unit):
        self.description, self.total = description, rounds

    def progress(self, metrics):
        self.count = metrics["round"]
        if self.count == self.stop_at:
            raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("vary", "stacks"),
    [
        ({"seed": [0, 1], "lr": [0.01, 0.1], "weight_decay": [0, 0.1]}, "8 runs in 1 stack"),
        (
            {"server_lr": [0.5, 1], "weighting": ["examples", "uniform"], "rounds": [1, 3]},
            "8 runs in 1 stack",
        ),
        (
            {"partition": ["shards", "dirichlet"], "clients": [5, 12], "validation": [0, 0.2]},
            "8 runs in 1 stack",
        ),
        (
            {"lr_schedule": ["constant", "cosine"], "per_round": [1, "all"], "chunk_size": [3]},
            "4 runs in 1 stack",
        ),
        ({"model": ["linear", "mlp1"], "optimizer": ["sgd", "adam"], "seed": [3, 4]}, "8 runs in 4 stacks"),
        (
            {"algorithm": ["fedavg", "fedsgd"], "executor": ["auto", "reference"], "seed": [0, 1]},
            "8 runs in 4 stacks",
        ),
    ],
)
def test_a_run_inside_a_sweep_equals_the_same_run_alone(vary, stacks):
    base = {
        "data": random_clients([150])[0],
        "test": random_clients([20], seed=1)[0],
        "dtype": "float64",
        "per_round": 4,
        "rounds": 3,
    }
    recorder = Recorder()
    result = sweep(**base, vary=vary, progress=recorder)
    assert (recorder.description.partition(",")[0], recorder.count) == (stacks, recorder.total)
    for position, values in enumerate(itertools.product(*vary.values())):
        alone, inside = run(**base | dict(zip(vary, values, strict=True))), result.results[position]
        assert inside.settings == alone.settings
        assert_same_model(inside.model, alone.model, 1e-9)
        pd.testing.assert_frame_equal(
            inside.metrics.drop(columns="train_seconds"),
            alone.metrics.drop(columns="train_seconds"),
            rtol=0,
            atol=1e-9,
        )
        assert result.runs.loc[position, list(vary)].tolist() == list(values)
        assert result.runs.loc[position, "test_accuracy"] == alone.summary["test_accuracy"]


def test_own_modules_keep_their_buffers_apart_in_a_sweep():
    build, shape = zoo.STACKABLE["normalised residual"]
    objects = {"model": seeded(build).double(), "data": random_clients([12, 25, 7], shape), "rounds": 2}
    result = sweep(
        **objects, vary={"optimizer.momentum": [0.5], "lr": np.array([0.01, 0.2]), "seed": range(2)}
    )
    for inside in result.results:
        alone = run(
            **objects, optimizer="sgd:momentum=0.5", lr=inside.settings["lr"], seed=inside.settings["seed"]
        )
        assert_same_model(inside.model, alone.model, 1e-9)


def test_a_diverging_run_is_marked_and_harms_no_other():
    job = {
        "model": Point(1.0),
        "data": [holding(0), holding(0)],
        "test": holding(0),
        "loss": half_square,
        "rounds": 6,
    }
    result = sweep(**job, vary={"lr": [0.5, 1e100, 0.25]})
    assert result.runs["status"].tolist() == ["finished", "diverged", "finished"]
    # The test loss, x²/2, overflows in the second round.
    assert result.runs["rounds_done"].tolist() == [6, 1, 6]
    assert result.runs["test_loss"].tolist() == pytest.approx(
        [0.5**12 / 2, math.nan, 0.75**12 / 2], nan_ok=True
    )


def test_the_best_is_chosen_on_validation_rows_even_when_the_test_set_disagrees():
    job = {
        "model": Point(),
        "data": [holding(*[1] * 4)],
        "test": holding(0),
        "loss": half_square,
        "vary": {"lr": [0, 0.1, 0.9]},
    }
    assert sweep(**job).best.empty
    result = sweep(**job, validation=0.5)
    assert result.table["test_loss"].idxmin() == 0
    assert result.best["lr"].tolist() == [0.9]


def test_each_problem_has_its_own_best():
    result = sweep(vary={"partition": ["iid", "shards"], "lr": [0, 0.05]}, validation=0.2, model="linear")
    assert result.best[["partition", "lr"]].to_numpy().tolist() == [["iid", 0.05], ["shards", 0.05]]


def test_rounds_to_the_target_are_the_median_with_misses_counted_as_slowest():
    result = sweep(
        vary={"lr": [1e-4, 0.02], "seed": [0, 1, 2]}, rounds=12, model="linear", target_accuracy=0.7
    )
    firsts = [int(np.argmax(each.metrics["test_accuracy"] >= 0.7)) + 1 for each in result.results[3:]]
    assert min(firsts) > 1
    assert result.runs["rounds_to_target"].tolist() == [pd.NA] * 3 + firsts
    assert result.table["rounds_to_target"].tolist() == pytest.approx(
        [math.nan, sorted(firsts)[1]], nan_ok=True
    )


GRID = {
    "vary": {"model": ["linear", "mlp2"], "lr": [0.05, 1e9], "seed": [0, 1]},
    "per_round": 3,
    "eval_every": 2,
}


def assert_same_sweep(resumed, straight, tolerance=0.0):
    assert resumed.runs["status"].tolist() == straight.runs["status"].tolist()
    for ours, theirs in zip(resumed.results, straight.results, strict=True):
        assert_same_model(ours.model, theirs.model, tolerance)
        if not tolerance:
            assert_same_metrics(ours.metrics, theirs.metrics)


@pytest.mark.parametrize("stop_at", [6, 25])
def test_an_interrupted_sweep_resumes_to_the_same_bits(tmp_path, without_reports, stop_at, level):
    straight = sweep(**GRID, rounds=5)
    with pytest.raises(KeyboardInterrupt):
        sweep(**GRID, rounds=5, out=tmp_path, progress=Recorder(stop_at))
    assert "unfinished" in widefed.load(tmp_path).runs["status"].tolist()
    assert execute(["report", str(tmp_path)]) == 0
    assert "diverged" in straight.runs["status"].tolist()
    assert_same_sweep(widefed.resume(tmp_path), straight)
    assert_same_sweep(widefed.load(tmp_path), straight)


def test_a_sweep_extends_also_when_one_run_has_gone_ahead(tmp_path, without_reports):
    job = {"vary": {"seed": [0, 1, 2]}, "model": seeded(zoo.tied).double(), "data": random_clients([15, 22])}
    objects = {"model": job["model"], "data": job["data"]}
    sweep(**job, rounds=2, out=tmp_path)
    widefed.resume(tmp_path / "runs/002", rounds=4, **objects)
    with pytest.raises(widefed.InputError, match="data differ"):
        widefed.resume(tmp_path, rounds=5, model=job["model"], data=job["data"][::-1])
    assert_same_sweep(widefed.resume(tmp_path, rounds=5, **objects), sweep(**job, rounds=5), 1e-12)
    config = tmp_path / files.CONFIG
    config.write_text("lr = 1\n" + config.read_text())
    with pytest.raises(widefed.InputError, match="was edited"):
        widefed.resume(tmp_path, **objects)


def test_the_command_succeeds_with_a_diverged_run_and_writes_tables_a_page_and_a_config(tmp_path, capsys):
    flags = "--model mlp2 --rounds 3 --validation 0.1 --vary lr=0.01,0.1,1e9 --vary seed=0,1"
    flags += " --target-accuracy 0.5"
    first = tmp_path / "first"
    assert execute(["sweep", *flags.split(), "--out", str(first)]) == 0
    assert "Best on validation data: lr=0.1." in capsys.readouterr().out
    runs = pd.read_csv(first / "runs.csv")
    assert runs["status"].tolist() == ["finished"] * 4 + ["diverged"] * 2
    first_seed, second_seed = runs["test_accuracy"][2:4]
    margin = 12.706 * abs(first_seed - second_seed) / 2  # Student's t with one degree of freedom.
    mean = with_margin((first_seed + second_seed) / 2, margin, percent=True).removesuffix("%")
    assert all(
        mean in (first / name).read_text().replace(r"$\pm$", "±")
        for name in ("table.md", "table.tex", "report.html")
    )
    assert pd.read_csv(first / "table.csv")["best"].tolist() == [False, True, False]
    assert "2 of 6 runs diverged" in (first / "report.html").read_text()
    curves = (first / "figures/test_accuracy.svg").read_text(encoding="utf-8")
    assert re.findall(r"<!-- lr=(.*) -->", curves) == ["0.01", "0.1"]

    again = widefed.sweep(first / files.CONFIG, progress=False)
    assert again.runs["test_loss"].tolist() == pytest.approx(runs["test_loss"].tolist(), nan_ok=True)
    assert again.target_accuracy == 0.5
    assert execute(["run", str(first / files.CONFIG)]) == 2
    assert "sweep" in capsys.readouterr().err
    assert execute(["sweep", *flags.split(), "--out", str(first)]) == 2
    assert "already holds" in capsys.readouterr().err


def test_runs_of_unequal_length_are_never_compared(tmp_path, without_reports):
    sweep(vary={"batch_size": [50, 10]}, validation=0.2, out=tmp_path)
    with pytest.raises(KeyboardInterrupt):
        widefed.resume(tmp_path, rounds=6, progress=Recorder(stop_at=9))
    (tmp_path / "runs/002/summary.json").write_text("{")
    widefed.resume(tmp_path / "runs/002", rounds=3)
    halfway = widefed.load(tmp_path)
    assert halfway.runs["status"].tolist() == ["finished", "unfinished"]
    assert halfway.best.empty
    widefed.resume(tmp_path / "runs/002", rounds=7)
    assert widefed.load(tmp_path).runs["status"].tolist() == ["finished", "extended"]
    with pytest.raises(widefed.InputError, match=r"002: rounds is 6, but the run has already done 7"):
        widefed.resume(tmp_path)
    (tmp_path / "runs/002/model.safetensors").write_bytes(b"cut")
    widefed.resume(tmp_path, rounds=7)
    assert len(widefed.load(tmp_path).best) == 1


def test_a_default_that_follows_a_varied_setting_is_shown():
    assert sweep(vary={"optimizer": ["sgd", "adam"]}, model="linear").table["lr"].tolist() == [0.05, 0.001]
    assert "lr" not in sweep(vary={"optimizer": ["sgd", "adam"]}, model="linear", lr=0.01).table


def test_a_flag_for_a_part_keeps_the_files_varied_parameter_and_a_new_target_is_kept(
    tmp_path, without_reports
):
    (tmp_path / "job.toml").write_text("rounds = 2\n[vary]\npartition.alpha = [0.1, 1]")
    out = str(tmp_path / "sweep")
    assert execute(["sweep", str(tmp_path / "job.toml"), "--partition", "dirichlet", "--out", out]) == 0
    assert execute(["report", out, "--target-accuracy", "0.25"]) == 0
    found = widefed.load(out)
    assert (found.runs["partition.alpha"].tolist(), found.target_accuracy) == ([0.1, 1], 0.25)


def test_a_sweep_with_unstarted_runs_cannot_be_extended_past_a_cosine_schedule(tmp_path, without_reports):
    job = {"model": Point(), "data": [holding(1)], "loss": half_square}
    sweep(**job, lr_schedule="cosine:final=0.1", executor="reference", vary={"seed": [0, 1]}, out=tmp_path)
    shutil.rmtree(tmp_path / "runs/002")
    with pytest.raises(widefed.InputError, match="Finish this sweep before extending it"):
        widefed.resume(tmp_path, rounds=3, **job)
    assert widefed.resume(tmp_path, **job).runs["status"].tolist() == ["finished"] * 2
