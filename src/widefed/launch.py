"""Whether this process is one of several that a launcher started. PyTorch is not needed."""

import itertools
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

import psutil


@dataclass(frozen=True)
class Launch:
    rank: int
    size: int
    # Among the ranks on this machine, if the launcher says.
    local_rank: int | None = None
    local_size: int | None = None
    job: str = ""  # What the launcher tells all of a job's ranks, and no other job's.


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
    values = [os.environ.get(name, "").strip() for name in names]
    return tuple(map(int, values)) if all(value.isdecimal() for value in values) else ()


def _job(*names: str) -> str:
    return " ".join(os.environ.get(name, "") for name in names)


def _from_variables(names: list[str], job: str) -> Launch | None:
    if not (found := _numbers(*names)):
        return None
    rank, size, local_rank, local_size = found
    return Launch(rank, size, local_rank, local_size, job)


def _by_torchrun() -> Launch | None:
    names = ["RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"]
    return _from_variables(names, _job("TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"))


def _by_open_mpi() -> Launch | None:
    names = [f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")]
    # The second is a random key.
    return _from_variables(names, _job("PMIX_NAMESPACE", "OMPI_MCA_orte_precondition_transports"))


def _by_mpich() -> Launch | None:
    """No variable names the job, but the proxy on each machine is given the address of its mpiexec."""
    if "MPI_LOCALRANKID" not in os.environ:
        return None
    addresses = (
        value
        for _, command in _ancestors()
        for flag, value in itertools.pairwise(command)
        if flag == "--control-port"
    )
    names = ["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"]
    return _from_variables(names, next(addresses, ""))


def _by_srun() -> Launch | None:
    """A batch script sees SLURM_NTASKS too, though it is one process. Only srun sets the step's counts."""
    found = _numbers("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_STEP_NUM_NODES")
    if not found or _in_a_shell_or_batch_script():
        return None
    rank, size, local_rank, machines = found
    job = _job("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT")
    return Launch(rank, size, local_rank, -(-size // machines), job)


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
    local_rank = _numbers("LOCAL_RANK")
    return Launch(found[0], found[1], local_rank[0] if local_rank else None)


def _ancestors() -> Iterator[tuple[psutil.Process, list[str]]]:
    """Each with its command line, from the parent up to the first that this user may not see."""
    with suppress(psutil.Error):
        process = psutil.Process()
        while parent := process.parent():
            yield parent, parent.cmdline()
            process = parent
