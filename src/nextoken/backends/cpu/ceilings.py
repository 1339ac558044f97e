"""What this machine can do at best: the limits that prefill and decoding are measured against."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from threading import Barrier
from time import perf_counter

from nextoken.backends import memory
from nextoken.backends.cpu.allocation import reserve
from nextoken.backends.cpu.isa import choose
from nextoken.backends.cpu.kernels import ceilings as kernels
from nextoken.backends.cpu.table import run_once
from nextoken.backends.cpu.threads import default_threads
from nextoken.backends.cpu.vector import LANES

READ_BYTES = 1 << 30  # far more than any processor's cache
MULTIPLICATIONS = 96 * 10**6


@dataclass(frozen=True)
class Ceilings:
    bandwidth: float  # bytes a second, read from memory
    float32: float  # operations a second; a multiply-add is two
    int8: float


def measure(threads: int | None = None) -> Ceilings:
    count, isa = threads or default_threads(), choose()
    share = min(READ_BYTES, memory.available() // 4) // count // 4096 * 4096
    data, results = reserve(share * count).reshape(count, share), reserve(4096 * count).reshape(count, 1, -1)
    together = Barrier(count)

    def best_time(work: Callable[[int], None]) -> float:
        def timed(thread: int) -> tuple[float, float]:
            together.wait()
            began = perf_counter()
            work(thread)
            return began, perf_counter()

        runs = (list(pool.map(timed, range(count))) for _ in range(3))
        return min(max(end for _, end in run) - min(start for start, _ in run) for run in runs)

    with ThreadPoolExecutor(count) as pool:
        list(pool.map(lambda row: row[::4096].fill(1), data))  # untouched pages would all be one page of zeros
        reading = best_time(lambda t: run_once(kernels.read(), isa, 1, share, results[t], data[t : t + 1]))
        results.fill(0)
        floats = best_time(lambda t: run_once(kernels.multiply(False), isa, 1, MULTIPLICATIONS, results[t]))
        integers = best_time(lambda t: run_once(kernels.multiply(True), isa, 1, MULTIPLICATIONS, results[t]))
    operations = 2 * LANES * MULTIPLICATIONS * count
    return Ceilings(share * count / reading, operations / floats, 4 * operations / integers)
