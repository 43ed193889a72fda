"""The jobs of `widefed reproduce` are ordinary runs, which can be interrupted, added to and repaired."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch
from displayed import Fragment
from helpers import assert_same_metrics, replace_page_writer
from PIL import Image
from sklearn.datasets import load_digits

import widefed
from widefed.cli.app import execute
from widefed.cli.summary import print_summary
from widefed.io.checkpoint import read_checkpoint
from widefed.reporter import Reporter
from widefed.research.reproduce import thesis
from widefed.research.reproduce.estimate import TimeEstimator
from widefed.research.reproduce.jobs import packaged_settings


def quickly(experiment, out, **options):
    return widefed.reproduce(
        experiment, out=out, quick=True, **{"progress": False, "device": "cpu", **options}
    )


@pytest.fixture(scope="module")
def lecture(tmp_path_factory):
    """The quick lecture, with its own report. The tests of sweeps draw reports like those of its jobs."""
    folder = tmp_path_factory.mktemp("lecture")
    with pytest.MonkeyPatch.context() as patch:
        replace_page_writer(patch, lambda *_, **__: None)
        assert execute(["reproduce", "lecture", "--quick", "--device=cpu", "--out", str(folder)]) == 0
    assert execute(["report", str(folder)]) == 0
    return folder


@pytest.fixture
def untimed(monkeypatch):
    """Estimating a quick job's time can take as long as running it, so tests of other things leave it out."""
    monkeypatch.setattr(TimeEstimator, "seconds", lambda *_: 1.0)


def copy_of(lecture, tmp_path, *jobs):
    """A copy of the lecture's folder, as if only these jobs had been asked for."""
    copy = shutil.copytree(lecture, tmp_path / "copy")
    for job in (copy / "jobs").iterdir():
        if job.name not in jobs:
            shutil.rmtree(job)
    record = json.loads((copy / "reproduce.json").read_text())
    (copy / "reproduce.json").write_text(json.dumps(record | {"only": jobs}))
    return copy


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


def test_a_reproduction_displays_its_verdicts_and_plots_its_figures(lecture):
    result = widefed.load(lecture)
    reached = result.plot("fixed_points").axes[0].lines[1].get_ydata()
    assert list(reached) == pytest.approx(pd.read_csv(lecture / "fixed_points.csv")["x"].tolist())
    shown = Fragment(result)
    assert shown.rows[1][1:3] == result.verdicts.loc[0, ["published", "ours"]].tolist()
    assert f"of the {len(result.verdicts)} rows" in shown.text
    assert result.cautions[0] in shown.text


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


def test_stopping_at_the_target_finds_the_best_learning_rate_of_the_grid(tmp_path, without_reports, untimed):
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
    experiment, only, after, last_run, tmp_path, without_reports, untimed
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


def test_a_clients_curve_is_its_score_in_a_run_of_each_length(tmp_path, untimed):
    quickly("thesis", tmp_path, only="shards-sgd-mlp1")
    curves = pd.read_csv(tmp_path / "jobs/clients-mlp1-sgd-shards/client_curves.csv")
    assert curves.groupby("round").size().to_dict() == dict.fromkeys(range(1, 11), 10)
    short = widefed.run(
        tmp_path / "settings/clients-mlp1-sgd-shards.toml", rounds=3, device="cpu", progress=False
    )
    third = curves.loc[curves["round"] == 3, "loss"]
    assert third.tolist() == pytest.approx(short.clients["loss"][:10].tolist())
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert all(f"Figure 4.{number}" in page for number in (2, 3, 4, 5))
    assert "Jobs that have not been run: 8 of 10" in page


def test_later_calls_add_jobs_and_leave_the_finished_ones(tmp_path):
    first = quickly("wide", tmp_path, only="3.2")
    written = (tmp_path / "jobs/paths-3.2/results.csv").stat().st_mtime_ns
    second = quickly("wide", tmp_path, only=["3.2", "success"])
    assert (first.counts, second.counts) == ({"not judged": 1, "not run": 3}, {"not judged": 4})
    assert second.check_counts == {"not run": 3}
    assert (tmp_path / "jobs/paths-3.2/results.csv").stat().st_mtime_ns == written
    assert (tmp_path / "report.html").read_text(encoding="utf-8").count("<img alt") == 3
    assert (tmp_path / "figures/paths-3.2.pdf").read_bytes().startswith(b"%PDF")
    (picture,) = second.plot().axes[0].images
    assert (picture.get_array() == Image.open(tmp_path / "jobs/paths-3.2/figures/trajectories_1.png")).all()


@pytest.mark.parametrize(
    ("job", "damage"),
    [
        ("cohort-2", "runs/002"),
        ("cohort-2", "runs/001/metrics.csv"),
        ("cohort-2", "runs/001/model.safetensors"),
        ("cohort-2", "."),
        ("split-iid", "kappa.csv"),
    ],
)
def test_a_damaged_job_counts_as_not_run_until_resume_repairs_it(
    job, damage, lecture, tmp_path, without_reports, untimed
):
    copy = copy_of(lecture, tmp_path, "base", "batch-full", job)
    path = copy / "jobs" / job / damage
    if path.is_dir():
        shutil.rmtree(path)
    elif path.suffix == ".csv":
        path.write_text("seed,kappa\n")
    else:
        path.unlink()
    assert widefed.load(copy).counts == {"not judged": 1, "not run": 8}
    assert widefed.resume(copy, progress=False).counts == {"not judged": 3, "not run": 6}
    rule = f"rule == '{job.partition('-')[0]}'"
    before, after = (
        pd.read_csv(each / "rules.csv").query(rule).drop(columns="seconds") for each in (lecture, copy)
    )
    pd.testing.assert_frame_equal(
        before.reset_index(drop=True), after.reset_index(drop=True), check_dtype=False
    )


