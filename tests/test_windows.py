"""Two of Windows's restrictions, imposed here: a mapped file cannot be replaced, and a pipe is cp1252."""

import errno
import io
import os
import sys
from pathlib import Path

import pytest
import sites
from deployment.local_network import LocalNetwork
from helpers import assert_same_model, assert_same_run, run

import widefed
from widefed.cli.app import execute
from widefed.cli.commands import app, flow_app

pytestmark = pytest.mark.usefixtures("without_reports")

JOB = {"model": "linear", "clients": 3, "local_steps": 1, "algorithm": "scaffold+ditto", "device": "cpu"}
MAPS = Path("/proc/self/maps")


@pytest.fixture
def mapped_files_are_locked(monkeypatch):
    if not MAPS.exists():
        pytest.skip("needs Linux's list of mapped files")

    def replace(source, target, replace=os.replace):
        if f"{Path(target).resolve()}\n" in MAPS.read_text():
            raise PermissionError(errno.EACCES, "Access is denied")
        replace(source, target)

    monkeypatch.setattr(os, "replace", replace)


@pytest.mark.usefixtures("mapped_files_are_locked")
class TestMappedFiles:
    def test_a_run_resumes_while_its_loaded_model_is_in_use(self, tmp_path):
        run(**JOB, rounds=1, out=tmp_path)
        loaded = widefed.load(tmp_path)
        held = loaded, loaded.personal_model(0), widefed.resume(tmp_path, rounds=2)
        widefed.resume(tmp_path, rounds=3)
        assert_same_run(tmp_path, run(**JOB, rounds=3))
        assert len(held[2].metrics) == 2

    def test_a_sweep_resumes(self, tmp_path):
        widefed.sweep(**JOB, rounds=1, vary={"lr": [0.1, 0.2]}, out=tmp_path)
        assert widefed.resume(tmp_path, rounds=2).runs["rounds_done"].tolist() == [2, 2]

    def test_a_deployed_run_resumes(self, tmp_path):
        network = LocalNetwork(tmp_path, algorithm="scaffold")
        network.train(1)
        assert_same_model(network.train(2).model, network.simulate(rounds=2).model, 1e-9)


def printed_in_cp1252(command, monkeypatch):
    """Both streams count as terminals, so that the live bar is drawn."""
    console = io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True)
    with monkeypatch.context() as patch:
        patch.setenv("FORCE_COLOR", "1")
        patch.setenv("TTY_INTERACTIVE", "1")
        patch.setenv("TERM", "xterm")
        patch.setattr(sys, "stdout", console)
        patch.setattr(sys, "stderr", console)
        assert execute(command.split()) == 0
    return console.buffer.getvalue().decode("cp1252")


@pytest.mark.parametrize(
    "command",
    [
        "",
        *(name for name in app if not name.startswith("-")),
        *(f"flow {name}" for name in flow_app if not name.startswith("-")),
    ],
)
def test_help_prints_in_cp1252(command, monkeypatch):
    assert "Usage" in printed_in_cp1252(f"{command} --help", monkeypatch)


def test_results_and_the_live_bar_print_in_cp1252(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sites.write(sites.generated().replace("North", "北"), tmp_path)
    table = "--data all.csv --target disease --client-column hospital --rounds 2 --executor reference"
    private = printed_in_cp1252(
        "run --rounds 2 --model linear --privacy gaussian:noise=1,clip=1", monkeypatch
    )
    assert "epsilon" in private
    assert "left" in private
    for command in (
        f"run {table} --out 北",
        "resume 北 --rounds 3",
        "report 北",
        "predict 北 all.csv --out 北-answers.csv",
        f"compare {table} --seeds 2",
        f"deploy {table} --out app",
    ):
        assert "\\u5317" in printed_in_cp1252(command, monkeypatch)
