"""`widefed reproduce`: its jobs are ordinary runs, and its verdicts follow the stated rules."""

import json
import math
import shlex
import shutil
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest
import torch
from helpers import assert_same_metrics
from sklearn.datasets import load_digits

import widefed
from widefed.cli.app import execute
from widefed.cli.summary import print_summary
from widefed.config.settings import read_settings
from widefed.reporter import Reporter
from widefed.research.flow.settings import read_flow_settings
from widefed.research.reproduce import thesis, two_clients
from widefed.research.reproduce.catalogue import EXPERIMENTS
from widefed.research.reproduce.folder import Record, ReproductionFolder
from widefed.research.reproduce.lecture import follows, rule_claims, rules
from widefed.research.reproduce.thesis_page import Cell
from widefed.research.reproduce.verdicts import Claim
from widefed.studies.sweep.folder import split_plan
from widefed.studies.sweep.grid import Grid


def quickly(experiment, out, **options):
    return widefed.reproduce(
        experiment, out=out, quick=True, **{"progress": False, "device": "cpu", **options}
    )


def full(experiment, folder=Path()):
    return ReproductionFolder(folder, Record(experiment=experiment, quick=False))


@pytest.fixture(scope="module")
def lecture(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lecture")
    assert execute(["reproduce", "lecture", "--quick", "--device=cpu", "--out", str(folder)]) == 0
    return folder


def test_without_a_name_it_lists_the_experiments(capsys):
    assert execute(["reproduce"]) == 0
    names = [line.split()[0] for line in capsys.readouterr().out.splitlines()[:4]]
    assert names == ["thesis", "lecture", "mcmahan", "wide"]


def test_the_engine_reaches_the_lectures_fixed_points(lecture):
    reached = pd.read_csv(lecture / "fixed_points.csv")
    assert list(reached.columns) == ["local_steps", "x"]
    assert reached["local_steps"].tolist() == [1, 2, 5, 10, 100]
    assert reached["x"].tolist() == pytest.approx(
        [3.666667, 3.618182, 3.485862, 3.312581, 3.000027], abs=1e-6
    )


def test_checks_of_our_own_formula_are_counted_apart_from_the_lectures_claims(lecture, tmp_path, capsys):
    # The lecture states two limits, four trends in the rounds and three in the time.
    claims, checks = {"met": 2, "not judged": 7}, {"met": 5}
    result, record = widefed.load(lecture), json.loads((lecture / "reproduce.json").read_text())
    assert (result.counts, result.check_counts) == (claims, checks)
    assert (record["published_claims"], record["own_checks"]) == (claims, checks)
    page = (lecture / "report.html").read_text(encoding="utf-8")
    assert "<dt>Published claims met</dt><dd>2</dd>" in page
    assert "<dt>Own checks met</dt><dd>5</dd>" in page
    assert page.index("Our own checks") < page.index("by formula")
    print_summary(result, lecture)
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert {"Published claims 2 met, 7 not judged", "Own checks 5 met"} <= set(lines)


@pytest.mark.parametrize(
    ("experiment", "checks"), [("thesis", []), ("mcmahan", []), ("wide", ["Figure 3.3", "Figure 3.4"])]
)
def test_what_no_source_states_is_a_check_of_our_own(experiment, checks):
    assert [
        each.claim.partition(":")[0] for each in findings(full(experiment)) if each.kind != "published"
    ] == checks


def test_a_quick_version_says_so_and_judges_only_what_it_left_unchanged(lecture):
    assert "(quick version)" in (lecture / "report.html").read_text(encoding="utf-8")
    verdicts = widefed.load(lecture).verdicts.groupby("topic")["verdict"].unique().map(list)
    assert verdicts.to_dict() == {"two clients": ["met"], "rules of thumb": ["not judged"]}


def test_kappa_is_that_of_plain_pytorch_at_the_first_weights(lecture):
    run = lecture / "jobs/base/runs/001"
    net = widefed.run(run / "config.toml", lr=0, rounds=1, progress=False).model
    pixels, labels = (
        torch.tensor(array[[row % 5 > 0 for row in range(1797)]]) for array in load_digits(return_X_y=True)
    )
    inputs, gradients, sizes = (pixels.float() / 16 - 0.3052) / 0.3763, [], []
    for _, rows in pd.read_csv(run / "partition.csv").groupby("client")["row"]:
        loss = torch.nn.functional.cross_entropy(net(inputs[rows.tolist()]), labels[rows.tolist()])
        gradients.append(
            torch.cat([each.flatten() for each in torch.autograd.grad(loss, list(net.parameters()))])
        )
        sizes.append(len(rows))
    gradients, shares = torch.stack(gradients), torch.tensor(sizes) / sum(sizes)
    kappa = (shares @ (gradients - shares @ gradients).square().sum(1)).sqrt().item()
    measured = pd.read_csv(lecture / "rules.csv").query("rule == 'split' and seed == 0").set_index("value")
    assert measured["kappa"]["shards2"] == pytest.approx(kappa, rel=0.1)  # It is measured on a sample.
    assert measured["kappa"]["iid"] < kappa / 2


def test_a_copied_settings_file_runs_by_its_first_line(lecture, tmp_path, monkeypatch, without_reports):
    shutil.copytree(lecture / "settings", tmp_path / "mine")
    monkeypatch.chdir(tmp_path / "mine")
    for name in ("two-clients", "base"):
        _, program, *arguments = shlex.split(Path(f"{name}.toml").read_text().splitlines()[0])
        assert (program, execute([*arguments, "--device=cpu", "--out", name])) == ("widefed", 0)
    # The copy runs to its end, and the job stopped once every seed had reached the target.
    copy, job = widefed.load("base").runs, widefed.load(lecture / "jobs/base").runs
    assert job["rounds_to_target"].tolist() == copy["rounds_to_target"].tolist()
    assert set(job["rounds_done"]) == {copy["rounds_to_target"].max()} != set(copy["rounds_done"])
    assert set(job["status"]) == {"finished"}


def test_a_race_of_rates_gives_the_best_of_the_whole_grid(tmp_path, without_reports):
    quickly("mcmahan", tmp_path, only="b10-shards")
    whole = widefed.sweep(
        tmp_path / "settings/mlp2-e1-b10-shards.toml", rounds=60, device="cpu", progress=False
    )
    best = whole.runs.loc[whole.runs["rounds_to_target"].idxmin()]
    (cell,) = pd.read_csv(tmp_path / "rounds.csv").to_dict("records")
    assert (cell["rounds"], cell["lr"], cell["published"]) == (best["rounds_to_target"], best["lr"], 831)


class Interrupting(Reporter):
    def __init__(self, after):
        self.left, self.said = after, []

    def info(self, message):
        self.said.append(message)

    def progress(self, metrics):
        self.left -= 1
        if not self.left:
            raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("experiment", "only", "after", "last_run"),
    [
        ("mcmahan", "b10", 40, "mlp2-e1-b10-shards/runs/002"),
        ("thesis", "mlp1-sgd-shards", 4, "clients-mlp1-sgd-shards"),
        ("thesis", "mlp1-sgd-shards", 14, "mlp1-sgd-shards"),
    ],
)
def test_an_interrupted_one_ends_as_an_unbroken_one(
    experiment, only, after, last_run, tmp_path, without_reports
):
    straight, reporter = quickly(experiment, tmp_path / "straight", only=only), Interrupting(after)
    with pytest.raises(KeyboardInterrupt):
        quickly(experiment, tmp_path / "broken", only=only, progress=reporter)
    estimate = next(position for position, line in enumerate(reporter.said) if "That is about" in line)
    assert reporter.said[estimate + 1].startswith("Job 1 of 2")
    assert widefed.load(tmp_path / "broken/jobs" / last_run).summary["status"] == "unfinished"
    assert widefed.resume(tmp_path / "broken", progress=False).verdicts.equals(straight.verdicts)
    assert_same_metrics(
        *(widefed.load(tmp_path / each / "jobs" / last_run).metrics for each in ("straight", "broken"))
    )


