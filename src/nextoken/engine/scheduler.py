"""Which tokens of which sequences go into the next step. No tensors."""

from collections import deque

from nextoken.engine.pages import PagePool, PageTable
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
        self._cancellations = False  # since the last sweep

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
                count = self.pool.stride(sequence.table, sequence.computed, count)
            if sequence.computed < sequence.taps_from:
                count = min(count, sequence.taps_from - sequence.computed)
            if not self._make_room(sequence, sequence.computed + count):
                budget = 0  # admit nobody, least of all the sequence that has just left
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
        else:
            self.pool.advance(sequence.table, sequence.tokens, sequence.computed)

    def preempt(self, sequence: Sequence) -> None:
        """Send it to the head of the queue. What it has computed stays in the cache for as long as there is room."""
        self._evict(sequence)
        self.waiting.appendleft(sequence)

    def cancel(self, sequence: Sequence) -> None:
        """Any thread may call this. The next sweep takes the sequence out of its queue."""
        sequence.cancelled = True
        self._cancellations = True

    def sweep(self) -> None:
        for sequence in [sequence for sequence in self.running if sequence.done]:
            self._evict(sequence)
        self._drop_cancelled()

    def _drop_cancelled(self) -> None:
        if self._cancellations:
            self._cancellations = False
            for sequence in self.waiting.copy():  # other threads may be adding to it
                if sequence.done:
                    self.waiting.remove(sequence)

    def _admit(self) -> bool:
        if not self.waiting or len(self.running) >= MAX_RUNNING:
            return False
        sequence = self.waiting[0]
        # An observed sequence cannot be run twice, so it takes every page that it may need now.
        positions = sequence.limit if sequence.observed else len(sequence.tokens)
        positions = min(positions, self.pool.capacity(sequence.observed))
        public = sequence.request.cache and not sequence.request.patches
        table = PageTable(public, whole=sequence.observed)
        reusable = sequence.tokens[: sequence.skippable] if public else []
        # A page to spare for each running sequence, so that admitting does not lead straight to preempting.
        reused = self.pool.open(table, reusable, positions, spare=len(self.running))
        if reused is None:
            return False
        sequence.table, sequence.computed = table, reused
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
        self.running.append(self.waiting.popleft())
        return True

    def _make_room(self, sequence: Sequence, positions: int) -> bool:
        """False if the sequence itself had to leave the running list."""
        while not self.pool.grow(sequence.table, positions):
            if positions > (capacity := self.pool.capacity(sequence.observed)):
                sequence.error = cache_too_small(positions, capacity)
                self._evict(sequence)
                return False
            victim = next(other for other in reversed(self.running) if other is sequence or not other.observed)
            self.preempt(victim)
            if victim is sequence:
                return False
        return True

    def _evict(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self.pool.close(sequence.table, sequence.tokens, 0 if sequence.error else sequence.computed)
        sequence.computed = 0


def cache_too_small(positions: int, capacity: int) -> CapacityError:
    return CapacityError(
        f"The sequence needs {positions:,} positions and the cache holds {capacity:,}. "
        "Raise cache_bytes, or use a shorter prompt or reply."
    )
