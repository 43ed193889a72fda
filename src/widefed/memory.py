"""How much memory there is, so that a job that cannot fit is refused before the system kills it."""

import ctypes
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil
import torch
from rich.filesize import decimal

from widefed.errors import InputError

OWN_CGROUPS = Path("/proc/self/cgroup")
CGROUP_ROOT = Path("/sys/fs/cgroup")


def _cgroup_folders() -> Iterator[Path]:
    """This process's memory cgroup and those above it, since the limit of each applies.

    A container may have its own cgroup mounted as the root, so that the lower folders do not exist.
    """
    lines = OWN_CGROUPS.read_text(encoding="utf-8").splitlines() if OWN_CGROUPS.exists() else []
    for _, controllers, path in (line.split(":", 2) for line in lines):
        if not controllers or "memory" in controllers.split(","):  # Version 2 names no controller.
            own = Path(path.lstrip("/"))
            yield from (CGROUP_ROOT / controllers / each for each in (own, *own.parents))


def _counters(folder: Path) -> dict[str, int]:
    """The entries of memory.stat, and the limit and the usage under their files' names."""
    found = {}
    for name in ("memory.max", "memory.current", "memory.limit_in_bytes", "memory.usage_in_bytes"):
        with suppress(OSError, ValueError):  # A version has only two of these, and "max" means no limit.
            found[name] = int((folder / name).read_bytes())
    with suppress(OSError):
        words = (folder / "memory.stat").read_text(encoding="ascii").split()
        found |= {name: int(value) for name, value in zip(words[::2], words[1::2], strict=True)}
    return found


def _cgroup_limits() -> Iterator[tuple[int, int]]:
    """Each limit of a container or a batch job, and what its processes use. psutil sees only the host."""
    for counters in map(_counters, _cgroup_folders()):
        names = ("memory.max", "memory.limit_in_bytes", "hierarchical_memory_limit")
        if limits := [counters[name] for name in names if name in counters]:
            usage = counters.get("memory.current", counters.get("memory.usage_in_bytes", 0))
            # The usage counts cached files and kernel caches, which the kernel frees on demand.
            caches = ("active_file", "inactive_file", "slab_reclaimable")
            cached = sum(counters.get(f"total_{name}", counters.get(name, 0)) for name in caches)
            yield min(limits), max(0, usage - cached)


def total(device: torch.device) -> int:
    """The bytes that `device` has. Unlike `available`, this is the same every time."""
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _cgroup_limits())])


def available(device: torch.device) -> int:
    """The bytes that this process can still take on `device`."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    under_limits = [max(0, limit - used) for limit, used in _cgroup_limits()]
    return min([psutil.virtual_memory().available, *under_limits])


def reuse_freed() -> None:
    """Have glibc keep freed blocks of a few megabytes, which it would otherwise map anew in every round.

    Its thresholds rise to the largest mapped block that has been freed, up to 32 MiB. See mallopt(3).
    """
    torch.empty(31 << 20, dtype=torch.uint8, device="cpu")


def return_freed() -> None:
    """Give the system the pages that glibc keeps after they are freed. It needs Linux."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def require(needed: int, device: torch.device, purpose: str, remedy: str) -> None:
    free = available(device)
    if needed > free:
        raise InputError(
            f"Not enough {'GPU ' if device.type == 'cuda' else ''}memory: {purpose} needs about "
            f"{decimal(needed)}, and {decimal(free)} is free. {remedy}"
        )