def test_a_clients_curve_is_its_score_in_a_run_of_each_length(tmp_path):
    quickly("thesis", tmp_path, only="shards-sgd-mlp1")
    curves = pd.read_csv(tmp_path / "jobs/clients-mlp1-sgd-shards/client_curves.csv")
    assert curves.groupby("round").size().to_dict() == dict.fromkeys(range(1, 11), 10)
    short = widefed.run(
        tmp_path / "settings/clients-mlp1-sgd-shards.toml", rounds=3, device="cpu", progress=False
    )
    assert curves.query("round == 3")["loss"].tolist() == pytest.approx(short.clients["loss"][:10].tolist())
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert all(f"Figure 4.{number}" in page for number in (2, 3, 4, 5))
    assert "Jobs that have not been run: 8 of 10" in page


def test_later_calls_add_jobs_and_leave_the_finished_ones(tmp_path):
    first = quickly("wide", tmp_path, only="3.2")
    written = (tmp_path / "jobs/paths-3.2/results.csv").stat().st_mtime_ns
    second = quickly("wide", tmp_path, only=["3.2", "success"])
    assert (first.counts, second.counts) == ({"not judged": 1, "not run": 3}, {"not judged": 4})
    assert second.check_counts == {"not run": 2}
    assert (tmp_path / "jobs/paths-3.2/results.csv").stat().st_mtime_ns == written
    assert (tmp_path / "report.html").read_text(encoding="utf-8").count("<img") == 3


