"""Spreading columns, blocks of rows or images over the cores. Arrow, NumPy and Pillow release the GIL."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

# On fewer values at a time, the threads would mostly wait for the GIL.
MIN_VALUES = 20_000
# Each thread holds an item's temporary arrays.
MAX_THREADS = 4

Item = TypeVar("Item")
Output = TypeVar("Output")


def map_in_threads(function: Callable[[Item], Output], items: Iterable[Item], values: int) -> list[Output]:
    """As a plain loop would give: the results in order, or the error of the first item that has one.

    `values` is the size of an item. It uses no more threads than PyTorch may.
    """
    threads = min(torch.get_num_threads(), MAX_THREADS)
    if threads == 1 or values < MIN_VALUES:
        return [function(item) for item in items]
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(function, items))
