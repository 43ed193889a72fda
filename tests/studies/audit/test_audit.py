"""`widefed audit`, as a user calls it."""

import json
import os
import stat
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import random_clients
from torch import nn

import widefed
from widefed.cli.app import execute
from widefed.io.folder import write_whole
from widefed.studies.audit import conclusions
from widefed.studies.audit.inversion.result import Inversion
from widefed.studies.audit.membership.result import Membership
from widefed.studies.audit.record import Guarantee

SMALL = {"rounds": 2, "references": 2, "examples": 1, "iterations": 2, "device": "cpu", "progress": False}
WARD = "<script>ward</script>"


def patients(rows, seed):
    """The values of `code` appear nowhere else."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.normal(size=(rows, 12)).round(3)).add_prefix("x")
    return table.assign(
        code=rng.integers(7_310_000, 7_319_999, rows),
        ward=np.resize([WARD, "day"], rows),
        ill=rng.choice(["no", "yes"], rows),
    )


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.skipif(os.name == "nt", reason="Windows has no such modes")
def test_the_command_shows_what_privacy_changes_and_shows_examples_only_to_their_owner(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    table = patients(200, 0).assign(site=np.repeat(["north", "south"], 100))
    table.to_csv("data.csv", index=False)
    patients(20, 1).to_csv("public.csv", index=False)
    Path("job.toml").write_text(
        'data = "data.csv"\npublic = "public.csv"\ntarget = "ill"\nclient_column = "site"\nnumeric = "code"\n'
        'group = "none"\nprivacy = "dp-sgd:noise=2,seeded=true"\nbatch_size = 1\nlocal_steps = 200\n'
        'rounds = 3\nlr = 0.03\nreferences = 2\nexamples = 4\niterations = 2\nlog = "tensorboard"'
    )
    (folder := Path("out")).mkdir(0o777)
    born, replace = {}, Path.replace
    monkeypatch.setattr(
        Path, "replace", lambda old, new: (born.update({new: mode_of(old)}), replace(old, new))
    )
    assert execute(["audit", "job.toml", "--references", "5", "--out", "out"]) == 0

    text, printed = (folder / "audit.json").read_text(), "".join(capsys.readouterr())
    summary, audit = json.loads(text), widefed.load(folder)
    assert audit.summary == summary
    assert audit.inversion.psnr == summary["inversion"]["psnr"] < audit.inversion.blind_psnr + 3
    assert audit.membership.auroc == summary["membership"]["auroc"]
    assert audit.membership.references == 5
    assert audit.without_privacy.inversion.psnr > 40
    assert audit.without_privacy.membership.auroc_interval[0] > audit.membership.auroc
    assert audit.epsilon == widefed.run(folder / "config.toml", progress=False).summary["epsilon"]

    page = (folder / "report.html").read_text()
    assert "proves no privacy" in page
    assert "proves no privacy" in printed
    assert "<script" not in page
    assert "&lt;script&gt;ward" in page
    assert any(f"<td>{code}</td>" in page for code in table["code"])
    assert not any(str(code) in text + printed for code in table["code"])
    assert {path.name for path in folder.iterdir()} == {
        ".lock",
        "audit.json",
        "config.toml",
        "figures",
        "report.html",
    }
    assert mode_of(folder) == mode_of(folder / "figures") == 0o700
    assert {born[path] for path in (folder / "report.html", *(folder / "figures").iterdir())} == {0o600}
    for command in ("resume", "report", "run"):
        assert execute([command, "out"]) == 2
        assert "holds a finished audit" in capsys.readouterr().err
    assert execute(["audit", "job.toml", "--out", "out"]) == 2
    assert "already holds an audit" in capsys.readouterr().err


@pytest.mark.skipif(os.name == "nt", reason="Windows has no such modes")
def test_a_file_is_private_whatever_it_replaces(tmp_path):
    for name in ("page", "page.partial"):
        (tmp_path / name).touch()
        (tmp_path / name).chmod(0o666)
    with (tmp_path / "page.partial").open() as already_open:
        write_whole(tmp_path / "page", "a patient", owner_only=True)
        assert not already_open.read()
    assert mode_of(tmp_path / "page") == 0o600


def test_python_objects_are_audited_the_same_each_time():
    model, seen = nn.Linear(6, 3), []
    job = {**SMALL, "model": model, "data": random_clients([20, 30]), "batch_size": 1}
    audit = widefed.audit(**job | {"progress": seen.append})
    assert audit.summary == widefed.audit(**job).summary
    assert audit.inversion.psnr > 40
    assert audit.verdict.startswith("This run leaks")
    assert (audit.epsilon, audit.without_privacy, audit.folder) == (None, None, None)
    assert (audit.membership.members, audit.membership.non_members) == (40, 10)
    assert "40 of the clients' 50 rows" in audit.summary["cautions"][0]
    assert [row["round"] for row in seen[:3]] == [1, 2, 4]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"references": -1}, "references should be greater than or equal to 0"),
        ({"examples": True}, "examples"),
        ({"data": "quadratic"}, "nothing to audit"),
        ({"data": random_clients([2, 2])}, "no client has enough"),
        ({"callbacks": [print]}, "Callbacks are given"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(settings, message, tmp_path):
    with pytest.raises(widefed.InputError, match=message):
        widefed.audit(**SMALL | settings, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_an_interrupted_audit_leaves_its_folder_free(tmp_path, without_reports):
    def interrupt(_):
        raise KeyboardInterrupt

    job = {**SMALL, "model": "linear", "data": random_clients([20, 30]), "out": tmp_path}
    with pytest.raises(KeyboardInterrupt):
        widefed.audit(**job | {"progress": interrupt})
    assert widefed.audit(**job).summary == widefed.load(tmp_path).summary


def test_the_attack_does_not_replay_seeded_noise_and_a_row_gets_twice_a_clients_epsilon():
    job = {**SMALL, "model": "linear", "data": random_clients([100, 100], (200,), 2), "batch_size": "full"}
    audit = widefed.audit(**job, privacy="gaussian:noise=30,seeded=true")
    assert audit.membership.auroc_interval[0] < 0.5
    assert audit.without_privacy.membership.auroc > 0.8
    assert audit.summary["bound"]["epsilon"] == 2 * audit.epsilon
    assert "is not private" in audit.verdict


def test_a_private_run_with_groups_is_described_in_rows_and_by_its_column():
    table = patients(120, 0).assign(patient_id=np.repeat(np.arange(40), 3))
    job = {**SMALL, "data": table, "public": patients(20, 1), "target": "ill", "clients": 1, "test_share": 0}
    audit = widefed.audit(**job | {"rounds": 9}, privacy="dp-sgd:noise=2,epsilon=3")
    cautions = " ".join(audit.summary["cautions"])
    assert "96 of the clients' 120 rows" in cautions
    assert "budget stopped the run after 1 round," in cautions
    assert "This holds for the records of one patient_id together" in audit.verdict


@pytest.mark.parametrize(("epsilon", "words"), [(3, "within what"), (0.1, "do not rely")])
def test_a_private_runs_leak_is_set_against_its_epsilon(epsilon, words):
    is_member = np.arange(2000) % 2 == 0
    scores = np.random.default_rng(0).normal(size=2000) + 0.4 * is_member
    found = Membership.of(scores, scores, is_member, unit="row", references=0, test_accuracy=0, test_loss=0)
    budget = {"epsilon": epsilon, "delta": 1e-5}
    run = {"private": True, **budget}
    assert words in conclusions.verdict(Inversion(), found, None, run, Guarantee(**budget), None)[0]