@pytest.mark.parametrize(
    ("experiment", "jobs"), [("thesis", 26), ("lecture", 15), ("mcmahan", 36), ("wide", 4)]
)
def test_every_full_job_is_a_valid_settings_file_and_unrun_claims_say_so(experiment, jobs, tmp_path):
    shelf = full(experiment, tmp_path)
    assert len({job.name for job in shelf.jobs}) == len(shelf.jobs) == jobs
    for job in shelf.jobs:
        if job.flow:
            read_flow_settings(job.flow, job.settings)
        elif job.command == "sweep":
            Grid.read(*split_plan(dict(job.settings), job.name)[:2])
        else:
            read_settings(job.settings)
    shelf.save()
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
    assert {trend for trend in ("rises", "falls", "stays") if follows(values, trend)} == trends


def test_the_thesis_is_judged_at_round_100_and_not_at_its_best():
    accuracy = [0.5] * 19 + [0.99] * 80 + [0.97] + [0.99] * 200
    metrics = pd.DataFrame({"round": range(1, 301), "test_accuracy": accuracy, "test_loss": 0.1})

    def verdicts(model, rows=300):
        run = SimpleNamespace(metrics=metrics[:rows], settings={"rounds": 300})
        return [claim.verdict for claim in thesis.claims_about(Cell(model, "sgd", "iid"), run, 100)]

    assert verdicts("mlp2") == ["met", "met", "met"]
    assert verdicts("cnn1") == ["missed", "missed", "met"]
    assert verdicts("mlp2", rows=50) == ["missed"] * 3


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


def findings(shelf):
    return shelf.module.findings(shelf).claims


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


def test_wide_is_judged_by_the_last_risk_and_by_fishers_test():
    successes = {10: 5, 15: 30, 25: 15}  # Published: 5, 16 and 30.
    tables = {
        "paths-3.2": pd.DataFrame({"risk": [2, 1e-5, 2e-3]}),
        "paths-3.3": pd.DataFrame({"risk": [2, 1, 9e-4]}),
        "success": pd.DataFrame(
            [(width, run >= successes.get(width, 0)) for width in range(1, 26) for run in range(30)],
            columns=["width", "risk"],
        ),
    }
    real = full("wide")
    shelf = SimpleNamespace(
        module=real.module,
        jobs=real.jobs,
        record=real.record,
        has=tables.__contains__,
        table=lambda job, _: tables[job],
    )
    first, second, third, *by_width = (claim.verdict for claim in findings(shelf))
    assert (first, second, third) == ("missed", "met", "not run")
    assert [by_width[width - 1] for width in (9, *successes)] == ["met", "met", "missed", "missed"]


