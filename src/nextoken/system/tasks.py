"""Sharing the work of preparing weights among threads."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Result = TypeVar("Result")


def run_tasks(tasks: Iterable[Callable[[], Result]], threads: int, tick: Callable[[int], None]) -> list[Result]:
    """`tick` hears how many are done. An exception from it drops those not yet begun."""
    results = []
    pool = ThreadPoolExecutor(threads) if threads > 1 else None  # a pool would finish its queue at exit
    try:
        for result in (pool.map if pool else map)(lambda task: task(), tasks):
            results.append(result)
            tick(len(results))
    finally:
        if pool:
            pool.shutdown(cancel_futures=True)
    return results
