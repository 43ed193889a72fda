"""Which rank a process is, from the variables that each launcher's source sets."""

import os
import subprocess
import sys

import pytest

from widefed.launch import find_launch

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs a POSIX shell and terminals")

SRUN = "SLURM_PROCID=3 SLURM_STEP_NUM_TASKS=4 SLURM_LOCALID=1 SLURM_STEP_NUM_NODES=2"
MPICH = "PMI_RANK=5 PMI_SIZE=6 MPI_LOCALRANKID=2 MPI_LOCALNRANKS=3"
OPEN_MPI = " ".join(
    f"OMPI_COMM_WORLD_{each}" for each in ("RANK=1", "SIZE=8", "LOCAL_RANK=1", "LOCAL_SIZE=4")
)
TORCHRUN = "RANK=7 WORLD_SIZE=8 LOCAL_RANK=3 LOCAL_WORLD_SIZE=4"
FIRST_OF_PTY_STEP = f"{SRUN} SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_PTY_PORT=40000"
REPORT = "from widefed.launch import find_launch as f; print(f() and f().size)"


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (SRUN, (3, 4, 1)),
        (MPICH, (5, 6, 2)),
        ("PMI_RANK=1 PMI_SIZE=2", (1, 2, None)),
        ("RANK=1 WORLD_SIZE=2", (1, 2, None)),
        ("RANK=3 WORLD_SIZE=4 LOCAL_RANK=1", (3, 4, 1)),
        (f"{SRUN} {MPICH}", (5, 6, 2)),
        (f"{SRUN} {OPEN_MPI}", (1, 8, 1)),
        (f"{SRUN} {MPICH} {TORCHRUN}", (7, 8, 3)),
        (f"{SRUN} RANK=6 WORLD_SIZE=8", (6, 8, None)),
        (f"{SRUN} PMI_RANK=3 PMI_SIZE=4", (3, 4, 1)),  # srun --mpi=pmi2
        (f"{SRUN} RANK=0 WORLD_SIZE=4", (3, 4, 1)),  # The batch script exported its own SLURM_PROCID.
        ("SLURM_NTASKS=4 SLURM_PROCID=0 SLURM_LOCALID=0", None),  # A batch script
        (f"{SRUN} SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1 SLURM_NTASKS=4", None),  # srun -n 1 inside a step
        ("RANK=8", None),  # Some script's own variable
        (f"{TORCHRUN} RANK=high", None),
    ],
)
def test_the_innermost_launcher_counts(variables, expected, monkeypatch):
    for each in variables.split():
        monkeypatch.setenv(*each.split("="))
    launch = find_launch()
    assert (launch and (launch.rank, launch.size, launch.local_rank)) == expected


def output_of(script, *arguments, terminal=False):
    """The script is the leader of a new session, as Slurm's tasks are."""
    import pty

    ours, theirs = pty.openpty()
    opening = f"exec 0<>{os.ttyname(theirs)}\n" if terminal else ""
    script.write_text(opening + script.read_text())
    try:
        return subprocess.check_output(
            ["bash", script, *arguments], start_new_session=True, text=True
        ).strip()
    finally:
        os.close(ours)
        os.close(theirs)


@pytest.mark.parametrize(
    ("name", "terminal", "prefix", "size"),
    [
        pytest.param("shell", True, "", "None", id="typed into the shell of srun --pty"),
        pytest.param("shell", True, "setsid -w", "None", id="a notebook that this shell started"),
        pytest.param("task", False, "", "4", id="a script under srun from this shell"),
        pytest.param("task", False, "exec", "4", id="the command under srun from this shell"),
        pytest.param("task", True, "exec", "4", id="the command under srun --pty"),
        pytest.param("slurm_script", False, "", "None", id="sbatch from this shell"),
    ],
)
def test_slurms_steps_inherit_each_others_variables(name, terminal, prefix, size, tmp_path):
    script = tmp_path / name
    script.write_text(
        f"export {FIRST_OF_PTY_STEP} SLURM_TASK_PID=$$\n{prefix} {sys.executable} -c '{REPORT}'\nexit"
    )
    assert output_of(script, terminal=terminal) == size


def test_two_jobs_of_mpich_in_one_folder_do_not_meet(tmp_path):
    proxy = tmp_path / "hydra_pmi_proxy"
    proxy.write_text(f"export {MPICH}\n{sys.executable} -c '{REPORT.replace('size', 'job')}'\nexit")
    first, again, second = (output_of(proxy, "--control-port", f"node1:{port}") for port in (1, 1, 2))
    assert first == again != second
