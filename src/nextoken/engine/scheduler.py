"""Which tokens of which sequences go into the next step. No tensors."""

from collections import deque

from nextoken.backends.base import PAGE
from nextoken.engine.pages import PagePool, pages_for
from nextoken.engine.sequence import Sequence
from nextoken.errors import CapacityError

MAX_RUNNING = 64
SHARED_CHUNK = 128  # prompt tokens in a step that running streams are waiting on


class Scheduler:
    """Two queues, first come first served. When pages run out, the youngest sequence goes back to wait."""

    def __init__(self, pool: PagePool, chunk: int, logit_rows: int) -> None:
        self.pool, self.chunk, self.logit_rows = pool, chunk, logit_rows
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []

    def schedule(self) -> list[tuple[Sequence, int]]:
        """Sequences and how many of their uncomputed tokens to run. Each has pages for them."""
        self.sweep()
        batch: list[tuple[Sequence, int]] = []
        streaming = any(len(sequence.tokens) > len(sequence.request.prompt) for sequence in self.running)
        budget = min(self.chunk, SHARED_CHUNK) if streaming else self.chunk
        index = 0
        while index < len(self.running) or (budget > 0 and self._admit()):
            sequence = self.running[index]
            count = len(sequence.tokens) - sequence.computed
            if count > 1 and not sequence.edits.called:  # a Python patch sees its prompt whole
                unreported = max(sequence.logits_from - sequence.computed, 0)
                count = min(count, max(budget, 0), unreported + self.logit_rows)
            if sequence.computed < sequence.taps_from:
                count = min(count, sequence.taps_from - sequence.computed)
            if not self._make_room(sequence, sequence.computed + count):
                continue
            if count:
                batch.append((sequence, count))
                budget -= count if count > 1 else 0
            index += 1
        return batch

    def advanced(self, sequence: Sequence) -> None:
        """After a step: share the pages that it filled, and free them all if it is done."""
        if sequence.done:
            self._evict(sequence)
        elif sequence.computed // PAGE > len(sequence.table.shared) and _shares(sequence):
            self.pool.publish(sequence.table, sequence.tokens, sequence.computed)

    def sweep(self) -> None:
        for sequence in [sequence for sequence in self.running if sequence.done]:
            self._evict(sequence)
        self._skip_cancelled()

    def _skip_cancelled(self) -> None:
        while self.waiting and self.waiting[0].done:
            self.waiting.popleft()

    def _admit(self) -> bool:
        self._skip_cancelled()
        if not self.waiting or len(self.running) >= MAX_RUNNING:
            return False
        sequence = self.waiting[0]
        # An observed sequence cannot be run twice, so it takes every page that it may need now.
        positions = min(sequence.limit, self.pool.size * PAGE) if sequence.observed else len(sequence.tokens)
        if _shares(sequence):
            sequence.computed = self.pool.reuse(sequence.table, sequence.tokens[: sequence.skippable])
        # A page to spare for each running sequence, so that admitting does not lead straight to preempting.
        wanted = pages_for(positions) - len(sequence.table.pages) + len(self.running)
        if self.running and wanted > self.pool.available:
            self._unload(sequence)
            return False
        self.pool.grow(sequence.table, positions)
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
        self.running.append(self.waiting.popleft())
        return True

    def _make_room(self, sequence: Sequence, positions: int) -> bool:
        """False if the sequence itself had to leave the running list."""
        while not self.pool.grow(sequence.table, positions):
            if pages_for(positions) > self.pool.size:
                sequence.error = cache_too_small(positions, self.pool)
                self._evict(sequence)
                return False
            victim = next(other for other in reversed(self.running) if other is sequence or not other.observed)
            self._evict(victim)
            self.waiting.appendleft(victim)
            if victim is sequence:
                return False
        return True

    def _evict(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self._unload(sequence)

    def _unload(self, sequence: Sequence) -> None:
        if _shares(sequence) and sequence.error is None:
            self.pool.publish(sequence.table, sequence.tokens, sequence.computed, partial=True)
        self.pool.release(sequence.table)
        sequence.computed = 0


def _shares(sequence: Sequence) -> bool:
    return sequence.request.cache and not sequence.request.patches


def cache_too_small(positions: int, pool: PagePool) -> CapacityError:
    return CapacityError(
        f"The sequence needs {positions:,} positions and the cache holds {pool.size * PAGE:,}. "
        "Raise cache_bytes, or use a shorter prompt or reply."
    )
