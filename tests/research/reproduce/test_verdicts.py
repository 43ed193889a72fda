"""Verdicts follow the stated rules, and the full jobs are the published ones. Nothing is trained here."""

import math
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest

from widefed.cli.app import execute
from widefed.config.settings import read_settings
from widefed.research.flow.settings import read_flow_settings
from widefed.research.reproduce import thesis, two_clients
from widefed.research.reproduce.catalogue import EXPERIMENTS
from widefed.research.reproduce.folder import ReproductionFolder, ReproductionRecord
from widefed.research.reproduce.lecture import follows_trend, rule_claims, rules
from widefed.research.reproduce.thesis_page import Variant
from widefed.research.reproduce.verdicts import Claim
from widefed.studies.sweep.folder import split_plan
from widefed.studies.sweep.grid import Grid


def full(experiment, folder=Path()):
    return ReproductionFolder(folder, ReproductionRecord(experiment=experiment, quick=False))


def findings(folder):
    return folder.module.findings(folder).claims


@pytest.mark.parametrize(
    ("experiment", "checks"),
    [
        ("thesis", []),
        ("mcmahan", []),
        ("wide", ["Figure 3.3", "Figure 3.4", "Mass of 1,000 neurons within 5° of the teacher's directions"]),
    ],
)
def test_what_no_source_states_is_a_check_of_our_own(experiment, checks):
    assert [
        each.claim.partition(":")[0] for each in findings(full(experiment)) if each.kind != "published"
    ] == checks


@pytest.mark.parametrize(
    ("experiment", "jobs"), [("thesis", 26), ("lecture", 15), ("mcmahan", 36), ("wide", 5)]
)
def test_every_full_job_is_a_valid_settings_file_and_unrun_claims_say_so(experiment, jobs, tmp_path):
    folder = full(experiment, tmp_path)
    assert len({job.name for job in folder.jobs}) == len(folder.jobs) == jobs
    for job in folder.jobs:
        if job.flow:
            read_flow_settings(job.flow, job.settings)
        elif job.command == "sweep":
            Grid.read(*split_plan(dict(job.settings), job.name)[:2])
        else:
            read_settings(job.settings)
    folder.write_record()
    assert execute(["report", str(tmp_path)]) == 0
    assert set(pd.read_csv(tmp_path / "verdicts.csv")["verdict"]) == {"not run"}
    assert EXPERIMENTS[experiment].split()[0].rstrip("'") in (tmp_path / "report.html").read_text(
        encoding="utf-8"
    )


@pytest.mark.parametrize(
    ("ours", "verdict", "note"),
    [
        (100, "met", ""),
        (50, "met", "2.0× fewer"),
        (200, "met", "2.0× more"),
        (40, "missed", "2.5× fewer"),
        (210, "missed", "2.1× more"),
        (None, "missed", "never got there"),
    ],
)
def test_rounds_are_met_within_a_factor_of_two_either_way(ours, verdict, note):
    claim = Claim("", "", "100").judged_by_rounds(ours, 100, 300)
    assert (claim.verdict, claim.note) == (verdict, note)


@pytest.mark.parametrize(
    ("values", "trends"),
    [
        ([1, 2, 2, math.inf], {"rises"}),
        ([9, 3, 3], {"falls"}),
        ([1, 3, 2], set()),
        ([4, 4], {"stays"}),
        ([4, 5, 4.5], {"stays"}),
        ([4, 5.1, 4.5], set()),
    ],
)
def test_a_trend_may_pause_but_not_turn(values, trends):
    assert {trend for trend in ("rises", "falls", "stays") if follows_trend(values, trend)} == trends


def test_the_thesis_is_judged_at_round_100_and_not_at_its_best():
    accuracy = [0.5] * 19 + [0.99] * 80 + [0.97] + [0.99] * 200
    metrics = pd.DataFrame({"round": range(1, 301), "test_accuracy": accuracy, "test_loss": 0.1})

    def verdicts(model, rows=300):
        run = SimpleNamespace(metrics=metrics[:rows], settings={"rounds": 300})
        return [claim.verdict for claim in thesis.claims_about(Variant(model, "sgd", "iid"), run, 100)]

    assert verdicts("mlp2") == ["met", "met", "met"]
    assert verdicts("cnn1") == ["missed", "missed", "met"]
    assert verdicts("mlp2", rows=50) == ["missed"] * 3


