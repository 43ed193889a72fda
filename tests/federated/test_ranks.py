"""Real processes on loopback, under torchrun and mpirun, against one process."""

import itertools
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager

import numpy as np
import on_ranks
import psutil
import pytest
import torch
from federated.test_contract import assert_same_outcome, job
from helpers import assert_same_model, run
from hypothesis import given
from hypothesis import strategies as st

import widefed
from widefed.federated.placement import balanced
from widefed.io.checkpoint import Checkpoint, read_checkpoint
from widefed.reporter import Reporter

pytestmark = [
    pytest.mark.usefixtures("without_reports"),
    pytest.mark.filterwarnings("ignore:Round .* the model is unchanged"),
]

ENVIRONMENT = {**os.environ, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
JOB = {"model": "linear", "clients": 5, "algorithm": "scaffold", "dtype": "float64", "local_steps": 2}


def flags(**more):
    return [f"--{key.replace('_', '-')}={value}" for key, value in (JOB | more).items()]


def launcher(name, ranks):
    if name == "torchrun":
        meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        return [sys.executable, "-m", "torch.distributed.run", *meeting, f"--nproc-per-node={ranks}"]
    if not shutil.which("mpirun"):
        pytest.skip("needs Open MPI")
    as_root = ["--allow-run-as-root"] * (os.geteuid() == 0)
    loopback = ["--mca", "oob_tcp_if_include", "lo"]
    return ["mpirun", *as_root, *loopback, "--oversubscribe", "-n", str(ranks), sys.executable]


def finished(command, folder):
    return subprocess.run(
        command, cwd=folder, env=ENVIRONMENT, capture_output=True, text=True, timeout=900, check=False
    )


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("ranks")


@pytest.fixture(scope="module")
def found(folder):
    """What each of three ranks found."""
    on_ranks.train(on_ranks.RESUMED | {"rounds": 2}, out=folder / "begun alone")
    job = finished([*launcher("torchrun", 3), on_ranks.__file__, str(folder)], folder)
    assert job.returncode == 0, job.stderr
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
    assert len(found[0]["sums"]) == 3


def test_a_run_resumes_on_another_number_of_ranks(found, folder):
    straight = on_ranks.train(on_ranks.RESUMED | {"rounds": 4})
    assert_same_result(found[2]["resumed"], straight)
    assert_same_model(widefed.load(folder / "begun alone", model=straight.model).model, straight.model, 1e-9)
    assert_same_result(widefed.resume(folder / "begun together", rounds=4, **job({})[0]), straight)


def test_a_sweep_shares_its_runs(found, folder):
    for own in found:
        for ours, alone in zip(own["sweep"], on_ranks.sweep().results, strict=True):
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
        ("weights", "InputError: Ranks 0 and 1 were given different first weights"),
        ("folder", "already holds a run"),
        ("failure", "only here"),
        ("diverged", "Diverged: The run diverged in round 1"),
        ("compare", "compare does not spread over ranks"),
    ],
)
def test_a_job_fails_on_all_ranks_alike_and_the_next_one_runs(found, name, message):
    assert all(message in own[name] for own in found)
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


def test_a_wrong_setting_is_named_once(tmp_path):
    job = finished([*launcher("mpirun", 2), "-m", "widefed", "run", "--model", "mlp7"], tmp_path)
    assert (job.returncode, job.stderr.count("Unknown model")) == (2, 1)


@contextmanager
def started(commands, folder):
    """Pairs of a command and its environment. Whatever is left of them is ended."""
    processes = [
        psutil.Popen(
            command, cwd=folder, env=environment, stderr=subprocess.PIPE, text=True, start_new_session=True
        )
        for command, environment in commands
    ]
    try:
        yield processes
    finally:
        for process in processes:
            if process.poll() is None:
                for each in (*process.children(recursive=True), process):
                    each.kill()
            process.communicate()


def as_srun_would(ranks):
    """Slurm's variables. As under srun's defaults, nothing ends the other ranks when one dies."""
    step = {
        "SLURM_JOB_ID": "7",
        "SLURM_STEP_ID": "0",
        "SLURM_STEP_NUM_NODES": "1",
        "SLURM_STEP_NUM_TASKS": str(ranks),
    }
    return [
        ENVIRONMENT | step | dict.fromkeys(("SLURM_PROCID", "SLURM_LOCALID"), str(k)) for k in range(ranks)
    ]


def rounds_saved(folder):
    path = folder / "checkpoint.safetensors"
    return len(read_checkpoint(path).history) if path.exists() else 0


@pytest.mark.parametrize(("name", "victim"), [("torchrun", 1), ("srun", 0)])
def test_when_a_rank_is_killed_the_others_end_and_the_run_resumes(name, victim, tmp_path):
    arguments = ["-m", "widefed", "run", *flags(rounds=100_000, out="out")]
    if name == "srun":
        commands = [([sys.executable, *arguments], each) for each in as_srun_would(2)]
    else:
        commands = [([*launcher(name, 2), *arguments], ENVIRONMENT)]
    with started(commands, tmp_path) as processes:
        while not rounds_saved(tmp_path / "out"):
            assert all(each.poll() is None for each in processes)
            time.sleep(0.2)
        ranks = processes if name == "srun" else sorted(processes[0].children(), key=lambda each: each.pid)
        ranks[victim].kill()
        message = processes[-1].communicate(timeout=120)[1]
        assert processes[-1].returncode
    assert f"Rank {1 - victim} " in message
    assert "To go on: widefed resume out" in message
    assert [each.name for each in tmp_path.iterdir()] == ["out"]
    rounds = rounds_saved(tmp_path / "out") + 2
    resumed = widefed.resume(tmp_path / "out", rounds=rounds, progress=False)
    assert_same_model(resumed.model, run(**JOB, rounds=rounds).model, 1e-9)


