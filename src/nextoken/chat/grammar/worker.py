"""A child process that runs llguidance, under a budget of time and memory.

llguidance's own limits miss some of its loops and recursion, and native code cannot be interrupted. A process can be
killed, and a crash ends only that process.
"""

import os
import subprocess
import sys
import threading
import time
import weakref
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

import psutil

from nextoken.errors import CapacityError

MEMORY_BYTES = 1 << 30  # beyond what the vocabulary takes
TICK = 0.02  # seconds between looks at a worker that is in use
IDLE_SHARE = 0.02  # of the time that a call waits is charged in any case, so that a suspended worker is given up

# Set by a caller that may stop wanting the answer, as the server does when a client leaves.
abandoned: ContextVar[threading.Event | None] = ContextVar("abandoned", default=None)


class StoppedError(Exception):
    """The worker has crashed or run out of memory."""


class OutOfTimeError(Exception):
    """A call has used up its processor time."""


class AbandonedError(Exception):
    """Nobody wants the answer any more."""


def check_wanted() -> None:
    if (event := abandoned.get()) and event.is_set():
        raise AbandonedError


class Worker:
    """One call at a time. A call that does not return its answer, for any reason, ends the process."""

    def __init__(self, vocabulary: tuple[str, list[bytes], list[int]]) -> None:
        from nextoken.chat.grammar import process

        self._protocol = process
        try:
            self._child = child = subprocess.Popen(
                [sys.executable, "-P", process.__file__, str(os.getpid())],
                bufsize=0,  # so that a forked copy of a pipe has nothing to flush
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
                start_new_session=True,  # this and the flag keep a terminal's Ctrl-C from reaching it
                creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
            )
            self._end = weakref.finalize(self, _end, child, os.getpid())
            # On Windows the child of a virtual environment is only a launcher, so the worker tells its own id.
            self._watchdog = _Watchdog(psutil.Process(self._exchange(vocabulary)))
        except (OSError, EOFError, psutil.Error) as error:
            raise CapacityError(
                f"Grammars run in a child process, and {sys.executable} did not start one ({error!r}). "
                "Check the free memory, and the limit on processes."
            ) from None
        weakref.finalize(self, self._watchdog.close)

    @property
    def alive(self) -> bool:
        return self._end.alive and self._watchdog.verdict is None and self._child.poll() is None

    def call(self, method: str, arguments: tuple[Any, ...], dropped: list[int], seconds: float) -> tuple[Any, float]:
        """What a method of `Matchers` returns, and the processor time that it took."""
        try:
            self._watchdog.begin(seconds)
            answer, spent = self._exchange((method, arguments, dropped))
        except (OSError, EOFError):
            raise self._watchdog.verdict or StoppedError("it overruns the grammar compiler's stack or memory") from None
        finally:
            self._watchdog.call = None
        return answer, spent

    def _exchange(self, message: Any) -> Any:
        assert self._child.stdin
        assert self._child.stdout
        try:
            self._protocol.send(self._child.stdin, message)
            return self._protocol.receive(self._child.stdout)
        except BaseException:  # after Ctrl-C, the next call would get this one's answer
            self._end()
            raise


def _end(child: "subprocess.Popen[bytes]", parent: int) -> None:
    if os.getpid() == parent:
        with child:
            child.kill()


class _Watchdog:
    """A thread that kills a worker that is over its budget, and says why in `verdict`."""

    def __init__(self, process: psutil.Process) -> None:
        self.call: tuple[float, threading.Event | None] | None = None  # its seconds, and whether it is abandoned
        self.verdict: Exception | None = None
        self._process, self._most_memory = process, process.memory_info().rss + MEMORY_BYTES
        self._used, self._closed, self._owner = threading.Event(), False, os.getpid()
        threading.Thread(target=self._watch, name="nextoken-grammar-watchdog", daemon=True).start()

    def begin(self, seconds: float) -> None:
        self.call = (seconds, abandoned.get())
        self._used.set()

    def close(self) -> None:
        if os.getpid() == self._owner:
            self._closed = True
            self._used.set()

    def _watch(self) -> None:
        with suppress(psutil.Error):  # it has ended by itself
            while not self._closed and self.verdict is None:
                self._used.wait()
                time.sleep(TICK)
                self._used.clear()
                self.verdict = self._follow()
            if self.verdict:
                self._process.kill()

    def _follow(self) -> Exception | None:
        """Watch the call under way, if there is one, to its end."""
        call, began, ticks = self.call, self._seconds(), 0
        while self._process.memory_info().rss <= self._most_memory:
            spent = max(self._seconds() - began, ticks * TICK * IDLE_SHARE)
            if call is None or self.call is not call:
                return None
            seconds, left = call
            if spent > seconds:
                return OutOfTimeError()
            if left and left.is_set() and spent > 5 * TICK:  # a short call costs less than a new worker
                return AbandonedError()
            time.sleep(TICK)
            ticks += 1
        return StoppedError(f"it needs more than the limit of {MEMORY_BYTES >> 20:,} MiB of memory")

    def _seconds(self) -> float:
        times = self._process.cpu_times()
        return times.user + times.system
