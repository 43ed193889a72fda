"""Real processes on loopback, under torchrun, mpirun and Slurm's variables, against one process."""

import itertools
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from federated import on_ranks
from federated.combinations import job
from helpers import assert_same_model, assert_same_outcome, run
from hypothesis import given
from hypothesis import strategies as st
from processes import ENVIRONMENT, SLOW_IMPORTS, TIMEOUT_SECONDS, forked, torchrun, widefed_command

import widefed
from widefed.federated.placement import balanced
from widefed.io.checkpoint import Checkpoint, read_checkpoint
from widefed.reporter import Reporter

pytestmark = [
    pytest.mark.usefixtures("without_reports"),
    pytest.mark.filterwarnings("ignore:Round .* the model is unchanged"),
]

JOB = {"model": "linear", "clients": 5, "algorithm": "scaffold", "dtype": "float64", "local_steps": 2}


def flags(**more):
    return [f"--{key.replace('_', '-')}={value}" for key, value in (JOB | more).items()]


def launcher(name, ranks):
    if name == "torchrun":
        return [*torchrun(), f"--nproc-per-node={ranks}"]
    if not shutil.which("mpirun"):
        pytest.skip("needs Open MPI")
    command = ["mpirun", "--mca", "oob_tcp_if_include", "lo", "--oversubscribe", "-n", str(ranks)]
    if os.geteuid() == 0:
        command.append("--allow-run-as-root")
    return [*command, sys.executable]


def finished(command, folder):
    return subprocess.run(
        command, cwd=folder, env=ENVIRONMENT, capture_output=True, text=True, timeout=TIMEOUT_SECONDS
    )


def as_srun_would(ranks):
    """Each rank's variables. As under srun's defaults, nothing ends the other ranks when one dies."""
    step = {
        "SLURM_JOB_ID": "7",
        "SLURM_STEP_ID": "0",
        "SLURM_STEP_NUM_NODES": "1",
        "SLURM_STEP_NUM_TASKS": str(ranks),
    }
    return [step | dict.fromkeys(("SLURM_PROCID", "SLURM_LOCALID"), str(rank)) for rank in range(ranks)]


@contextmanager
def forked_ranks(variables, folder, function, *arguments):
    """A process for each rank's variables."""
    with ExitStack() as stack:
        yield [
            stack.enter_context(forked(function, *arguments, folder=folder, environment=ENVIRONMENT | each))
            for each in variables
        ]


def run_on_ranks(variables, folder, function, *arguments):
    with forked_ranks(variables, folder, function, *arguments) as processes:
        statuses = [process.wait() for process in processes]
        assert not any(statuses), "\n".join(process.output for process in processes)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("ranks")


@pytest.fixture(scope="module")
def found(folder):
    """What each of three ranks found."""
    on_ranks.train(on_ranks.RESUMED | {"rounds": 2}, out=folder / "begun alone")
    run_on_ranks(as_srun_would(3), folder, on_ranks.main, folder)
    return [torch.load(folder / f"{rank}.pt", weights_only=False) for rank in range(3)]


def assert_same_result(first, second):
    assert_same_outcome(first, second, 1e-9)
    torch.testing.assert_close(first.personal, second.personal, rtol=0, atol=1e-9)


@pytest.mark.parametrize("position", range(len(on_ranks.CASES)))
def test_every_algorithm_gives_each_rank_the_result_of_one_process(found, position):
    alone = on_ranks.train(on_ranks.CASES[position])
    for own in found:
        assert own["cases"][position].summary["ranks"] == 3
        assert_same_result(own["cases"][position], alone)


def test_a_round_takes_one_all_reduce(found):
    assert len(found[0]["all-reduces"]) == 3


def test_a_run_resumes_on_another_number_of_ranks(found, folder):
    straight = on_ranks.train(on_ranks.RESUMED | {"rounds": 4})
    assert_same_result(found[2]["resumed"], straight)
    assert_same_model(widefed.load(folder / "begun alone", model=straight.model).model, straight.model, 1e-9)
    assert_same_result(widefed.resume(folder / "begun together", rounds=4, **job({})[0]), straight)


def test_a_sweep_shares_its_runs(found, folder):
    sweep = on_ranks.sweep()
    for own in found:
        for ours, alone in zip(own["sweep"], sweep.results, strict=True):
            assert_same_result(ours, alone)
    longer = on_ranks.train({"algorithm": "fedper"}, seed=1)
    assert_same_result(found[1]["longer sweep"][3], longer)
    assert widefed.load(folder / "sweep").runs["status"].tolist() == ["finished"] * 4


