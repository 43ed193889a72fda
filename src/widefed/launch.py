"""Whether this process is one of several that torchrun, mpirun or srun started. PyTorch is not needed."""

import os
from dataclasses import dataclass


@dataclass(frozen=True)
class Launch:
    rank: int
    size: int
    local_rank: int
    local_size: int  # The ranks on this machine.
    job: str  # What the launcher tells all of a job's ranks, and no other job's.


def find_launch() -> Launch | None:
    """The innermost launcher counts: srun may start mpirun or torchrun, and mpirun may start torchrun."""
    if os.environ.get("WIDEFED_ALONE") == "1":
        return None
    found = _by_torchrun() or _by_mpirun() or _by_srun()
    return found if found and found.size > 1 else None


def _numbers(*names: str) -> tuple[int, ...]:
    return tuple(int(os.environ[name]) for name in names) if set(names) <= os.environ.keys() else ()


def _job(*names: str) -> str:
    return " ".join(os.environ.get(name, "") for name in names)


def _by_torchrun() -> Launch | None:
    if not (found := _numbers("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")):
        return None
    rank, size, local_rank, local_size = found
    return Launch(
        rank, size, local_rank, local_size, _job("TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT")
    )


def _by_mpirun() -> Launch | None:
    names = (f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"))
    if not (found := _numbers(*names)):
        return None
    rank, size, local_rank, local_size = found
    job = _job("PMIX_NAMESPACE", "OMPI_MCA_orte_precondition_transports")  # The second is a random key.
    return Launch(rank, size, local_rank, local_size, job)


def _by_srun() -> Launch | None:
    """A batch script sees SLURM_NTASKS too, though it is one process. Only srun sets the step's counts."""
    found = _numbers("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_STEP_NUM_NODES")
    if not found or "SLURM_PTY_PORT" in os.environ:  # A shell from srun --pty is one process too.
        return None
    rank, size, local_rank, machines = found
    job = _job("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT")
    return Launch(rank, size, local_rank, -(-size // machines), job)
