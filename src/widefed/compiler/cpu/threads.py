"""Sharing jobs among PyTorch's own threads. Others would compete with those, which spin while idle."""

import ctypes
import itertools
from collections.abc import Callable, Iterator, Sequence

import torch

# Part of PyTorch's stable C interface. Inside it, PyTorch's operations keep to the thread that calls them.
parallel_for = ctypes.CDLL(torch._C.__file__).torch_parallel_for
parallel_for.argtypes = [*[ctypes.c_int64] * 3, ctypes.c_void_p, ctypes.c_void_p]
Function = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)

# It takes its thread's number, or None if it has all the threads. It yields where it may be stopped.
Job = Callable[[int | None], Iterator[None]]


def run_jobs(jobs: Sequence[tuple[int, Job]]) -> None:
    """Each thread takes the longest job that is left whenever it is free. A job comes with its effort.

    Among equals it prefers its own part of the list. PyTorch divides a copy into the slots in the same way,
    so those clients' weights are already in that core's cache.
    """
    threads = min(torch.get_num_threads(), len(jobs))
    if 2 * len(jobs) <= torch.get_num_threads() or threads <= 1:
        for _ in itertools.chain.from_iterable(job(None) for _, job in jobs):
            pass
        return
    waiting, errors = dict(enumerate(jobs)), list[BaseException]()

    def work(thread: int, _stop: int, _context: object) -> None:
        try:
            first = thread * len(jobs) // threads
            order = sorted(range(len(jobs)), key=lambda at: (-jobs[at][0], (at - first) % len(jobs)))
            taken = filter(None, (waiting.pop(at, None) for at in order))
            for _ in itertools.chain.from_iterable(job(thread) for _, job in taken):
                if errors:
                    return
        except BaseException as error:  # It cannot pass through PyTorch, and may be an interrupt.
            errors.append(error)

    parallel_for(0, threads, 1, Function(work), None)
    if errors:
        raise errors[0]