def test_a_damaged_model_of_the_two_clients_is_named(lecture, tmp_path):
    copy = copy_of(lecture, tmp_path, "two-clients")
    (copy / "jobs/two-clients/runs/002/model.safetensors").write_text("not a model")
    with pytest.raises(
        widefed.InputError, match=r"002.model\.safetensors is damaged .* Delete .*two-clients and"
    ):
        widefed.load(copy)


def rename_model_as_before(folder):
    """Name the two clients' model in every file as earlier releases did."""
    current, former = (f"widefed.{each}.reproduce.two_clients:one_weight" for each in ("research", "studies"))
    for path in [*folder.rglob("*.toml"), *folder.rglob("sweep.json")]:
        path.write_text(path.read_text(encoding="utf-8").replace(current, former), encoding="utf-8")
    assert former in (folder / "settings/two-clients.toml").read_text(encoding="utf-8")
    for path in list(folder.rglob("checkpoint.safetensors")):
        checkpoint = read_checkpoint(path)
        checkpoint.settings["model"] = former
        checkpoint.save(path, owner_only=False)


def test_a_folder_with_the_models_former_name_is_complete(lecture, tmp_path, without_reports):
    copy = copy_of(lecture, tmp_path, "two-clients")
    rename_model_as_before(copy)
    counts, reporter = {"met": 2, "not run": 7}, Interrupting(after=1)
    assert widefed.load(copy).counts == counts
    assert execute(["report", str(copy)]) == 0
    assert json.loads((copy / "reproduce.json").read_text())["published_claims"] == counts
    assert widefed.resume(copy, progress=reporter).counts == counts
    assert reporter.said == ["No job is left to run."]


def test_an_interrupted_folder_with_the_models_former_name_resumes(lecture, tmp_path, without_reports):
    with pytest.raises(KeyboardInterrupt):
        quickly("lecture", tmp_path, only="two-clients", progress=Interrupting(after=250))
    assert widefed.load(tmp_path / "jobs/two-clients/runs/002").summary["status"] == "unfinished"
    rename_model_as_before(tmp_path)
    assert widefed.resume(tmp_path, progress=False).check_counts == {"met": 5}
    assert (tmp_path / "fixed_points.csv").read_text() == (lecture / "fixed_points.csv").read_text()


def test_a_run_with_other_settings_in_a_jobs_place_is_refused(tmp_path, without_reports, untimed):
    quickly("thesis", tmp_path, only="cnn1-sgd-iid")
    file, place = tmp_path / "settings/mlp1-sgd-shards.toml", tmp_path / "jobs/mlp1-sgd-shards"
    widefed.run(file, algorithm="scaffold", out=place, progress=False)
    for command in (widefed.load, widefed.resume):
        with pytest.raises(widefed.InputError, match="not the published job: its algorithm is 'scaffold'"):
            command(tmp_path)


def test_resume_completes_all_that_was_asked_for_and_a_rule_brings_its_base(
    tmp_path, without_reports, untimed
):
    assert quickly("lecture", tmp_path, only="cohort").counts["not judged"] == 2
    assert quickly("lecture", tmp_path, only="batch").counts["not judged"] == 3
    shutil.rmtree(tmp_path / "jobs/cohort-2")
    assert widefed.resume(tmp_path, progress=False).counts["not judged"] == 3


def test_seeds_in_separate_stacks_all_reach_the_target(
    lecture, tmp_path, monkeypatch, without_reports, untimed
):
    monkeypatch.setattr("widefed.studies.sweep.study.MAX_RUNS_PER_STACK", 1)
    copy = copy_of(lecture, tmp_path, "base")
    quickly("lecture", copy, only="cohort")
    apart, together = (
        widefed.load(each / "jobs/cohort-2").runs["rounds_to_target"] for each in (copy, lecture)
    )
    assert apart.equals(together)


def test_an_estimate_lists_the_jobs_and_writes_nothing(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert execute(["reproduce", "thesis", "--quick", "--estimate", "--only", "cnn1-adam"]) == 0
    _, *jobs, total = capsys.readouterr().err.splitlines()
    assert [re.fullmatch(r" +(\S+) +\d+ (s|min)", line)[1] for line in jobs] == [
        "cnn1-adam-iid",
        "cnn1-adam-shards",
    ]
    assert re.match(r"That is about \d+ (s|min) in all", total)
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


def test_mlp2_meets_the_thesis_on_real_mnist(mnist_folder, tmp_path, monkeypatch, without_reports, untimed):
    # The claim is judged at round 100, so later rounds and earlier evaluations cannot change its verdict.
    assert packaged_settings("thesis")["rounds"] == 300
    shorter = {"rounds": 100, "eval_every": 100}
    monkeypatch.setattr(thesis, "packaged_settings", lambda name: packaged_settings(name) | shorter)
    verdicts = widefed.reproduce("thesis", out=tmp_path, only="mlp2-sgd-iid", progress=False).verdicts
    claim = verdicts.set_index(["topic", "claim"]).loc["test accuracy", "mlp2, sgd, iid"]
    assert (claim["published"], claim["verdict"]) == ("94%", "met")
    # An independent implementation reaches 97.5%.
    assert float(claim["ours"].rstrip("%")) == pytest.approx(97.5, abs=0.5)
