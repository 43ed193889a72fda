"""Whether this process is one of several that a launcher started. It does not import PyTorch."""

import itertools
import math
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

import psutil


@dataclass(frozen=True)
class Launch:
    job: str  # The same on all ranks of a job, and different for any other job, if the launcher gives one.
    rank: int
    size: int
    # The position among the ranks on this machine, and their number, if the launcher gives them.
    local_rank: int | None = None
    local_size: int | None = None


def find_launch() -> Launch | None:
    """The innermost launcher counts: srun may start mpirun or torchrun, and mpirun may start torchrun."""
    if os.environ.get("WIDEFED_ALONE") == "1":
        return None
    found = _by_torchrun() or _by_open_mpi() or _by_mpich() or _by_srun()
    # A job's script often copies its launcher's numbers to RANK and WORLD_SIZE. The launcher knows more.
    plain = _by_rank_and_size("RANK", "WORLD_SIZE")
    if plain and (found is None or found.size != plain.size):
        found = plain
    if found is None and "SLURM_STEP_NUM_TASKS" not in os.environ:  # srun sets these for a shell too.
        found = _by_rank_and_size("PMI_RANK", "PMI_SIZE")
    return found if found and found.size > 1 else None


def _numbers(*names: str) -> tuple[int, ...]:
    """The values of these environment variables, or nothing unless all of them are whole numbers."""
    values = [os.environ.get(name, "").strip() for name in names]
    return tuple(map(int, values)) if all(value.isdecimal() for value in values) else ()


def _job(*names: str) -> str:
    return " ".join(os.environ.get(name, "") for name in names)


def _by_torchrun() -> Launch | None:
    found = _numbers("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
    return Launch(_job("TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"), *found) if found else None


def _by_open_mpi() -> Launch | None:
    """The variable about transports holds a random key, which tells jobs apart."""
    found = _numbers(*(f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")))
    return Launch(_job("PMIX_NAMESPACE", "OMPI_MCA_orte_precondition_transports"), *found) if found else None


def _by_mpich() -> Launch | None:
    """No variable names the job, but the proxy on each machine is given the address of its mpiexec."""
    if not (found := _numbers("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS")):
        return None
    pairs = (pair for _, command in _ancestors() for pair in itertools.pairwise(command))
    return Launch(next((value for flag, value in pairs if flag == "--control-port"), ""), *found)


def _by_srun() -> Launch | None:
    """A batch script sees SLURM_NTASKS too, though it is one process. Only srun sets the step's counts."""
    found = _numbers("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_STEP_NUM_NODES")
    if not found or _in_a_shell_or_batch_script():
        return None
    rank, size, local_rank, machines = found
    job = _job("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT")
    return Launch(job, rank, size, local_rank, math.ceil(size / machines))


def _in_a_shell_or_batch_script() -> bool:
    """Whether Slurm's task is the shell of `srun --pty`, or a batch script that a step submitted.

    The variables cannot tell, because a nested srun or sbatch inherits those of the step around it.
    """
    task = psutil.Process()
    if _numbers("SLURM_TASK_PID") == (task.pid,):
        return False
    for process, command in _ancestors():
        if _numbers("SLURM_TASK_PID") == (process.pid,):
            if any(word.endswith("/slurm_script") for word in command):
                return True
            task = process
    return "SLURM_PTY_PORT" in os.environ and task.terminal() is not None


def _by_rank_and_size(*names: str) -> Launch | None:
    if not (found := _numbers(*names)) or found[0] >= found[1]:
        return None
    return Launch("", *found, *_numbers("LOCAL_RANK"))


def _ancestors() -> Iterator[tuple[psutil.Process, list[str]]]:
    """Each ancestor and its command line, from the parent up, as far as this user may see them."""
    with suppress(psutil.Error):
        process = psutil.Process()
        while parent := process.parent():
            yield parent, parent.cmdline()
            process = parent