@pytest.mark.parametrize(
    "damage",
    ["runs/002", "runs/001/metrics.csv", "runs/001/model.safetensors", "kappa.csv", "."],
)
def test_a_damaged_job_counts_as_not_run_until_resume_mends_it(damage, lecture, tmp_path, without_reports):
    path = shutil.copytree(lecture, tmp_path / "copy") / "jobs/split-iid" / damage
    shutil.rmtree(path) if path.is_dir() else path.write_text(
        "seed,kappa\n"
    ) if path.suffix == ".csv" else path.unlink()
    assert widefed.load(tmp_path / "copy").counts["not run"] == 2
    widefed.resume(tmp_path / "copy", progress=False)
    before, after = (
        pd.read_csv(each / "rules.csv").drop(columns="seconds") for each in (lecture, tmp_path / "copy")
    )
    pd.testing.assert_frame_equal(before, after)


def test_a_run_with_other_settings_in_a_jobs_place_is_refused(tmp_path, without_reports):
    quickly("thesis", tmp_path, only="cnn1-sgd-iid")
    file, place = tmp_path / "settings/mlp1-sgd-shards.toml", tmp_path / "jobs/mlp1-sgd-shards"
    widefed.run(file, algorithm="scaffold", out=place, progress=False)
    for command in (widefed.load, widefed.resume):
        with pytest.raises(widefed.InputError, match="not the published job: its algorithm is 'scaffold'"):
            command(tmp_path)


def test_resume_completes_all_that_was_asked_for_and_a_rule_brings_its_base(tmp_path, without_reports):
    assert quickly("lecture", tmp_path, only="cohort").counts["not judged"] == 2
    assert quickly("lecture", tmp_path, only="batch").counts["not judged"] == 3
    shutil.rmtree(tmp_path / "jobs/cohort-2")
    assert widefed.resume(tmp_path, progress=False).counts["not judged"] == 3


def test_seeds_in_separate_stacks_all_reach_the_target(lecture, tmp_path, monkeypatch, without_reports):
    monkeypatch.setattr("widefed.studies.sweep.study.MOST_RUNS_TOGETHER", 1)
    quickly("lecture", tmp_path, only="cohort")
    apart, together = (
        widefed.load(each / "jobs/cohort-2").runs["rounds_to_target"] for each in (tmp_path, lecture)
    )
    assert apart.equals(together)


def test_an_estimate_lists_the_jobs_and_writes_nothing(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert execute(["reproduce", "thesis", "--quick", "--estimate", "--only", "cnn1-adam"]) == 0
    assert [line.split()[0] for line in capsys.readouterr().err.splitlines()[1:]] == [
        "cnn1-adam-iid",
        "cnn1-adam-shards",
        "That",
    ]
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("reproduce theses", "Did you mean 'thesis'?"),
        ("reproduce thesis --only mlp3", "'mlp3', which matches no job"),
        ("reproduce wide --device gpu", "device should be"),
        ("reproduce lecture --out {}", "holds the quick version of lecture"),
        ("reproduce wide --quick --out {}", "holds the quick version of lecture"),
        ("reproduce wide --quick --out {}/jobs/base", "already holds a run"),
        ("run --out {}", "already holds a run"),
        ("resume {} --rounds 5", "settings are fixed"),
        ("predict {} x.csv --out y.csv", "holds a reproduction"),
    ],
)
def test_bad_input_gets_one_message(arguments, message, lecture, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert execute(arguments.format(lecture).split()) == 2
    said = capsys.readouterr().err
    assert message in said
    assert said.count("\n") == 1
    assert list(tmp_path.iterdir()) == []


def test_an_edited_settings_file_is_neither_run_nor_overwritten(lecture, tmp_path):
    path = shutil.copytree(lecture, tmp_path / "copy") / "settings/base.toml"
    path.write_text(edited := path.read_text().replace("lr = 0.05", "lr = 0.5"))
    with pytest.raises(widefed.InputError, match=r"base\.toml was edited"):
        widefed.resume(tmp_path / "copy")
    assert path.read_text() == edited


def test_mlp2_meets_the_thesis_on_real_mnist(mnist_folder, tmp_path, without_reports):
    verdicts = widefed.reproduce("thesis", out=tmp_path, only="mlp2-sgd-iid", progress=False).verdicts
    claim = verdicts.set_index(["topic", "claim"]).loc["test accuracy", "mlp2, sgd, iid"]
    assert (claim["published"], claim["verdict"]) == ("94%", "met")
    assert float(claim["ours"].rstrip("%")) == pytest.approx(
        97.5, abs=0.5
    )  # An independent implementation's.
