"""Models and losses named as file.py:name, and runs on the user's own files."""

import shutil
from pathlib import Path

import pytest
from helpers import assert_same_metrics, assert_same_model, run
from tables import COLUMNS, patients

import widefed
from widefed.cli.app import execute

pytestmark = pytest.mark.usefixtures("without_reports")

CODE = """
from pathlib import Path
import torch
from torch import nn
from neighbour import WIDTH

Path(__file__).with_name("imported").touch()

class Net(nn.Sequential):
    def __init__(self, input_shape, outputs, width=WIDTH):
        super().__init__(nn.Flatten(), nn.Linear(input_shape[0], width), nn.ReLU(), nn.Linear(width, outputs))

def by_position(a, b, /): return Net(a, b)
def by_other_names(num_classes, in_features): return Net([in_features], num_classes)
def without_arguments(): return Net([8], 2)
def lazy(): return nn.Sequential(nn.LazyLinear(2))
def needy(depth): return Net([8], 2)
def broken(): return 1 / 0
def no_module(): return 3

def partly_frozen(input_shape, outputs):
    net = Net(input_shape, outputs)
    net[1].requires_grad_(False)
    return net

def doubled(outputs, targets): return 2 * nn.functional.cross_entropy(outputs, targets)
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("code").mkdir()
    Path("code/nets.py").write_text(CODE)
    Path("code/neighbour.py").write_text("WIDTH = 200")
    patients().to_csv("rows.csv", index=False)


JOB = {"data": "rows.csv", **COLUMNS, "rounds": 3, "dtype": "float64"}


@pytest.mark.parametrize("name", ["Net", "by_position", "by_other_names", "without_arguments"])
def test_a_model_from_a_file_trains_as_the_built_in_one_with_its_layers(name):
    own = run(**JOB, model=f"code/nets.py:{name}")
    assert own.summary["executor"] == "batched"
    assert_same_model(own.model, run(**JOB, model="mlp1").model)


def test_a_model_from_a_package_and_a_loss_from_a_file(monkeypatch):
    monkeypatch.syspath_prepend("code")
    own = run(**JOB, model="code/nets.py:Net", loss="nets:doubled", lr=0.05)
    assert_same_model(own.model, run(**JOB, lr=0.1).model, 1e-12)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("code/nets.py", r"nets\.py:Name"),
        ("code/nests.py:Net", "does not exist"),
        ("code/nets.py:net", "Did you mean 'Net'"),
        ("code/nets.py:needy", "needs depth"),
        ("code/nets.py:broken", r"failed at line \d+ \(ZeroDivisionError"),
        ("code/nets.py:no_module", "must return an nn.Module, but it returned int"),
        ("code/nets.py:WIDTH", "but its type is int"),
        ("no_such.package:Net", "ModuleNotFoundError"),
    ],
)
def test_a_wrong_model_gets_one_message(model, message):
    with pytest.raises(widefed.InputError, match=message):
        run(**JOB, model=model)


def test_reporting_and_loading_run_no_code_and_predicting_runs_none_from_the_folder():
    result = run(**JOB, model="code/nets.py:lazy", out="run")
    Path("code/imported").unlink()
    assert execute(["report", "run"]) == 0
    assert widefed.load("run").model is None
    assert not Path("code/imported").exists()
    assert widefed.predict("run", "rows.csv").equals(widefed.predict(result, "rows.csv"))

    shutil.copy("code/nets.py", "run")
    config = Path("run/config.toml")
    config.write_text(config.read_text().replace("/code/nets.py", "/run/nets.py"))
    with pytest.raises(widefed.InputError, match="does not run that"):
        widefed.predict("run", "rows.csv")
    assert not Path("run/imported").exists()
    assert len(widefed.predict("run", "rows.csv", model="code/nets.py:lazy")) == 120


def test_a_run_on_files_resumes_and_repeats_from_another_folder(monkeypatch):
    Path("code/job.toml").write_text(
        'data = "../rows.csv"\nmodel = "nets.py:Net"\ntarget = "ill"\ndrop = ["site"]'
    )
    straight = widefed.run("code/job.toml", rounds=4, progress=False)
    widefed.run("code/job.toml", rounds=2, out="run", progress=False)
    monkeypatch.chdir("run")
    resumed = widefed.resume(".", rounds=4)
    assert_same_model(resumed.model, straight.model)
    assert_same_metrics(widefed.run("config.toml").metrics, straight.metrics)
    patients(seed=1).to_csv("../rows.csv", index=False)
    with pytest.raises(widefed.InputError, match="data differ"):
        widefed.resume(".", rounds=5)


@pytest.mark.parametrize(
    ("model", "stacks"), [("mlp1", 1), ("code/nets.py:Net", 1), ("code/nets.py:partly_frozen", 3)]
)
def test_seeds_of_a_table_stack_and_equal_the_runs_alone(model, stacks, capsys):
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in JOB.items()]
    assert execute(["sweep", *flags, "--model", model, "--vary", "seed=0,1,2", "--out", "sweep"]) == 0
    assert f"3 runs in {stacks} stack" in capsys.readouterr().err
    for inside in widefed.resume("sweep", rounds=4).results:
        assert_same_model(inside.model, run(**inside.settings).model, 1e-9)


@pytest.mark.parametrize("data", ["digits", "gaps.csv"])
def test_a_saved_partition_repeats_the_run(data):
    frame = patients()
    frame.loc[::7, "ill"] = None
    frame.to_csv("gaps.csv", index=False)
    job = {"data": data, "rounds": 2} | ({} if data == "digits" else {"target": "ill"})
    first = run(**job, partition="dirichlet", clients=4, out="run")
    again = run(**job, partition="run/partition.csv")
    assert_same_model(again.model, first.model)
    assert again.clients.equals(first.clients)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("client\n" + "a\n" * 119, "no client to 1 row,"),
        ("row,client\n0,a\n0,b", "row 3 .* listed twice"),
        ("row,client\n120,a", "not one of 0 to 119"),
        ("row,owner,site\n0,a,b", "lacks"),
    ],
    ids=range(4),
)
def test_a_wrong_assignment_gets_one_message(text, message):
    Path("who.csv").write_text(text)
    with pytest.raises(widefed.InputError, match=message):
        run(data="rows.csv", target="ill", partition="who.csv")
