"""A low-bit copy of the model for speculation. It is prepared in the background, and nothing ever waits for it.

The `q4` weights serve if the disk cache has them. Otherwise `exact` rounds a rougher copy, which takes about as long
as a hundred tokens, and so is only begun once that many have been asked for.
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

LOOK_AFTER, BUILD_AFTER = 4, 100  # steps
SMALLEST = (
    16 << 20
)  # a draft below this size saves no time: the weights of such a model come from the processor's cache


class _Exiting(Exception):
    pass


def _stop_at_exit(label: str, done: int, total: int) -> None:
    if not threading.main_thread().is_alive():
        raise _Exiting


class DraftWeights:
    def __init__(self, plan: Plan, weights: Weights, precision: str, isa: Isa, threads: int) -> None:
        self.store: Store | None = None
        self._plan, self._weights, self._isa, self._threads = plan, weights, isa, threads
        self._rough_pays = precision == "exact"
        self._steps, self._best = 0, False
        self._worker: threading.Thread | None = None

    def want(self) -> None:
        """Count a step that could have used a draft."""
        self._steps += 1
        if self.store is None and self._steps in (LOOK_AFTER, BUILD_AFTER) and self._fits(SMALLEST):
            self._join()
            self._worker = threading.Thread(
                target=self._find, args=(self._steps == BUILD_AFTER,), name="nextoken draft"
            )
            self._worker.start()

    def prepare_best(self) -> None:
        self._join()
        if not self._best and self._fits(0):
            self.store, self._best = prepare_store(self._plan, self._weights, "q4", self._isa, self._threads), True

    def _join(self) -> None:
        if self._worker:
            self._worker.join()

    def _fits(self, least: int) -> bool:
        size = packed_bytes(self._plan, choose_formats(self._plan, self._weights, "draft"))
        return least <= size < memory.available() // 2

    def _find(self, build: bool) -> None:
        def prepare(precision: str, cached_only: bool) -> Store | None:
            arguments = self._plan, self._weights, precision, self._isa, 1, _stop_at_exit
            return prepare_store(*arguments, cached_only=True) if cached_only else prepare_store(*arguments)

        with suppress(NextokenError, MemoryError, _Exiting):  # without a draft, replies are the same and only slower
            self.store = self.store or prepare("q4", cached_only=True)
            if self.store is None and self._rough_pays:
                self.store = prepare("draft", cached_only=not build)