def test_privacy_noise_is_added_once(found):
    start = run(**on_ranks.FRESH_NOISE | {"privacy": "none"}).model
    moved = torch.cat(
        [
            (a - b).flatten()
            for a, b in zip(found[0]["noisy"].model.parameters(), start.parameters(), strict=True)
        ]
    )
    assert float(moved.detach().std()) == pytest.approx(1 / 7, rel=4 / (2 * len(moved)) ** 0.5)
    assert_same_model(found[0]["noisy"].model, found[2]["noisy"].model)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("seeds", "InputError: Ranks 0 and 1 were given different settings"),
        ("weights", "InputError: Ranks 0 and 1 were given different initial weights"),
        ("folder", "already holds a run"),
        ("failure", "only here"),
        ("diverged", "Diverged: The run diverged in round 1"),
        ("compare", "compare cannot run on 3 ranks"),
    ],
)
def test_a_job_fails_on_all_ranks_alike(found, name, message):
    assert all(message in own[name] for own in found)


def test_a_callback_on_the_first_rank_stops_them_all(found):
    for own in found:
        assert_same_result(own["stopped"], on_ranks.train(on_ranks.RESUMED | {"rounds": 2}))


def test_a_job_runs_after_others_have_failed(found):
    assert_same_result(found[1]["afterwards"], on_ranks.train({}))


@pytest.mark.parametrize(
    ("name", "endings"),
    [
        ("callback", ["ZeroDivisionError", "RunError", "RunError"]),
        ("signal", ["SystemExit", "RankLost", "RankLost"]),
    ],
)
def test_the_clients_state_on_all_ranks_is_saved_when_one_stops(found, folder, name, endings):
    assert [own[name] for own in found] == endings
    assert rounds_saved(folder / name) == 3
    resumed = widefed.resume(folder / name, rounds=4, **job({})[0])
    assert_same_result(resumed, on_ranks.train(on_ranks.RESUMED | {"rounds": 4}))


def test_the_command_under_mpirun_with_more_ranks_than_clients(tmp_path):
    job = finished([*launcher("mpirun", 3), "-m", "widefed", "run", *flags(clients=2, rounds=3)], tmp_path)
    assert job.returncode == 0, job.stderr
    assert job.stdout.count("report.html") == 1
    assert [each.name for each in tmp_path.iterdir()] == ["runs"]
    (folder,) = (tmp_path / "runs").iterdir()
    assert widefed.load(folder).summary["ranks"] == 3
    assert_same_model(widefed.load(folder).model, run(**JOB | {"clients": 2}, rounds=3).model, 1e-9)


def test_a_rank_that_leaves_cannot_bring_back_the_file_that_rank_0_removes(tmp_path):
    run_on_ranks(as_srun_would(2), tmp_path, on_ranks.leave_without_writing, tmp_path)
    assert not list(tmp_path.glob(".widefed-ranks-*"))


def test_a_wrong_setting_is_named_once(tmp_path):
    job = finished([*launcher("mpirun", 2), "-m", "widefed", "run", "--model", "mlp7"], tmp_path)
    assert (job.returncode, job.stderr.count("Unknown model")) == (2, 1)


def test_each_interrupted_rank_has_the_result_so_far(tmp_path):
    run_on_ranks(as_srun_would(2), tmp_path, on_ranks.interrupt_in_round_three, tmp_path)
    shorter = on_ranks.train(on_ranks.RESUMED)
    for rank in range(2):
        partial = torch.load(tmp_path / f"{rank}.pt", weights_only=False)
        assert (partial.summary["status"], len(partial.metrics), partial.personal) == ("unfinished", 3, {})
        torch.testing.assert_close(partial.model.state_dict(), shorter.model.state_dict(), rtol=0, atol=1e-9)


def rounds_saved(folder):
    path = folder / "checkpoint.safetensors"
    return len(read_checkpoint(path).history) if path.exists() else 0


def wait_for_a_checkpoint(folder, is_running):
    while not rounds_saved(folder):
        assert is_running()
        time.sleep(0.05)


def assert_resumes_after_a_kill(folder, survivor, message):
    assert f"Rank {survivor} " in message
    assert "widefed resume out" in message
    assert [each.name for each in folder.iterdir()] == ["out"]
    rounds = rounds_saved(folder / "out") + 2
    resumed = widefed.resume(folder / "out", rounds=rounds, progress=False)
    assert_same_model(resumed.model, run(**JOB, rounds=rounds).model, 1e-9)


def test_when_a_rank_is_killed_torchrun_ends_the_other_and_the_run_resumes(tmp_path):
    command = [*launcher("torchrun", 2), "-m", "widefed", "run", *flags(rounds=100_000, out="out")]
    with psutil.Popen(command, cwd=tmp_path, env=ENVIRONMENT, stderr=subprocess.PIPE, text=True) as agent:
        try:
            wait_for_a_checkpoint(tmp_path / "out", lambda: agent.poll() is None)
            (victim,) = (rank for rank in agent.children() if rank.environ().get("RANK") == "1")
            victim.kill()
            message = agent.communicate(timeout=TIMEOUT_SECONDS)[1]
        finally:
            if agent.poll() is None:
                for process in (*agent.children(recursive=True), agent):
                    process.kill()
    assert agent.returncode
    assert_resumes_after_a_kill(tmp_path, 0, message)