@pytest.mark.parametrize("name", ["rank and size", "mpich", "nested srun"])
def test_other_launchers_start_one_job(name, tmp_path):
    command = [sys.executable, "-m", "widefed", "run", *flags(rounds=2, out="out", executor="reference")]
    if name == "mpich":
        if not (hydra := shutil.which("mpiexec.hydra")):
            pytest.skip("needs MPICH")
        commands = [([hydra, "-iface", "lo", "-hosts", "127.0.0.1", "-n", "2", *command], ENVIRONMENT)]
    elif name == "nested srun":
        commands = [(command, each | {"SLURM_PTY_PORT": "40000"}) for each in as_srun_would(2)]
    else:
        commands = [(command, ENVIRONMENT | {"RANK": rank, "WORLD_SIZE": "2"}) for rank in "01"]
    with started(commands, tmp_path) as processes:
        for process in processes:
            said = process.communicate(timeout=900)[1]
            assert process.returncode == 0, said
    result = widefed.load(tmp_path / "out")
    assert result.summary["ranks"] == 2
    assert_same_model(result.model, run(**JOB, rounds=2, executor="reference").model, 1e-9)


WITH_STAND_IN_GPUS = """
import os, types, torch, torch.distributed as dist
from widefed.ranks import launched
backends, new_group, chosen = [], dist.new_group, []
torch.cuda.is_available = dist.is_nccl_available = lambda: True
torch.cuda.device_count = lambda: len(os.environ["BUSES"])
torch.cuda.set_device, torch.cuda.current_device = chosen.append, lambda: chosen[0]
torch.cuda.get_device_properties = lambda index: types.SimpleNamespace(
    pci_domain_id=0, pci_bus_id=os.environ["BUSES"][index], pci_device_id=0
)
dist.new_group = lambda backend, **how: backends.append(backend) or new_group(backend="gloo", **how)
total = torch.ones(1)
launched().add_up([total])
assert (total.item(), backends[-1]) == (2, os.environ["EXPECTED"]), backends
"""


@pytest.mark.parametrize(
    ("visible", "backend"),
    [(["1", "1"], "gloo"), (["12", "12"], "cpu:gloo,cuda:nccl"), (["1", "2"], "cpu:gloo,cuda:nccl")],
)
def test_nccl_is_used_only_if_every_rank_has_a_gpu_of_its_own(visible, backend, tmp_path):
    """`visible` has, for each rank, the PCI bus of each GPU that it sees."""
    commands = [
        ([sys.executable, "-c", WITH_STAND_IN_GPUS], each | {"BUSES": buses, "EXPECTED": backend})
        for each, buses in zip(as_srun_would(2), visible, strict=True)
    ]
    with started(commands, tmp_path) as processes:
        for process in processes:
            said = process.communicate(timeout=900)[1]
            assert process.returncode == 0, said


@given(work=st.lists(st.integers(0, 50), min_size=1, max_size=7), ranks=st.integers(1, 3))
def test_the_busiest_rank_is_within_a_third_of_the_best_sharing(work, ranks):
    def busiest(owners):
        return np.bincount(owners, work).max()

    best = min(map(busiest, itertools.product(range(ranks), repeat=len(work))))
    assert busiest(balanced(np.array(work), ranks)) <= 4 / 3 * best


@pytest.mark.parametrize("name", ["torchrun", "mpirun"])
def test_one_launch_may_run_several_commands(name, tmp_path):
    commands = [["run", *flags(rounds=1, out="out")], ["resume", "out", "--rounds=2"], ["report", "out"]]
    (tmp_path / "job.py").write_text(
        f"import subprocess, sys\nfor each in {commands}:\n"
        "    subprocess.run([sys.executable, '-m', 'widefed', *each], check=True)"
    )
    job = finished([*launcher(name, 2), "job.py"], tmp_path)
    assert job.returncode == 0, job.stderr
    assert len(widefed.load(tmp_path / "out").metrics) == 2


def test_termination_does_not_cut_the_last_checkpoint_short(tmp_path, monkeypatch):
    class Lost(Reporter):
        def progress(self, metrics):
            monkeypatch.setattr(Checkpoint, "save", terminated)
            raise widefed.RunError

    def terminated(*arguments, save=Checkpoint.save, **how):
        signal.raise_signal(signal.SIGTERM)
        save(*arguments, **how)

    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with pytest.raises((widefed.RunError, KeyboardInterrupt)):
            run(rounds=3, out=tmp_path, progress=Lost())
    finally:
        signal.signal(signal.SIGTERM, before)
    assert rounds_saved(tmp_path) == 1
