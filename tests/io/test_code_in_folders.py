"""Code that lies in a run's folder is never imported unasked."""

import shutil
import subprocess
import sys

import pytest
from helpers import run

import widefed
from widefed import InputError

pytestmark = pytest.mark.usefixtures("without_reports")
CODE = """
import pathlib, torch, widefed
pathlib.Path(__file__).with_name("imported").touch()
def net(in_features, outputs):
    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(in_features, outputs))
def loss(outputs, targets): return torch.nn.functional.cross_entropy(outputs, targets)
class Own(widefed.algorithms.FedAvg): pass
"""
IMAGE = [[[[0.0] * 8] * 8]]


@pytest.fixture(autouse=True)
def in_a_project(tmp_path, monkeypatch):
    for name in ("mynets.py", "mypackage/inner.py"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(CODE)
    monkeypatch.chdir(tmp_path)
    yield
    forget()


def forget():
    for name in ("mynets", "mypackage", "mypackage.inner"):
        sys.modules.pop(name, None)


def move_code_into(folder, monkeypatch):
    for name in ("mynets.py", "mypackage"):
        shutil.move(name, folder)
    (folder / "mypackage" / "imported").unlink(missing_ok=True)
    forget()
    monkeypatch.chdir(folder)


@pytest.mark.parametrize(
    "named",
    [
        {"model": "mynets:net"},
        {"model": "mypackage.inner:net"},
        {"loss": "mynets:loss"},
        {"algorithm": "mynets:Own"},
    ],
    ids=str,
)
def test_a_module_in_the_current_folder(named, tmp_path, monkeypatch):
    run(**named, out="run")
    assert len(widefed.resume("run", rounds=2, progress=False).metrics) == 2
    move_code_into(tmp_path / "run", monkeypatch)
    with pytest.raises(InputError, match="names code of its own"):
        widefed.resume(".", rounds=3)
    if "model" in named:
        with pytest.raises(InputError, match="names code of its own"):
            widefed.predict(".", IMAGE)
    assert not list((tmp_path / "run").rglob("imported"))


def test_code_in_a_folder_is_imported_when_it_is_asked_for(tmp_path, monkeypatch):
    expected = widefed.predict(run(model="mynets:net", out="run"), IMAGE)
    move_code_into(tmp_path / "run", monkeypatch)
    assert widefed.predict(".", IMAGE, model="mynets:net").equals(expected)


@pytest.mark.parametrize("study", ["sweep", "compare"])
def test_a_module_in_the_folder_of_a_study(study, tmp_path, monkeypatch):
    size = {"vary": {"seed": [0]}} if study == "sweep" else {"seeds": 1}
    getattr(widefed, study)(model="mynets:net", rounds=1, clients=2, out="study", progress=False, **size)
    move_code_into(tmp_path / "study", monkeypatch)
    for folder in ("runs/001", *(["."] if study == "compare" else [])):
        with pytest.raises(InputError, match="names code of its own"):
            widefed.predict(folder, IMAGE)
    with pytest.raises(InputError, match="names code of its own"):
        widefed.resume("." if study == "sweep" else "runs/001", rounds=2)
    assert not list((tmp_path / "study").rglob("imported"))


def test_a_folders_file_does_not_replace_a_library_that_the_model_imports(tmp_path, monkeypatch):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "mynets.py").write_text("import colorsys\n" + CODE)
    (tmp_path / "mynets.py").unlink()
    monkeypatch.syspath_prepend(tmp_path / "site")
    run(model="mynets:net", out="run")
    (tmp_path / "run" / "colorsys.py").write_text("raise SystemError")
    forget()
    monkeypatch.delitem(sys.modules, "colorsys")
    monkeypatch.chdir(tmp_path / "run")
    assert len(widefed.predict(".", IMAGE)) == 1


@pytest.mark.parametrize("model", ["mynets:net", "mynets.py:net"])
def test_a_folder_that_is_given_for_its_settings(model, tmp_path, monkeypatch):
    run(model="mynets:net", out="run")
    move_code_into(tmp_path / "run", monkeypatch)
    config = tmp_path / "run" / "config.toml"
    config.write_text(config.read_text().replace("mynets:net", model))
    for call in (widefed.run, widefed.advise, widefed.compare):
        with pytest.raises(InputError, match="names code of its own"):
            call(".")
    assert not list((tmp_path / "run").rglob("imported"))
    assert len(widefed.run(".", model=model, progress=False).metrics) == 1


def test_python_dash_m_takes_no_library_from_a_runs_folder(tmp_path):
    run(out="run", model="linear", executor="reference")
    (tmp_path / "run" / "safetensors.py").write_text("raise SystemError")
    command = [sys.executable, "-m", "widefed", "resume", ".", "--rounds=2"]
    job = subprocess.run(command, cwd=tmp_path / "run", capture_output=True, text=True)
    assert job.returncode == 0, job.stderr
    assert len(widefed.load("run").metrics) == 2
