"""A 5-bit copy of an `exact` model, for speculation. It is prepared in the background, and no step waits for it.

Rounding it takes about as long as a hundred tokens, so that is only begun once as many have been asked for. A copy that
is in the disk cache is fetched at once.
"""

import threading
from contextlib import suppress

from nextoken.backends import memory
from nextoken.backends.cpu.formats import choose_formats
from nextoken.backends.cpu.isa import Isa
from nextoken.backends.cpu.preparation import prepare_store
from nextoken.backends.cpu.store import Store, packed_bytes
from nextoken.errors import NextokenError
from nextoken.plan import Plan
from nextoken.weights import Weights

FETCH_AFTER, MAKE_AFTER = 4, 100  # steps
SMALLEST = 16 << 20  # bytes; a smaller draft saves nothing, as its model runs from the processor's cache


class _ExitingError(Exception):
    pass


def _stop_at_exit(label: str, done: int, total: int) -> None:
    if not threading.main_thread().is_alive():
        raise _ExitingError


class DraftWeights:
    def __init__(self, plan: Plan, weights: Weights, isa: Isa) -> None:
        self.store: Store | None = None
        self._plan, self._weights, self._isa = plan, weights, isa
        self._steps = 0
        self._worker: threading.Thread | None = None

    def want(self) -> None:
        """Count a step that could have used a draft."""
        if self.store or (self._worker and self._worker.is_alive()):
            return
        self._steps += 1
        if self._steps in (FETCH_AFTER, MAKE_AFTER) and self._fits(SMALLEST):
            make = self._steps == MAKE_AFTER
            self._worker = threading.Thread(target=self._find, args=(make,), name="nextoken draft")
            self._worker.start()

    def prepare(self, threads: int) -> None:
        """Have it ready now."""
        if self._worker:
            self._worker.join()
        if self.store is None and self._fits(0):
            self.store = prepare_store(self._plan, self._weights, "draft", self._isa, threads)

    def _fits(self, least: int) -> bool:
        size = packed_bytes(self._plan, choose_formats(self._plan, self._weights, "draft"))
        return least <= size < memory.available() // 2

    def _find(self, make: bool) -> None:
        arguments = self._plan, self._weights, "draft", self._isa, 1, _stop_at_exit
        with suppress(NextokenError, MemoryError, _ExitingError):  # without a draft, replies are the same but slower
            self.store = prepare_store(*arguments) if make else prepare_store(*arguments, cached_only=True)
