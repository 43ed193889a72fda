"""The processes that share one job, over torch.distributed."""

import atexit
import ctypes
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

RENDEZVOUS_TIMEOUT = timedelta(minutes=5)
# It is long because a rank that has done its share of a sweep waits for the rest. A death is noticed at once.
COLLECTIVE_TIMEOUT = timedelta(days=7)
# The name of the loopback interface on Linux, and on macOS.
LOOPBACKS = {"lo", "lo0"}

T = TypeVar("T")


class Ranks:
    """The ranks of a job, here a single process. All ranks must make the same calls in the same order."""

    rank, size = 0, 1

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Every rank's value, in rank order. Tensors in it should be on the CPU."""
        return [value]

    def all_reduce(self, tensors: Sequence[Tensor]) -> None:
        """Replace these tensors, which share a type and a device, by their sums over the ranks.

        It must directly follow a `gather`, because only a `gather` reports another rank's failure.
        """

    def now(self) -> float:
        """A time on which all ranks agree: rank 0's, as of the last `gather`."""
        return time.monotonic()

    def require_same(self, **facts: object) -> None:
        first, *others = self.gather(facts)
        for rank, theirs in enumerate(others, 1):
            if differing := [name.replace("_", " ") for name in first if theirs.get(name) != first[name]]:
                raise InputError(
                    f"Ranks 0 and {rank} were given different {differing[0]}. The ranks share one job, so "
                    "all need the same command, files and seeds."
                )


ALONE = Ranks()


class _ProcessGroup(Ranks):
    def __init__(self, launch: Launch) -> None:
        self.rank, self.size = launch.rank, launch.size
        self.shared_failure: BaseException | None = None  # The last one that all ranks know of.
        self._now = 0.0
        self._group: Any = None
        self._file: Path | None = None
        self._owns_default = not dist.is_initialized()
        atexit.register(self.leave, orderly=True)
        try:
            store = self._store(launch) if self._owns_default else None
            _take_own_share_of_the_machine(_with_local_rank(launch, store) if store else launch)
            if store:
                dist.init_process_group(
                    "gloo", store=store, rank=self.rank, world_size=self.size, timeout=RENDEZVOUS_TIMEOUT
                )
            self._group = dist.new_group(backend="gloo", timeout=COLLECTIVE_TIMEOUT)
            # NCCL refuses ranks that share a GPU. gloo sums their tensors through the host's memory.
            gpus = self.gather(_gpu_for_nccl())
            if all(gpus) and len(set(gpus)) == self.size:
                dist.destroy_process_group(self._group)
                self._group = dist.new_group(backend="cpu:gloo,cuda:nccl", timeout=COLLECTIVE_TIMEOUT)
        except (RuntimeError, ValueError, OSError) as error:
            self.leave()
            raise RankLost(
                f"Rank {self.rank} could not connect to the other ranks ({one_line(error)}). Start them all "
                "in one shared folder that they can write to, or set MASTER_ADDR and MASTER_PORT."
            ) from error

    def _store(self, launch: Launch) -> dist.Store:
        """torchrun names a server. Otherwise the store is a file, which needs no address or port."""
        job = hashlib.sha256(launch.job.encode()).hexdigest()[:16]
        if "MASTER_ADDR" in os.environ:
            store = next(dist.rendezvous("env://", self.rank, self.size, timeout=RENDEZVOUS_TIMEOUT))[0]
        else:
            self._file = Path(f".widefed-ranks-{job}").absolute()
            self._file.touch(0o600)
            store = dist.FileStore(str(self._file), self.size)
            # Its destructor must never run: it writes, and so can bring back the file that `leave` removes.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(store))
        # torchrun's server outlives a command, and still holds the addresses that its ranks had.
        command = store.add(f"{job}/commands of {self.rank}", 1)
        return dist.PrefixStore(f"{job}/{command}", store)

    def gather(self, value: T, failure: Exception | None = None) -> list[T]:
        """A rank may report its failure in place of a value, and the others then raise it."""
        messages: list[Any] = [None] * self.size
        with self._raising_rank_lost():
            dist.all_gather_object(messages, (value, failure, time.monotonic()), self._group)
        values, failures, times = zip(*messages, strict=True)
        self._now = times[0]
        for rank, theirs in enumerate(failures):
            if theirs and not failure:
                self.shared_failure = type(theirs)(f"On rank {rank}: {theirs}" if rank else str(theirs))
                raise self.shared_failure
        return list(values)

    def all_reduce(self, tensors: Sequence[Tensor]) -> None:
        if not tensors:
            return
        flat = torch.cat([tensor.flatten() for tensor in tensors])
        with self._raising_rank_lost():
            dist.all_reduce(flat, group=self._group)
        for tensor, total in zip(tensors, flat.split([each.numel() for each in tensors]), strict=True):
            tensor.copy_(total.view_as(tensor))

    def now(self) -> float:
        return self._now

    def leave(self, orderly: bool = False) -> None:
        """Close the connections, which is how the other ranks learn that this one has stopped."""
        if self._group is not None:
            with suppress(RuntimeError, ValueError, AssertionError):
                dist.destroy_process_group(None if self._owns_default else self._group)
            self._group = None
        # A rank that is slow to exit must not remove the file through which the next command connects.
        if self._file and (self.is_main or not orderly):
            with suppress(OSError):
                self._file.unlink()

    @contextmanager
    def _raising_rank_lost(self) -> Iterator[None]:
        if self._group is None:
            raise RankLost(f"Rank {self.rank} is disconnected from the other ranks. Launch the job again.")
        try:
            yield
        except RuntimeError as error:
            raise RankLost(
                f"Rank {self.rank} lost its connection to another rank, which was probably killed."
            ) from error


def _with_local_rank(launch: Launch, store: dist.Store) -> Launch:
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
        for name in LOOPBACKS & {name for _, name in socket.if_nameindex()}:
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", name)


@functools.cache
def _join(launch: Launch) -> _ProcessGroup:
    return _ProcessGroup(launch)


def is_connected() -> bool:
    return bool(_join.cache_info().currsize)


def launched() -> Ranks:
    """The ranks that a launcher started, which connect to each other on the first call."""
    return _join(launch) if (launch := find_launch()) else ALONE


@contextmanager
def shared_job() -> Iterator[Ranks]:
    """One job of all the ranks. If it fails on any, it fails on all."""
    ranks = launched()
    if not isinstance(ranks, _ProcessGroup):
        yield ranks
        return
    try:
        yield ranks
        ranks.gather(None)
    except (RankLost, KeyboardInterrupt, SystemExit):
        ranks.leave()
        raise
    except Exception as error:
        if error is not ranks.shared_failure:
            message = str(error) if isinstance(error, InputError | RunError) else one_line(error)
            with suppress(RankLost):
                ranks.gather(
                    None, InputError(message) if isinstance(error, InputError) else RunError(message)
                )
        raise


def require_alone(command: str) -> None:
    if launch := find_launch():
        raise InputError(f"{command} cannot run on {launch.size} ranks. Start it as one process.")
