"""Measure this machine's roofline: the memory bandwidth that bounds decode and the arithmetic that bounds prefill."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from threading import Barrier
from time import perf_counter

from nextoken.arrays import Array
from nextoken.backends.cpu.kernels import roofline as kernels
from nextoken.backends.cpu.kernels.isa import choose
from nextoken.backends.cpu.kernels.jit import Kernel, run_once
from nextoken.backends.cpu.kernels.vector import LANES
from nextoken.backends.cpu.runtime.thread_pool import default_threads
from nextoken.system import memory
from nextoken.system.allocation import reserve

READ_BYTES = 1 << 30  # far more than any processor's cache
MULTIPLICATIONS = 96 * 10**6
OPERANDS = {"exact": ("float32", 1), "bf16": ("bfloat16", 2)}  # and how many fill a lane; other precisions have int8


@dataclass(frozen=True)
class Roofline:
    bandwidth: float  # bytes a second, read from memory
    arithmetic: float  # operations a second; a multiply-add is two


class RooflineBenchmark:
    """Keeps its buffer between measurements: in a virtual machine, freeing so much slows whatever is timed next."""

    def __init__(self, threads: int | None = None) -> None:
        self._threads, self._isa = threads or default_threads(), choose()
        share = min(READ_BYTES, memory.available() // 4) // self._threads // 4096 * 4096
        self._data = reserve(share * self._threads).reshape(self._threads, 1, share)
        self._data[..., ::4096] = 1  # untouched pages would all be one page of zeros

    def measure(self, precision: str) -> Roofline:
        precision = "exact" if precision == "bf16" and not self._isa.bfloat16 else precision
        operands, to_a_lane = OPERANDS.get(precision, ("int8", 4))
        reading = self._best_time(kernels.read(), self._data.shape[-1])
        multiplying = self._best_time(kernels.multiply(operands), MULTIPLICATIONS)
        operations = 2 * to_a_lane * LANES * MULTIPLICATIONS * self._threads
        return Roofline(self._data.nbytes / reading, operations / multiplying)

    def _best_time(self, kernel: Kernel, columns: int) -> float:
        together = Barrier(self._threads)

        def timed(data: Array) -> tuple[float, float]:
            results = reserve(4096).reshape(1, -1)
            together.wait()
            began = perf_counter()
            run_once(kernel, self._isa, 1, columns, results, data)
            return began, perf_counter()

        with ThreadPoolExecutor(self._threads) as pool:
            runs = [list(pool.map(timed, self._data)) for _ in range(3)]
        return min(max(end for _, end in run) - min(start for start, _ in run) for run in runs)