@pytest.mark.parametrize(("loss", "shown"), [(0.03313, "0.03313"), (0.0441, "0.044")])
def test_a_missed_loss_is_not_rounded_to_the_published_one(loss, shown):
    metrics = pd.DataFrame({"round": range(1, 101), "test_accuracy": 0.99, "test_loss": loss})
    run = SimpleNamespace(metrics=metrics, settings={"rounds": 100})
    _, claim, _ = thesis.claims_about(Variant("cnn1", "sgd", "iid"), run, 100)
    assert (claim.published, claim.ours, claim.verdict) == ("0.033", shown, "missed")


def test_the_published_counts_are_those_of_the_paper():
    table = {
        job.name: claim.published
        for job, claim in zip(full("mcmahan").jobs, findings(full("mcmahan")), strict=True)
    }
    rows = [" ".join(list(table.values())[first : first + 6]).replace(",", "") for first in range(0, 36, 6)]
    assert list(table)[:3] == ["mlp2-e1-bfull-iid", "mlp2-e1-bfull-shards", "mlp2-e1-b50-iid"]
    assert rows == [
        "1468 1817 144 1183 92 831",
        "156 1100 45 881 34 497",
        "92 957 39 835 32 738",
        "626 483 65 600 34 350",
        "179 1000 29 334 20 229",
        "234 672 32 426 18 173",
    ]


def test_a_fixed_point_that_is_off_is_missed():
    ends = pd.DataFrame({"local_steps": [1, 100], "x": [11 / 3 + 1e-6, 3.01]})
    verdicts = [claim.verdict for claim in two_clients.claims(ends, [1, 100], 0.05)]
    assert verdicts == ["met", "missed", "missed", "missed"]


@pytest.mark.parametrize(
    ("rule", "rounds", "seconds", "verdicts"),
    [
        ("cohort", [9, 8, 7, 6, 5], [5, 4, 3, 2, 1], ["met", "missed"]),
        ("batch", [9, 8, 7, 6], [1, 1, 1, 1], ["missed"]),
        ("epochs", [9, 5, 7, 20], [1, 2, 3, 4], ["met", "met"]),
        ("epochs", [5, 6, 7, 20], [1, 2, 4, 3], ["missed", "missed"]),
        ("split", [1, 2, 3, math.inf], [1, 1, 1, 2], ["met", "missed"]),
    ],
)
def test_each_rule_of_thumb_can_be_met_and_missed(rule, rounds, seconds, verdicts):
    (rule,) = (each for each in rules(quick=False) if each.name == rule)
    medians = pd.DataFrame({"rounds": rounds, "seconds": seconds})
    assert [claim.verdict for claim in rule_claims(rule, medians, 600)] == verdicts


def test_wide_is_judged_by_the_last_risk_and_by_fishers_test(tmp_path):
    successes = {10: 5, 15: 30, 25: 15}  # Published: 5, 16 and 30.
    tables = {
        "paths-3.2": pd.DataFrame({"risk": [2, 1e-5, 2e-3]}),
        "paths-3.3": pd.DataFrame({"risk": [2, 1, 9e-4]}),
        "success": pd.DataFrame(
            [(width, run >= successes.get(width, 0)) for width in range(1, 26) for run in range(30)],
            columns=["width", "risk"],
        ),
    }
    real = full("wide", tmp_path)
    folder = SimpleNamespace(
        module=real.module,
        jobs=real.jobs,
        record=real.record,
        done=set(tables),
        job_folder=real.job_folder,
        read_table=lambda job, _: tables[job],
    )
    first, second, third, _, *by_width = (claim.verdict for claim in findings(folder))
    assert (first, second, third) == ("missed", "met", "not run")
    assert [by_width[width - 1] for width in (9, *successes)] == ["met", "met", "missed", "missed"]
