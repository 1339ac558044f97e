"""Continuous batching: which tokens of which sequences go into the next step, with chunked prefill and preemption."""

from collections import Counter, deque

from nextoken.backends.cache import PAGE
from nextoken.engine.kv.pages import PagePool, PageTable
from nextoken.engine.request import Caller
from nextoken.engine.sequence import Sequence
from nextoken.errors import CapacityError

MAX_RUNNING = 64
MAX_OBSERVED = 56  # of one caller's sequences: they cannot be preempted, so they leave some slots for others
SHARED_CHUNK = 128  # prompt tokens in a step that running streams are waiting on


class Scheduler:
    """Two queues. The caller with the fewest running sequences is served first, and the one with the most gives way."""

    def __init__(self, pool: PagePool, chunk: int, logit_rows: int) -> None:
        self.pool, self.chunk, self.logit_rows = pool, chunk, logit_rows
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self._overtaker: Sequence | None = None  # the last to pass one that was waiting for memory
        self._cancellations = False  # since the last sweep

    def schedule(self) -> list[tuple[Sequence, int]]:
        """Sequences and how many of their uncomputed tokens to run. Each has pages for them."""
        self.sweep()
        streaming = any(len(sequence.tokens) > len(sequence.request.prompt) for sequence in self.running)
        budget = min(self.chunk, SHARED_CHUNK) if streaming else self.chunk
        while self.waiting and self._admit_next(budget):
            pass
        batch = self._share(budget)
        for sequence, count in batch.items():
            if sequence in self.running:
                self._make_room(sequence, sequence.computed + count)
        return [(sequence, count) for sequence, count in batch.items() if count and sequence in self.running]

    def advanced(self, sequence: Sequence) -> None:
        """After a step: share the pages that it filled, and free them all if it is done."""
        if sequence.done:
            self._evict(sequence)
        else:
            self.pool.advance(sequence.table, sequence.tokens, sequence.computed)

    def preempt(self, sequence: Sequence) -> None:
        """Send it to the head of the queue. What it has computed stays in the cache for as long as there is room."""
        sequence.reached = max(sequence.reached, sequence.computed)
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

    def _wanted(self, sequence: Sequence, most: int) -> int:
        """How many tokens it would run in this step, if it could have `most` of the budget."""
        count = _unread(sequence)
        if count > 1 and not sequence.edits.whole:
            unreported = max(sequence.logits_from - sequence.computed, 0)
            count = min(count, max(most, 0), unreported + self.logit_rows)
            count = self.pool.stride(sequence.table, sequence.computed, count)
        if sequence.computed < sequence.taps_from:
            count = min(count, sequence.taps_from - sequence.computed)
        return count

    def _reading(self) -> list[Sequence]:
        return [sequence for sequence in self.running if _unread(sequence) > 1]

    def _share(self, budget: int) -> dict[Sequence, int]:
        """A token for each stream. Prompts share the budget shortest first, but the oldest is sure of half.

        A stream whose grammar has been slow sits out, if another sequence can run.
        """
        counts, reading = dict.fromkeys(self.running, 1), self._reading()
        kept = {sequence: self._wanted(sequence, budget // 2) for sequence in reading[:1]}
        budget -= sum(kept.values())
        for sequence in sorted(reading, key=_unread):
            budget += kept.get(sequence, 0)
            counts[sequence] = self._wanted(sequence, budget)
            budget -= counts[sequence]
        resting = [sequence for sequence in self.running if sequence.resting and sequence not in reading]
        return counts | dict.fromkeys(resting, 0) if len(resting) < len(counts) else counts

    def _slots(self) -> Counter[Caller]:
        return Counter(sequence.caller for sequence in self.running)

    def _admit_next(self, budget: int) -> bool:
        """Admit the sequence whose turn it is. If it has to wait, a much shorter one of a new caller may pass it."""
        slots, reading = self._slots(), self._reading()
        if len(slots) >= MAX_RUNNING:
            return False
        firsts = {sequence.caller: sequence for sequence in reversed(self.waiting.copy())}
        able = [first for first in firsts.values() if not first.observed or slots[first.caller] < MAX_OBSERVED]
        if not able:
            return False
        due = min(able, key=lambda sequence: (slots[sequence.caller], sequence.caller.turn))
        new = [sequence for sequence in able if not slots[sequence.caller]]
        if sum(self._wanted(sequence, budget) for sequence in reading) >= budget:
            short = min(new, key=_unread, default=None)
            return short is not None and 2 * _unread(short) <= min(map(_unread, reading)) and self._admit(short)
        if self._admit(due):
            return True
        # One at a time, so that a run of them cannot keep the memory from it for ever.
        small = min(new, key=lambda sequence: sequence.limit, default=None)
        if small is None or 2 * small.limit > due.limit or self._overtaker in self.running or not self._admit(small):
            return False
        self._overtaker = small
        return True

    def _admit(self, sequence: Sequence) -> bool:
        """A caller that is at least two slots ahead makes way."""
        while len(self.running) >= MAX_RUNNING or not self._start(sequence):
            slots, victim = self._slots(), self._victim()
            if victim is None or slots[victim.caller] < slots[sequence.caller] + 2:
                return False
            self.preempt(victim)
        return True

    def _victim(self, needy: Sequence | None = None) -> Sequence | None:
        """The youngest sequence of the caller that has the most. Only its own need sends an observed one back."""
        slots = self._slots()
        able = (sequence for sequence in reversed(self.running) if sequence is needy or not sequence.observed)
        return max(able, key=lambda sequence: slots[sequence.caller], default=None)

    def _start(self, sequence: Sequence) -> bool:
        request = sequence.request
        # An observed sequence cannot be run twice, so it takes every page that it may need now.
        positions = sequence.limit if sequence.observed else len(sequence.tokens)
        positions = min(positions, self.pool.capacity(sequence.observed))
        table = PageTable(request.public, sequence.observed, request.cache_salt, sequence.guard, sequence.ends)
        reusable = sequence.tokens[: self._reusable(sequence)] if request.cache else []
        # A page to spare for each running sequence, so that admitting does not lead straight to preempting.
        reused = self.pool.open(table, reusable, positions, spare=len(self.running))
        if reused is None:
            return False
        sequence.table, sequence.computed = table, reused
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
        self.waiting.remove(sequence)
        self.running.append(sequence)
        return True

    def _reusable(self, sequence: Sequence) -> int:
        request, tokens = sequence.request, sequence.tokens
        if not sequence.guard:
            return sequence.skippable
        # What it has computed itself, or another choice of the same request has, is no secret.
        choices = (other.computed for other in self.running if other.request.prompt is request.prompt)
        own = max(sequence.reached, min(max(choices, default=0), len(request.prompt)) // PAGE * PAGE)
        shared = sequence.guard.reusable(self.pool.longest(tokens, request.cache_salt))
        return min(sequence.skippable, max(own, shared))

    def _make_room(self, sequence: Sequence, positions: int) -> None:
        """The sequence itself may have to leave the running list."""
        while not self.pool.grow(sequence.table, positions):
            if positions > (capacity := self.pool.capacity(sequence.observed)):
                sequence.error = cache_too_small(positions, capacity)
                self._evict(sequence)
                return
            self.preempt(victim := self._victim(sequence) or sequence)
            if victim is sequence:
                return

    def _evict(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        if sequence.done:
            sequence.caller.take_turn()
        sequence.table.ends = sequence.ends
        self.pool.close(sequence.table, sequence.tokens, 0 if sequence.error else sequence.computed)
        sequence.computed = 0


def _unread(sequence: Sequence) -> int:
    return len(sequence.tokens) - sequence.computed


def cache_too_small(positions: int, capacity: int) -> CapacityError:
    return CapacityError(
        f"The sequence needs {positions:,} positions and the cache holds {capacity:,}. "
        "Raise cache_bytes, or use a shorter prompt or reply."
    )
