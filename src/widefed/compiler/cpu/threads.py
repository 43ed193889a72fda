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


def run_jobs(with_efforts: Sequence[tuple[int, Job]]) -> None:
    """Each thread takes the longest job that is left whenever it is free."""
    jobs = [job for _, job in sorted(with_efforts, key=lambda pair: -pair[0])]
    threads = min(torch.get_num_threads(), len(jobs))
    if 2 * len(jobs) <= torch.get_num_threads() or threads <= 1:
        for _ in itertools.chain.from_iterable(job(None) for job in jobs):
            pass
        return
    waiting, errors = iter(jobs), list[BaseException]()

    def work(thread: int, _stop: int, _context: object) -> None:
        try:
            for _ in itertools.chain.from_iterable(job(thread) for job in waiting):
                if errors:
                    return
        except BaseException as error:  # It cannot pass through PyTorch, and may be an interrupt.
            errors.append(error)

    parallel_for(0, threads, 1, Function(work), None)
    if errors:
        raise errors[0]
