"""Threads take turns to drive the engine's step. A turn that Ctrl-C or a fork cuts short is recovered from."""

import os
import sys
import threading
from collections.abc import Callable
from weakref import WeakSet

from nextoken.engine.kv.pages import PagePool, PageTable
from nextoken.engine.scheduler import Scheduler
from nextoken.engine.sequence import Sequence
from nextoken.errors import NextokenError


class Turns:
    """Lets one thread at a time use the scheduler, and with it the back end."""

    def __init__(self, scheduler: Scheduler, empty_pool: Callable[[], PagePool]) -> None:
        self.scheduler, self._empty_pool = scheduler, empty_pool
        self.updating: Sequence | None = None  # the one whose results are being taken in; it cannot be run again
        self._driver: int | None = None  # the thread that is inside a step
        self._live: dict[Sequence, int] = {}  # each unfinished sequence, and the thread that submitted it
        self._make_lock()
        _instances.add(self)

    def _make_lock(self) -> None:
        self._lock = threading.RLock()  # taken directly: a Condition's `with` is Python code, which Ctrl-C can break
        self._turn = threading.Condition(self._lock)

    def enqueue(self, sequence: Sequence) -> None:
        with self._lock:
            self._live[sequence] = threading.get_ident()
            self.scheduler.waiting.append(sequence)

    def cancel(self, sequence: Sequence) -> None:
        self.scheduler.cancel(sequence)
        with self._lock:
            if self._driver is None and not self._endangers_others():
                try:
                    self._driver = threading.get_ident()  # a collected stream may cancel from inside the sweep
                    self._end_turn()
                except BaseException as error:
                    self._abandon(error)
                    raise

    def take(self, run: Callable[[list[tuple[Sequence, int]]], None]) -> None:
        """Schedule a batch and `run` it, or wait while another thread does."""
        if self._driver == threading.get_ident():
            raise NextokenError("A patch cannot run the model that it is patching; compute what it needs beforehand.")
        try:
            with self._lock:
                if self._driver is not None:
                    self._turn.wait()
                    return
                if not (delegate := self._endangers_others()):
                    self._driver = threading.get_ident()
                    batch = self.scheduler.schedule()
            if delegate:
                _on_another_thread(lambda: self.take(run))
                return
            run(batch)
            self._end_turn()
        except BaseException as error:  # Ctrl-C can come at any point, also while the turn is being taken or ended
            self._abandon(error)
            raise

    def _endangers_others(self) -> bool:
        """Signals interrupt only the main thread, so it must not be the one that runs other threads' sequences."""
        main = threading.main_thread().ident
        return threading.get_ident() == main and not {main}.issuperset(self._live.values())

    def _end_turn(self) -> None:
        with self._lock:
            self.scheduler.sweep()
            for sequence in [sequence for sequence in self._live if sequence.done]:
                del self._live[sequence]
            self._turn.notify_all()
            self._driver = None

    def _abandon(self, cause: BaseException) -> None:
        if self._driver == threading.get_ident():
            self._recover(retry=not isinstance(cause, Exception))  # a fault, unlike an interrupt, would come again

    def _recover(self, retry: bool) -> None:
        """A step was left half done. The cache starts anew, and each sequence that can be run again is queued again."""
        with self._lock:
            self.scheduler.running, self.scheduler.pool = [], self._empty_pool()
            self.scheduler.waiting.clear()
            for sequence in [sequence for sequence in self._live if not sequence.done]:
                begun = sequence.cached_tokens is not None
                if sequence is self.updating or (begun and (sequence.observed or not retry)):
                    sequence.error = NextokenError("The step that this sequence shared was interrupted; run it again.")
                else:
                    sequence.table, sequence.computed = PageTable(), 0
                    self.scheduler.waiting.append(sequence)
            self.updating = None
            self._end_turn()

    def _after_fork(self) -> None:
        """Only the forking thread is in the child. The others' work ends, and a step of theirs is left half done."""
        me, interrupted = threading.get_ident(), self._driver is not None
        if self._driver != me:
            self._make_lock()
            for sequence in [sequence for sequence, thread in self._live.items() if thread != me]:
                self.scheduler.cancel(sequence)
            if interrupted:
                self._recover(retry=True)


_instances: WeakSet[Turns] = WeakSet()


def _after_fork() -> None:
    for turns in _instances:
        turns._after_fork()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_after_fork)


def _on_another_thread(work: Callable[[], None]) -> None:
    """Wait for it. If this thread is interrupted, the work still runs to its end."""
    failures: list[BaseException] = []

    def run() -> None:
        try:
            work()
        except BaseException as error:
            failures.append(error)

    (thread := threading.Thread(target=run, name="nextoken step", daemon=True)).start()
    thread.join()
    if failures:
        raise failures.pop()
