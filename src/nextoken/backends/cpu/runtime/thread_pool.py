"""The thread pool. Its workers are Python threads that run the native dispatch loop, without the GIL."""

import ctypes
import math
import os
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress

import numpy as np

from nextoken.arrays import Array
from nextoken.backends.cpu.kernels import dispatch
from nextoken.backends.cpu.kernels.isa import Isa
from nextoken.backends.cpu.kernels.jit import Kernel, address
from nextoken.errors import OptionError
from nextoken.system import cgroups
from nextoken.system.allocation import reserve

MAX_THREADS = 256

_DispatchLoop = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)


def default_threads() -> int:
    """One for each physical core that affinity and the container's quota allow, but for a Mac's efficiency cores."""
    count = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    if count > 2:
        import psutil

        count = min(count, psutil.cpu_count(logical=False) or count)
    if sys.platform == "darwin":
        count = min(count, _performance_cores() or count)
    for text in cgroups.read("cpu", "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"):
        with suppress(ValueError):  # "max"
            quota, period = map(int, text.split())
            count = min(count, math.ceil(quota / period)) if quota > 0 else count
    return min(count, MAX_THREADS)


def _performance_cores() -> int:
    """Apple silicon has up to three levels of core, and not every chip's last is "Efficiency". 0 if none is listed."""

    def number(name: str) -> int:
        return int.from_bytes(_sysctl(name), sys.byteorder)

    levels = [f"hw.perflevel{level}" for level in range(number("hw.nperflevels"))]
    return sum(number(f"{level}.physicalcpu") for level in levels if _sysctl(f"{level}.name") != b"Efficiency\0")


def _sysctl(name: str) -> bytes:
    """Empty if macOS has no such value."""
    value = ctypes.create_string_buffer(64)
    size = ctypes.c_size_t(len(value))
    failed = ctypes.CDLL(None).sysctlbyname(name.encode(), value, ctypes.pointer(size), None, ctypes.c_size_t(0))
    return b"" if failed else value.raw[: size.value]


def _back_off_functions() -> dict[str, int]:
    if sys.platform == "win32":
        system = ctypes.windll.kernel32
        # Sleep(0) only gives up the time slice. Any more lasts until the clock's next tick, up to 15.6 ms away.
        functions, sleep_time = (system.SwitchToThread, system.Sleep), 0
    else:
        system = ctypes.CDLL(None)
        functions, sleep_time = (system.sched_yield, system.usleep), 50
    yield_thread, sleep = (ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions)
    return {"yield": yield_thread, "sleep": sleep, "sleep_time": sleep_time}


class _Worker:
    def __init__(self, loop: Callable[[int, int], None], control: Array, index: int) -> None:
        self.wanted, self._alive = threading.Event(), True
        self.chores: deque[Callable[[], None]] = deque()
        threading.Thread(target=self._serve, args=(loop, control, index), name="nextoken worker", daemon=True).start()

    def _serve(self, loop: Callable[[int, int], None], control: Array, index: int) -> None:
        while self.wanted.wait() and self._alive:
            self.wanted.clear()
            loop(control.ctypes.data, index)
            if not self._alive:
                return
            while self.chores and not self.wanted.is_set():
                self.chores.popleft()()

    def stop(self) -> None:
        self._alive = False
        self.wanted.set()


class ThreadPool:
    """The calling thread, and `threads − 1` workers that sleep when there has been no step for a moment."""

    def __init__(self, threads: int, isa: Isa) -> None:
        if threads > MAX_THREADS:
            raise OptionError(f"threads is {threads}; the limit is {MAX_THREADS}.", "threads")
        self.threads = threads
        self._loop = _DispatchLoop(address(Kernel(dispatch.dispatch), isa))
        self._process = 0
        self._lender: ThreadPool | None = None

    def borrow(self, other: "ThreadPool") -> None:
        """Run on the workers of a pool of the same size. One thread at a time may then run either."""
        self._lender = None if other is self else other

    def when_idle(self, chores: Iterable[Callable[[], None]]) -> None:
        """After a step: short tasks for a worker, once no step comes. With one thread they are dropped."""
        if self._lender:
            self._lender.when_idle(chores)
        elif self._process == os.getpid() and self._workers:
            self._workers[0].chores.extend(chores)

    def _start(self) -> None:
        """Also after a fork, which leaves the workers behind."""
        control = reserve(dispatch.control_bytes(self.threads)).view(np.int64)
        self._address, self._words = control.ctypes.data, control.data
        self._set(threads=self.threads, **_back_off_functions())
        self._workers = [_Worker(self._loop, control, index) for index in range(1, self.threads)]
        for worker in self._workers:
            weakref.finalize(self, worker.stop)
        self._process = os.getpid()  # last, so that an interrupted start is made again

    def _set(self, **settings: int) -> None:
        for name, value in settings.items():
            self._words[dispatch.SETTINGS.index(name)] = value

    def run(self, table: int, first_job: int, stop_job: int, counts: int) -> None:
        """Run jobs of the table at address `table`. `counts` is the address of each domain's number of rows."""
        if self._lender:
            self._lender.run(table, first_job, stop_job, counts)
            return
        if self._process != os.getpid():
            self._start()
        for worker in self._workers:
            # Even one that seems awake: it may have left the loop, and be waiting for the GIL before it sleeps.
            if not worker.wanted.is_set():
                worker.wanted.set()
        words = self._words
        words[0], words[1], words[2], words[3] = table, first_job, stop_job, counts
        self._loop(self._address, 0)
