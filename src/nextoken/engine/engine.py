"""The one step: schedule, run a ragged batch, choose. Any thread that wants tokens may drive it."""

import os
import sys
import threading
from collections.abc import Callable, Generator
from time import perf_counter
from weakref import WeakSet

from nextoken.arrays import Floats, Ints
from nextoken.backends.base import Backend, Output, QuantizedCopy
from nextoken.engine.kv.pages import PagePool, PageTable
from nextoken.engine.kv.states import HybridPool
from nextoken.engine.request import Request
from nextoken.engine.scheduler import Scheduler, cache_too_small
from nextoken.engine.sequence import Piece, Sequence
from nextoken.engine.speculative import Drafter, Speculation
from nextoken.errors import NextokenError
from nextoken.graph.edits import Editor, Edits
from nextoken.graph.patches import Patches, PatchFunction, apply_patch
from nextoken.graph.plan import LOGITS, Plan
from nextoken.text import Tokenizer

LOGIT_BYTES = 32 << 20  # the logits of one sequence in one step; a longer prompt is scored in more steps


class Engine:
    def __init__(
        self,
        backend: Backend,
        plan: Plan,
        tokenizer: Tokenizer,
        context: int,
        speculate: bool,
        idle_bytes: int,
        identity: str | None = None,
        copy: QuantizedCopy | None = None,
    ) -> None:
        """Prefixes that nobody is using may take `idle_bytes` before their pages are reused. `copy` may draft."""
        self.backend, self.tokenizer, self.context = backend, tokenizer, context
        self.editor = Editor(plan, identity)
        self._idle_bytes = idle_bytes
        logit_rows = max(LOGIT_BYTES // (4 * plan.named[LOGITS].width), 16)
        self.scheduler = Scheduler(self._empty_pool(), backend.chunk, logit_rows)
        self.speculation = Speculation(self.editor.prepare(Edits()), copy) if speculate else None
        self._driver: int | None = None  # the thread that is inside a step
        self._live: dict[Sequence, int] = {}  # each unfinished sequence, and the thread that submitted it
        self._taking: Sequence | None = None  # the one whose results are being taken in
        self._make_lock()
        _engines.add(self)

    def _make_lock(self) -> None:
        self._lock = threading.RLock()  # taken directly: a Condition's `with` is Python code, which Ctrl-C can break
        self._turn = threading.Condition(self._lock)

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting)

    @property
    def drafters(self) -> list[Drafter]:
        return self.speculation.drafters if self.speculation else []

    def submit(self, request: Request) -> Sequence:
        """Queue a request. It makes progress whenever any thread calls `step`."""
        edits = self.editor.edits(request.taps, request.patches)
        return self.enqueue(Sequence(request, edits, self.tokenizer, self.context))

    def enqueue(self, sequence: Sequence) -> Sequence:
        """Queue a sequence that the caller has made."""
        if len(sequence.tokens) > (capacity := self.scheduler.pool.capacity(sequence.observed)):
            raise cache_too_small(len(sequence.tokens), capacity)
        with self._lock:
            self._live[sequence] = threading.get_ident()
            self.scheduler.waiting.append(sequence)
        return sequence

    def cancel(self, sequence: Sequence) -> None:
        """Stop its work and free its pages: now, or with the next step if other threads have work."""
        if not sequence.done:
            self.scheduler.cancel(sequence)
            with self._lock:
                if self._driver is None and not self._endangers_others():
                    with self:  # ending a turn sweeps; a collected stream may cancel from inside that sweep
                        pass

    def pieces(self, sequence: Sequence) -> Generator[Piece, None, None]:
        """Drive the engine until the sequence is done. Leaving early cancels it."""
        try:
            while True:
                done = sequence.done  # read first: another thread may add the last pieces at any moment
                while sequence.pieces:
                    yield sequence.pieces.popleft()
                if done:
                    break
                self.step()
        finally:
            self.cancel(sequence)
        if sequence.error:
            raise sequence.take_error()

    def step(self) -> None:
        """Advance every running sequence, or wait while another thread does."""
        self._refuse_reentry()
        try:
            groups: dict[Edits, list[tuple[Sequence, int]]] = {}
            with self._lock:
                if self._driver is not None:
                    self._turn.wait()
                    return
                if not (delegate := self._endangers_others()):
                    self._driver = threading.get_ident()
                    for sequence, count in self.scheduler.schedule():
                        groups.setdefault(sequence.edits, []).append((sequence, count))
            if delegate:
                _on_another_thread(self.step)
                return
            for edits, batch in groups.items():
                self._run(edits, batch)
            self._end_turn()
        except BaseException as error:  # Ctrl-C can come at any point, also while the turn is being taken or ended
            self._abandon(error)
            raise

    def _endangers_others(self) -> bool:
        """Signals interrupt only the main thread, so it must not be the one that runs other threads' sequences."""
        main = threading.main_thread().ident
        return threading.get_ident() == main and not {main}.issuperset(self._live.values())

    def __enter__(self) -> "Engine":
        """Keep other threads from stepping, so as to use the back end and the page pool directly."""
        self._refuse_reentry()
        with self._lock:
            while self._driver is not None:
                self._turn.wait()
            self._driver = threading.get_ident()
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self._end_turn()
        except BaseException as error:
            self._abandon(error)
            raise

    def _refuse_reentry(self) -> None:
        if self._driver == threading.get_ident():
            raise NextokenError("A patch cannot run the model that it is patching; compute what it needs beforehand.")

    def _end_turn(self) -> None:
        with self._lock:
            self.scheduler.sweep()
            for sequence in [sequence for sequence in self._live if sequence.done]:
                del self._live[sequence]
            self._turn.notify_all()
            self._driver = None

    def _run(self, edits: Edits, batch: list[tuple[Sequence, int]]) -> None:
        drafts = self.speculation.propose(batch, self.scheduler.pool) if self.speculation else {}
        segments, patched = [], frozenset[str]()
        for sequence, count in batch:
            start, patches = sequence.computed, sequence.request.patches
            if edits.called and len(batch) > 1:
                patches = _contained(sequence, edits.called)
            ids = sequence.tokens[start : start + count] + drafts.get(sequence, [])
            outputs = max(start + len(ids) - sequence.logits_from, 0)
            segments.append(sequence.table.segment(ids, start, outputs, patches, draft_tokens=len(ids) - count))
            segments[-1].decode = sequence.decoding
            if patches:
                patched = patched.union(patches)
        began = perf_counter()
        try:
            results = self.backend.step(self.editor.prepare(edits, patched), segments)
        except Exception as error:  # a lone sequence's patch failed, or memory ran out: other groups go on
            for sequence, _ in batch:
                sequence.error = error
            return
        elapsed = perf_counter() - began
        for (sequence, count), result in zip(batch, results, strict=True):
            self._taking = sequence
            try:
                if sequence.error is None:
                    self._take(sequence, count, drafts.get(sequence, []), result)
            except Exception as error:
                sequence.error = error
            self._taking = None
            self.scheduler.advanced(sequence)
        if self.speculation:
            self.speculation.learn(len(segments), sum(len(segment.ids) for segment in segments), elapsed)

    def _take(self, sequence: Sequence, count: int, draft: list[int], result: Output) -> None:
        request, logits = sequence.request, result.logits
        if request.on_taps and sequence.computed >= sequence.taps_from:
            request.on_taps(sequence.computed, result.taps)
        sequence.computed += count
        known = len(logits) - len(draft)  # rows for tokens that were not guesses
        if not known:
            return
        if request.on_logits and sequence.logits_from < len(request.prompt):
            request.on_logits(sequence.logits_from, logits[:known])
        sequence.logits_from = sequence.computed
        if sequence.computed < len(sequence.tokens):
            return
        sequence.choose(logits[known - 1])
        # A guess stands only if it is what the sampler chose there anyway, so speculation never changes a reply.
        for row, guess in enumerate(draft, known):
            if sequence.done or sequence.tokens[-1] != guess:
                break
            sequence.computed = sequence.logits_from = sequence.computed + 1
            sequence.drafted_tokens += 1
            sequence.choose(logits[row])
        if not request.cache:
            sequence.computed = 0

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
                if sequence is self._taking or (begun and (sequence.observed or not retry)):
                    sequence.error = NextokenError("The step that this sequence shared was interrupted; run it again.")
                else:
                    sequence.table, sequence.computed = PageTable(), 0
                    self.scheduler.waiting.append(sequence)
            self._taking = None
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

    def _empty_pool(self) -> PagePool:
        _, *others = self.backend.layout.blocks
        return (HybridPool if any(pool.size for pool in others) else PagePool)(self.backend, self._idle_bytes)


_engines: WeakSet[Engine] = WeakSet()


def _after_fork() -> None:
    for engine in _engines:
        engine._after_fork()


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


def _contained(sequence: Sequence, called: frozenset[str]) -> Patches:
    """Its patches, such that one that fails ends this sequence and lets the others in the step go on."""

    def contain(name: str, patch: PatchFunction) -> PatchFunction:
        def contained(value: Floats, positions: Ints) -> Floats:
            try:
                return value if sequence.error else apply_patch(name, patch, value, positions)
            except Exception as error:
                sequence.error = error
                return value

        return contained

    return {name: contain(name, patch) if name in called else patch for name, patch in sequence.request.patches.items()}
