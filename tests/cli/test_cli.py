import json
from pathlib import Path

import pandas as pd
import pytest
import safetensors.torch
from helpers import replace_page_writer
from sklearn.datasets import load_digits
from torch import nn, tensor

from widefed.cli.app import execute

DEMO = Path(__file__).parents[2] / "examples/demo.toml"
SKEWED_RUN = "run --model mlp2 --partition shards --local-epochs 5 --rounds 20 --device cpu"


def test_the_demo_reaches_95_percent_and_leaves_a_folder_that_needs_no_widefed(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert execute(["run", str(DEMO)]) == 0
    (folder,) = Path("runs").iterdir()
    summary = json.loads((folder / "summary.json").read_text())
    assert summary["test_accuracy"] >= 0.95
    assert (summary["format"], summary["rounds"], summary["executor"]) == (1, 60, "batched")
    closing = capsys.readouterr().out
    assert f"{summary['test_accuracy']:.1%}" in closing
    assert str(folder / "report.html") in closing
    assert pd.read_csv(folder / "metrics.csv")["round"].tolist() == list(range(1, 61))
    assert pd.read_csv(folder / "clients.csv")["examples"].sum() == 1437

    net = nn.Sequential(nn.Flatten(), nn.Linear(64, 200), nn.ReLU(), nn.Linear(200, 10))
    net.load_state_dict(safetensors.torch.load_file(folder / "model.safetensors"))
    pixels, labels = (tensor(array[::5]) for array in load_digits(return_X_y=True))
    named = net((pixels.float() / 16 - 0.3052) / 0.3763).argmax(1)
    assert (named == labels).sum().item() / 360 == summary["test_accuracy"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run --local-epoch 5", "--local-epochs"),
        ("run --lr -0.1", "lr should be greater than or equal to 0"),
        ("run --rounds many", "rounds should be a valid integer"),
        ("run --rounds", "--rounds"),
        ("run --model [bold]x", "'[bold]x'"),
        ("run missing.toml", "missing.toml"),
        ("resume nowhere", "no folder nowhere"),
        ("resume .", "holds no run"),
        ("report .", "holds no run"),
        ("report", "FOLDERS"),
        ("report . --target-accuracy 0.9", "applies only to the report on one sweep"),
        ("runn", 'Did you mean "run"'),
        ("sweep --vary seed=4-0", "Put the lower number first"),
        ("sweep --vary seed=0-999999999", "over 10,000 values"),
    ],
)
def test_bad_input_exits_2_with_one_line(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert execute(arguments.split()) == 2
    printed = capsys.readouterr().err
    assert message in printed
    assert printed.count("\n") == 1
    assert list(tmp_path.iterdir()) == []


def test_a_run_that_diverges_exits_1_and_keeps_a_finite_model_and_a_report(tmp_path, capsys):
    assert execute(["run", "--model=mlp2", "--lr=1e6", "--out", str(tmp_path)]) == 1
    assert "diverged in round" in capsys.readouterr().err
    weights = safetensors.torch.load_file(tmp_path / "model.safetensors")
    assert all(values.isfinite().all() for values in weights.values())
    assert "diverged in round" in (tmp_path / "report.html").read_text()


# Training at 0.9 is chaotic: rounding decides whether it overflows or only kills the ReLUs. The next test and
# the learning rate of 1e6 check each of those two endings on every machine.
@pytest.mark.parametrize(("lr", "endings"), [(0.9, ["finished", "diverged"]), (1e6, ["diverged"])])
def test_a_run_that_fails_to_learn_says_so_and_the_advice_fixes_it(
    lr, endings, tmp_path, monkeypatch, capsys
):
    replace_page_writer(monkeypatch, lambda path, *page, **options: path.touch())
    monkeypatch.chdir(tmp_path)
    status = execute(f"{SKEWED_RUN} --lr {lr} --out first".split())
    printed = "".join(capsys.readouterr())
    summary = json.loads(Path("first/summary.json").read_text())
    assert summary["status"] in endings
    assert summary["test_accuracy"] < 0.3
    if summary["status"] == "diverged":
        assert status == 1
        assert "diverged in round" in printed
        assert "widefed advise first" in printed
    else:
        assert status == 0
        assert "give this run's folder to widefed advise" in printed

    assert execute(["advise", "first", "--out", "advice"]) == 0
    (command,) = (line for line in capsys.readouterr().out.splitlines() if line.startswith("To run it"))
    assert execute([*command.partition("widefed ")[2].split(), "--out", "fixed"]) == 0
    assert json.loads(Path("fixed/summary.json").read_text())["test_accuracy"] > 0.8


@pytest.mark.parametrize(("lr", "learns"), [(0.05, True), (1e-7, False)])
def test_a_finished_run_names_advise_only_if_it_has_not_learnt(lr, learns, tmp_path, capsys, without_reports):
    assert execute([*SKEWED_RUN.split(), f"--lr={lr}", "--out", str(tmp_path)]) == 0
    printed = "".join(capsys.readouterr())
    assert ("no better than guessing" in printed) == ("widefed advise" in printed) == (not learns)


def test_a_failure_of_the_users_code_in_mid_run_names_its_line(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("late.py").write_text(
        "from widefed.algorithms import FedAvg\n"
        "class Late(FedAvg):\n"
        "    def server_update(self, server, aggregate):\n"
        "        return server.weights + aggregate['update'] * (1 // (server.round - 3)), {}\n"
    )
    assert execute(["run", "--algorithm=late.py:Late", "--rounds=10", "--out=run"]) == 1
    assert "line 4 of late.py (ZeroDivisionError" in capsys.readouterr().err
    assert len(pd.read_csv("run/metrics.csv")) == 2


def test_a_terminal_gets_a_bar_with_accuracy_and_time_left(tmp_path, monkeypatch, capsys, without_reports):
    for name, value in {
        "FORCE_COLOR": "1",  # rich then takes any stream for a terminal.
        "TERM": "xterm",
        "NO_COLOR": "1",
    }.items():
        monkeypatch.setenv(name, value)
    assert execute(["run", "--rounds=2", "--out", str(tmp_path)]) == 0
    assert execute(["resume", str(tmp_path), "--rounds=3"]) == 0
    bar = capsys.readouterr().err
    assert all(piece in bar for piece in ("━", "2/2", "3/3", "test accuracy", "left"))


def test_real_mnist_learns_on_the_batched_path(mnist_folder, tmp_path, without_reports):
    flags = "--data mnist --model mlp2 --clients 100 --per-round 10 --rounds 8 --local-epochs 5 --lr 0.01"
    assert execute(["run", *flags.split(), "--out", str(tmp_path)]) == 0
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert (summary["executor"], summary["parameters"]) == ("batched", 199_210)
    assert summary["test_accuracy"] > 0.92
