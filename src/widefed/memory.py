"""Refusing a job that cannot fit, before the operating system kills it."""

from pathlib import Path

import psutil
import torch
from rich.filesize import decimal

from widefed.errors import InputError

# A container's limit, under cgroups v2 and v1. psutil reports the host's memory.
CONTAINER_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


def total(device: torch.device) -> int:
    """The bytes that `device` has. Unlike `available`, this is the same every time."""
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    limits = [path.read_text().strip() for path in CONTAINER_LIMITS if path.exists()]
    return min([psutil.virtual_memory().total, *(int(limit) for limit in limits if limit.isdigit())])


def available(device: torch.device) -> int:
    """The bytes that this process can still take on `device`."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return min(psutil.virtual_memory().available, max(0, total(device) - psutil.Process().memory_info().rss))


def require(needed: int, device: torch.device, purpose: str, remedy: str) -> None:
    free = available(device)
    if needed > free:
        raise InputError(
            f"Not enough {'GPU ' if device.type == 'cuda' else ''}memory: {purpose} needs about "
            f"{decimal(needed)}, and {decimal(free)} is free. {remedy}"
        )
