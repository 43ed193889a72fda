"""Jobs run cheapest first, may stop at their verdicts, and are repeated under the unstated choices."""

import math

import pandas as pd
import pytest
import torch
from helpers import assert_same_metrics
from torch.utils.flop_counter import FlopCounterMode

import widefed
from widefed.config.settings import read_settings
from widefed.models.builtin import architecture
from widefed.research.reproduce import thesis
from widefed.research.reproduce.choices import Choice, Reading, alternatives
from widefed.research.reproduce.estimate import TimeEstimator
from widefed.research.reproduce.folder import ReproductionFolder, ReproductionRecord
from widefed.research.reproduce.jobs import MULTIPLICATIONS
from widefed.research.reproduce.ranges import Range
from widefed.research.reproduce.verdicts import Claim
from widefed.setup.factory import Factory
from widefed.setup.partitioning import read_partition
from widefed.setup.resolve import resolve_config

QUICK = {"quick": True, "progress": False, "device": "cpu"}


@pytest.fixture(autouse=True)
def untimed(monkeypatch):
    monkeypatch.setattr(TimeEstimator, "seconds", lambda *_: 1.0)


def full(experiment, path):
    return ReproductionFolder(path, ReproductionRecord(experiment=experiment, quick=False))


def test_the_multiplications_are_those_that_pytorch_counts():
    for model, millions in MULTIPLICATIONS.items():
        with FlopCounterMode(display=False) as counter:
            architecture(model)((1, 28, 28), 10)(torch.zeros(1, 1, 28, 28))
        assert counter.get_total_flops() / 2e6 == pytest.approx(millions, rel=0.005)


def test_the_cheapest_jobs_come_first(tmp_path):
    models = [job.settings["model"] for job in full("thesis", tmp_path).remaining_jobs([])]
    assert models[2:] == [name for name in MULTIPLICATIONS for _ in range(4)]
    cells = [job.name for job in full("mcmahan", tmp_path).remaining_jobs(["cnn2"])]
    assert (len(cells), cells[0], cells[-1]) == (18, "cnn2-e1-b10-iid", "cnn2-e20-bfull-shards")


@pytest.mark.parametrize(
    ("name", "measured"),
    [("mlp2-e1-b10-iid", 31), ("mlp2-e1-b50-shards", 199), ("cnn2-e1-b50-iid", 61), ("cnn2-e5-b10-iid", 20)],
)
def test_a_cell_is_expected_to_take_about_the_rounds_that_were_measured(name, measured, tmp_path):
    (job,) = full("mcmahan", tmp_path).remaining_jobs([name])
    assert measured / 2 < job.expected_rounds < measured * 2


@pytest.mark.parametrize(
    ("experiment", "name", "expected"),
    [
        ("thesis", "cnn2-adam-shards", 2 * 2 * 3 - 1 + 6),
        ("thesis", "mlp1-sgd-iid", 2 * 3 - 1 + 6),
        ("mcmahan", "cnn2-e5-b50-iid", 2 * 4 - 1 + 2),
    ],
)
def test_every_alternative_is_valid_and_differs_from_the_rest(experiment, name, expected, tmp_path):
    folder = full(experiment, tmp_path)
    (job,) = (each for each in folder.jobs if each.name == name)
    jobs = [job.brief, *(each.job for each in alternatives(job, folder.module.choices(job)))]
    assert len({each.name for each in jobs}) == len({str(each.settings) for each in jobs}) == 1 + expected
    for each in jobs:
        settings = read_settings(
            {k: v for k, v in each.settings.items() if k not in ("vary", "target_accuracy")}
        )
        resolve_config(settings, Factory({}))
        read_partition(settings)


def test_a_range_has_our_figure_and_an_unreached_target_but_no_diverged_run():
    own, *others = (Reading(Claim("", "", ""), 15, ours) for ours in (3, math.nan, 40, math.inf))
    assert [each.ours for each in Range(own, dict(zip("abc", others, strict=True)), 0).ends] == [3, math.inf]


def test_a_brief_job_trains_on_to_the_same_run(tmp_path, monkeypatch, without_reports):
    monkeypatch.setattr(thesis, "LAST_ROUND_JUDGED", 4)
    job, only = tmp_path / "jobs/cnn1-sgd-iid", "cnn1-sgd-iid"
    assert widefed.reproduce("thesis", out=tmp_path, only=only, brief=True, **QUICK).counts["not judged"] == 3
    widefed.resume(tmp_path, progress=False)
    assert len(widefed.load(job).metrics) == 4
    widefed.reproduce("thesis", out=tmp_path, only=only, **QUICK)
    whole = widefed.run(tmp_path / f"settings/{only}.toml", device="cpu", progress=False)
    assert len(whole.metrics) == 10
    assert_same_metrics(widefed.load(job).metrics, whole.metrics)


def test_a_missed_figure_gets_the_range_of_the_same_runs_made_by_hand(tmp_path, monkeypatch, without_reports):
    choices = [
        Choice("Local work", "", "", {"steps": {"local_steps": 5}}),
        Choice("Seed", "", "", {"one": {"seed": 1}}),
    ]
    monkeypatch.setattr(thesis, "choices", lambda job: () if job.scores_clients else choices)
    monkeypatch.setitem(thesis.PUBLISHED_LOSS, "mlp", 10)  # That claim is met.
    monkeypatch.setitem(thesis.PUBLISHED_ACCURACY, "mlp", 1)
    asked = {"out": tmp_path, "only": "mlp1-adam-shards", **QUICK}
    before = widefed.reproduce("thesis", **asked).verdicts
    assert not (tmp_path / "choices.csv").exists()
    assert widefed.reproduce("thesis", choices=True, **asked).verdicts.equals(before)
    table = pd.read_csv(tmp_path / "choices.csv", keep_default_na=False)
    assert "test loss" not in set(table["topic"])
    assert set(table["meets"]) == {""}  # A quick version is not judged.
    found = table[table["topic"] == "test accuracy"].set_index("changes")["ours"].to_dict()
    file = tmp_path / "settings/mlp1-adam-shards.toml"
    by_hand = {
        label: widefed.run(file, device="cpu", progress=False, **changes).summary["test_accuracy"]
        for label, changes in {"": {}, "local_steps=5": {"local_steps": 5}, "seed=1": {"seed": 1}}.items()
    }
    assert found == pytest.approx(by_hand)
    assert len(set(by_hand.values())) == 3

    (tmp_path / "jobs/mlp1-adam-shards-with-one/metrics.csv").unlink()
    widefed.resume(tmp_path, progress=False)
    assert pd.read_csv(tmp_path / "choices.csv", keep_default_na=False).equals(table)
