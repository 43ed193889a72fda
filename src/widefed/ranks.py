"""The processes that share one job, over torch.distributed."""

import atexit
import functools
import hashlib
import os
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch import distributed as dist

from widefed.errors import InputError, RankLost, RunError, one_line
from widefed.launch import Launch, find_launch

MEETING_TIME = timedelta(minutes=5)
# A rank that has done its share of a sweep waits for the others. One that has died is noticed at once.
LONGEST_WAIT = timedelta(days=7)
# The name of the loopback interface on Linux, and on macOS.
LOOPBACKS = ("lo", "lo0")

T = TypeVar("T")


class Ranks:
    """One process alone. All ranks must make the same calls in the same order."""

    rank, size = 0, 1

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Every rank's value, in rank order. Tensors in it should be on the CPU."""
        return [value]

    def add_up(self, tensors: Sequence[Tensor]) -> None:
        """Replace these, which share a type and a device, by their sums over the ranks.

        It must directly follow a `gather`, which is where a rank's failure is heard of.
        """

    def now(self) -> float:
        """A time on which all ranks agree: the lead's, as of the last `gather`."""
        return time.monotonic()

    def require_same(self, **facts: object) -> None:
        first, *others = self.gather(facts)
        for rank, theirs in enumerate(others, 1):
            for name in (name for name in first if theirs.get(name) != first[name]):
                raise InputError(
                    f"Ranks 0 and {rank} were given different {name.replace('_', ' ')}. The ranks share one "
                    "job, so all need the same command, files and seeds."
                )


ALONE = Ranks()


class _Group(Ranks):
    def __init__(self, launch: Launch) -> None:
        self.rank, self.size = launch.rank, launch.size
        self._now, self._job, self._lost = 0.0, hashlib.sha256(launch.job.encode()).hexdigest()[:16], False
        self.heard: BaseException | None = None  # The last failure that all ranks know of.
        atexit.register(self.leave, orderly=True)
        self._file: Path | None = None
        self._owns_default = not dist.is_initialized()
        try:
            store = self._store() if self._owns_default else None
            _take_own_share_of_the_machine(_placed(launch, store) if store else launch)
            if store:
                dist.init_process_group(
                    "gloo", store=store, rank=self.rank, world_size=self.size, timeout=MEETING_TIME
                )
            self._group = dist.new_group(backend="gloo", timeout=LONGEST_WAIT)
            # NCCL refuses ranks that share a GPU. gloo sums their tensors through the host's memory.
            gpus = self.gather(_gpu_for_nccl())
            if all(gpus) and len(set(gpus)) == self.size:
                dist.destroy_process_group(self._group)
                self._group = dist.new_group(backend="cpu:gloo,cuda:nccl", timeout=LONGEST_WAIT)
        except (RuntimeError, ValueError, OSError) as error:
            self.leave()
            raise RankLost(
                f"Rank {self.rank} could not meet the other ranks ({one_line(error)}). Start all in one "
                "shared folder that they can write to, or set MASTER_ADDR and MASTER_PORT."
            ) from error

    def _store(self) -> dist.Store:
        """torchrun names a server. Elsewhere a file serves, which needs no address and opens no port."""
        if "MASTER_ADDR" in os.environ:
            store = next(dist.rendezvous("env://", self.rank, self.size, timeout=MEETING_TIME))[0]
        else:
            self._file = Path(f".widefed-ranks-{self._job}").absolute()
            self._file.touch(0o600)
            store = dist.FileStore(str(self._file), self.size)
        # torchrun's server outlives a command, and still holds the addresses that its ranks had.
        command = store.add(f"{self._job}/commands of {self.rank}", 1)
        return dist.PrefixStore(f"{self._job}/{command}", store)

    def gather(self, value: T) -> list[T]:
        return self.exchange(value, None)

    def exchange(self, value: T, failure: Exception | None) -> list[T]:
        """A `gather` in which a rank may report its failure instead, which the others then raise."""
        notes: list[Any] = [None] * self.size
        with self._noticing_loss():
            dist.all_gather_object(notes, (value, failure, time.monotonic()), self._group)
        values, failures, times = zip(*notes, strict=True)
        self._now = times[0]
        for rank, theirs in enumerate(failures):
            if theirs and not failure:
                self.heard = type(theirs)(f"On rank {rank}: {theirs}" if rank else str(theirs))
                raise self.heard
        return list(values)

    def add_up(self, tensors: Sequence[Tensor]) -> None:
        if not tensors:
            return
        flat = torch.cat([tensor.flatten() for tensor in tensors])
        with self._noticing_loss():
            dist.all_reduce(flat, group=self._group)
        for tensor, total in zip(tensors, flat.split([each.numel() for each in tensors]), strict=True):
            tensor.copy_(total.view_as(tensor))

    def now(self) -> float:
        return self._now

    def leave(self, orderly: bool = False) -> None:
        """Closing the connections is what tells the others."""
        if not self._lost and hasattr(self, "_group"):
            with suppress(RuntimeError, ValueError, AssertionError):
                dist.destroy_process_group(None if self._owns_default else self._group)
            del self._group
        self._lost = True
        # A rank that is slow to exit must not remove the file in which the next command is meeting.
        if self._file and (self.leads or not orderly):
            with suppress(OSError):
                self._file.unlink()

    @contextmanager
    def _noticing_loss(self) -> Iterator[None]:
        if self._lost:
            raise RankLost(f"Rank {self.rank} has lost touch with the other ranks. Launch the job again.")
        try:
            yield
        except RuntimeError as error:
            raise RankLost(
                f"Rank {self.rank} lost touch with another rank, which was probably killed."
            ) from error