def test_when_the_first_rank_is_killed_under_srun_the_other_notices_and_the_run_resumes(tmp_path):
    arguments = ["run", *flags(rounds=100_000, out="out")]
    with forked_ranks(as_srun_would(2), tmp_path, widefed_command, *arguments) as (first, second):
        wait_for_a_checkpoint(tmp_path / "out", lambda: first.is_alive() and second.is_alive())
        first.send_signal(signal.SIGKILL)
        assert second.wait() == 1
        assert_resumes_after_a_kill(tmp_path, 1, second.output)


@pytest.mark.parametrize("name", ["rank and size", "mpich", "nested srun"])
def test_other_launchers_start_one_job(name, tmp_path):
    arguments = ["run", *flags(rounds=2, out="out", executor="reference")]
    if name == "mpich":
        if not (hydra := shutil.which("mpiexec.hydra")):
            pytest.skip("needs MPICH")
        mpiexec = [hydra, "-iface", "lo", "-hosts", "127.0.0.1", "-n", "2"]
        job = finished([*mpiexec, sys.executable, "-m", "widefed", *arguments], tmp_path)
        assert job.returncode == 0, job.stderr
    elif name == "nested srun":
        variables = [each | {"SLURM_PTY_PORT": "40000"} for each in as_srun_would(2)]
        run_on_ranks(variables, tmp_path, widefed_command, *arguments)
    else:
        variables = [{"RANK": rank, "WORLD_SIZE": "2"} for rank in "01"]
        run_on_ranks(variables, tmp_path, widefed_command, *arguments)
    result = widefed.load(tmp_path / "out")
    assert result.summary["ranks"] == 2
    assert_same_model(result.model, run(**JOB, rounds=2, executor="reference").model, 1e-9)


@pytest.mark.parametrize(
    ("visible", "backend"),
    [(["1", "1"], "gloo"), (["12", "12"], "cpu:gloo,cuda:nccl"), (["1", "2"], "cpu:gloo,cuda:nccl")],
)
def test_nccl_is_used_only_if_every_rank_has_a_gpu_of_its_own(visible, backend, tmp_path):
    """`visible` has, for each rank, the PCI bus of each GPU that it sees."""
    variables = [each | {"BUSES": buses} for each, buses in zip(as_srun_would(2), visible, strict=True)]
    run_on_ranks(variables, tmp_path, on_ranks.connect_with_stand_in_gpus, backend)


@given(work=st.lists(st.integers(0, 50), min_size=1, max_size=7), ranks=st.integers(1, 3))
def test_the_busiest_rank_is_within_a_third_of_the_best_assignment(work, ranks):
    def busiest(owners):
        return np.bincount(owners, work).max()

    best = min(map(busiest, itertools.product(range(ranks), repeat=len(work))))
    assert busiest(balanced(np.array(work), ranks)) <= 4 / 3 * best


# Each command is a process of its own. They are forked, so that a rank imports PyTorch once.
SEVERAL_COMMANDS = """
import os, sys, {modules}
sys.path.append({tests!r})
from processes import widefed_command
for arguments in {commands}:
    if not os.fork():
        widefed_command(*arguments)
    assert os.wait()[1] == 0
os._exit(0)
"""


@pytest.mark.parametrize("name", ["torchrun", "mpirun"])
def test_one_launch_may_run_several_commands(name, tmp_path):
    commands = [["run", *flags(rounds=1, out="out")], ["resume", "out", "--rounds=2"], ["report", "out"]]
    tests = str(Path(__file__).parents[1])
    script = SEVERAL_COMMANDS.format(modules=", ".join(SLOW_IMPORTS), tests=tests, commands=commands)
    (tmp_path / "job.py").write_text(script)
    job = finished([*launcher(name, 2), "job.py"], tmp_path)
    assert job.returncode == 0, job.stderr
    assert job.stdout.count("report.html") == len(commands)
    summary = widefed.load(tmp_path / "out").summary
    assert (summary["rounds"], summary["ranks"]) == (2, 2)


def test_termination_does_not_cut_the_last_checkpoint_short(tmp_path, monkeypatch):
    class Lost(Reporter):
        def progress(self, metrics):
            monkeypatch.setattr(Checkpoint, "save", terminated)
            raise widefed.RunError("a rank was lost")

    def terminated(*arguments, save=Checkpoint.save, **how):
        signal.raise_signal(signal.SIGTERM)
        save(*arguments, **how)

    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with pytest.raises(widefed.RunError, match="a rank was lost"):
            run(rounds=3, out=tmp_path, progress=Lost())
    finally:
        signal.signal(signal.SIGTERM, before)
    assert rounds_saved(tmp_path) == 1
