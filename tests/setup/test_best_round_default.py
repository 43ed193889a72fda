"""On a table, run and sweep hold out validation rows and keep the round with the lowest loss on them."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import widefed
from widefed.config.settings import read_settings
from widefed.reporter import Reporter
from widefed.setup.best_round import keeps_best_round
from widefed.setup.data_provider import DataProvider


def table(rows, columns=4, signal=0.0, classifies=False, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, columns))
    y = signal * x[:, 0] * x[:, 1] + rng.normal(size=rows)
    return pd.DataFrame(x).add_prefix("x").assign(y=y > 0 if classifies else y)


JOB = {"target": "y", "clients": 2, "device": "cpu", "progress": False}


@pytest.mark.parametrize("classifies", [False, True])
def test_noise_is_not_overfitted(classifies):
    job = JOB | {"data": table(400, 50, 0, classifies), "test": table(1000, 50, 0, classifies, seed=1)}
    lowest_possible = np.log(2) if classifies else job["test"]["y"].var()
    default, last = widefed.run(**job), widefed.run(**job, rounds=50)
    assert default.summary["test_loss"] < 1.06 * lowest_possible
    assert last.summary["test_loss"] > 1.2 * lowest_possible
    assert (default.summary["examples"], last.summary["examples"]) == (340, 400)
    kept = default.metrics.loc[default.metrics["validation_loss"].idxmin()]
    assert (default.summary["best_round"], default.summary["test_loss"]) == (kept["round"], kept["test_loss"])
    if classifies:  # So the accuracy did not decide.
        assert kept["validation_accuracy"] < default.metrics["validation_accuracy"].max()


def test_a_clean_table_is_learned_as_well_as_on_all_its_rows():
    job = JOB | {"data": table(600, signal=4), "test": table(1000, signal=4, seed=1)}
    default, last = (widefed.run(**job, rounds=rounds).summary["test_loss"] for rounds in (None, 50))
    assert default < 1.05 * last < 0.15 * job["test"]["y"].var()


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, True),
        ({"lr": 0.1, "model": "linear", "algorithm": "scaffold", "test_share": 0.3}, True),
        ({"partition": "features"}, True),
        ({"clients": 33}, True),
        ({"clients": 100, "test_share": 0.001}, False),
        ({"rounds": 50}, False),
        ({"keep": "last"}, False),
        ({"validation": 0}, False),
        ({"patience": 3}, False),
        ({"test_share": 0}, False),
        ({"test_share": 0.8}, False),
        ({"watch": True}, False),
        ({"privacy": "gaussian:epsilon=8"}, False),
        ({"privacy": "dp-sgd:epsilon=3"}, False),
        ({"algorithm": "ditto"}, False),
        ({"finetune": 1}, False),
        ({"group": "family"}, False),
    ],
    ids=str,
)
def test_when_it_applies(given, expected):
    objects = {"data": table(100).assign(family=np.arange(100) % 3)}
    settings = read_settings({"data": "<python>", "target": "y", "clients": 2} | given)
    assert keeps_best_round(settings, objects, DataProvider(objects, Reporter())) is expected


def test_a_wrong_name_is_refused_before_the_table_is_read(tmp_path):
    (tmp_path / "empty.csv").touch()
    with pytest.raises(widefed.InputError, match="Unknown model"):
        widefed.run(**JOB, data=tmp_path / "empty.csv", model="mlpp")


def test_only_flat_arrays_are_tables(tmp_path):
    for shape, expected in (((6,), True), ((2, 3), False)):
        path = tmp_path / f"{len(shape)}.npz"
        np.savez(path, x=np.random.default_rng(0).normal(size=(200, *shape)), y=np.arange(200) % 2)
        settings = read_settings({"data": str(path)})
        assert keeps_best_round(settings, {}, DataProvider({}, Reporter())) is expected


def test_clients_of_two_rows_hold_out_the_share_between_them():
    result = widefed.run(
        **JOB | {"clients": 20}, data=table(40), test=table(9, seed=1), validation=0.2, rounds=1
    )
    assert result.clients["validation_examples"].sum() == 8
    assert (result.clients["examples"] + result.clients["validation_examples"] == 2).all()
    assert result.clients["examples"].min() == 1


def test_the_local_steps_follow_the_rows_of_a_cohort():
    job = JOB | {"data": table(6000, classifies=True), "rounds": 1, "test_share": 0}
    steps = [widefed.run(**job | {"clients": each}).settings["local_steps"] for each in (10, 100, 400)]
    assert steps == [40, 40, 10]


def test_a_sweep_resumes_with_the_local_steps_that_it_started_with(tmp_path, monkeypatch, without_reports):
    job = JOB | {"data": table(100), "model": "linear", "vary": {"seed": [0, 1]}}
    with monkeypatch.context() as older:
        older.setattr("widefed.setup.data_defaults._local_steps", lambda *_: 7)
        widefed.sweep(**job, rounds=1, out=tmp_path)
    resumed = widefed.resume(tmp_path, data=job["data"], rounds=2, progress=False)
    whole = widefed.sweep(**job, rounds=2, local_steps=7)
    assert resumed.runs["test_loss"].equals(whole.runs["test_loss"])


def test_a_wide_table_gets_weight_decay_unless_it_is_given():
    job = JOB | {"data": table(60, 30), "model": "linear", "rounds": 1, "validation": 0.2}
    cases = {"keep": "lowest-loss"}, {"keep": "lowest-loss", "weight_decay": 0}, {}
    assert [widefed.run(**job, **each).settings["weight_decay"] for each in cases] == [0.05, 0, 0]


def test_a_sweeps_runs_all_get_it_or_none_does():
    job = JOB | {"data": table(100), "model": "linear", "local_steps": 1}
    swept, alone = widefed.sweep(**job, vary={"seed": [0, 1]}), widefed.run(**job, seed=1)
    assert swept.results[1].settings == alone.settings
    assert swept.runs["best_round"][1] == alone.summary["best_round"]
    assert swept.results[1].summary["test_loss"] == pytest.approx(alone.summary["test_loss"], rel=1e-5)
    mixed = widefed.sweep(**job, vary={"finetune": [0, 1]})
    assert [each.summary["examples"] for each in mixed.results] == [80, 80]


@pytest.mark.parametrize("is_older", [False, True])
def test_a_sweep_resumes_as_it_started(tmp_path, monkeypatch, is_older):
    job = JOB | {"data": table(100), "model": "linear", "local_steps": 1, "vary": {"seed": [0]}}
    monkeypatch.setattr("widefed.studies.sweep.report.write_sweep_files", lambda *_: None)
    with monkeypatch.context() as older:
        if is_older:
            older.setattr("widefed.studies.sweep.study.keeps_best_round", lambda *_: False)
        widefed.sweep(**job, out=tmp_path)
    (resumed,) = widefed.resume(tmp_path, data=job["data"], rounds=52, progress=False).results
    held_out = {} if is_older else {"validation": 0.15, "keep": "lowest-loss"}
    (whole,) = widefed.sweep(**job, rounds=52, **held_out).results
    assert resumed.settings == whole.settings
    assert resumed.summary["test_loss"] == whole.summary["test_loss"]


@pytest.mark.parametrize(
    "changes", [{"algorithm": "ditto"}, {"validation": 0}, {"privacy": "dp-sgd:noise=1"}]
)
def test_a_default_runs_file_serves_runs_that_cannot_keep_their_best_round(
    changes, tmp_path, without_reports
):
    examples = Path(__file__).parents[2] / "examples"
    job = {
        "data": examples / "clinics.csv",
        "target": "readmitted",
        "client_column": "clinic",
        "progress": False,
    }
    assert widefed.run(**job, out=tmp_path / "run").settings["keep"] == "lowest-loss"
    public = examples / "public-visits.csv" if "privacy" in changes else None
    again = widefed.run(tmp_path / "run", **changes, public=public, rounds=2, progress=False)
    assert again.settings["keep"] == "last"
    assert widefed.deploy(tmp_path / "run", out=tmp_path / "app", progress=False)