def _placed(launch: Launch, store: dist.Store) -> Launch:
    """Where the launcher does not say which ranks share a machine, their host names do."""
    if launch.local_size is not None:
        return launch
    store.set(f"host of {launch.rank}", socket.gethostname())
    hosts = [store.get(f"host of {rank}") for rank in range(launch.size)]
    neighbours = [rank for rank, host in enumerate(hosts) if host == hosts[launch.rank]]
    local_rank = neighbours.index(launch.rank) if launch.local_rank is None else launch.local_rank
    return replace(launch, local_rank=local_rank, local_size=len(neighbours))


def _gpu_for_nccl() -> tuple[object, ...] | None:
    """This rank's GPU as NCCL tells them apart, by host and PCI address, which the slices of a GPU share."""
    if not (torch.cuda.is_available() and dist.is_nccl_available()):
        return None
    gpu = torch.cuda.get_device_properties(torch.cuda.current_device())
    return socket.gethostname(), gpu.pci_domain_id, gpu.pci_bus_id, gpu.pci_device_id


def _take_own_share_of_the_machine(launch: Launch) -> None:
    if torch.cuda.is_available() and launch.local_rank is not None:
        torch.cuda.set_device(launch.local_rank % torch.cuda.device_count())
    if "OMP_NUM_THREADS" not in os.environ and launch.local_size:
        share = (os.cpu_count() or 1) // launch.local_size
        torch.set_num_threads(max(1, min(torch.get_num_threads(), share)))
    if launch.local_size == launch.size:  # Nothing outside the machine need reach the ranks' ports.
        for name in (name for _, name in socket.if_nameindex() if name in LOOPBACKS):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", name)


@functools.cache
def _join(launch: Launch) -> _Group:
    return _Group(launch)


def have_met() -> bool:
    return bool(_join.cache_info().currsize)


def launched() -> Ranks:
    """The ranks that a launcher started, which meet on the first call."""
    return _join(launch) if (launch := find_launch()) else ALONE


@contextmanager
def together() -> Iterator[Ranks]:
    """One job of all the ranks. If it fails on any, it fails on all."""
    ranks = launched()
    if not isinstance(ranks, _Group):
        yield ranks
        return
    try:
        yield ranks
        ranks.gather(None)
    except (RankLost, KeyboardInterrupt, SystemExit):
        ranks.leave()
        raise
    except Exception as error:
        if error is not ranks.heard:
            kind = InputError if isinstance(error, InputError) else RunError
            with suppress(RankLost):
                ranks.exchange(
                    None, kind(str(error) if isinstance(error, InputError | RunError) else one_line(error))
                )
        raise


def require_alone(command: str) -> None:
    if launch := find_launch():
        raise InputError(
            f"{command} does not spread over ranks, and this is one of {launch.size}. Start it as one "
            "process."
        )
