"""The engine's step: run a ragged batch, verify draft tokens, sample. Any thread that wants tokens may drive it."""

from collections.abc import Generator
from functools import partial
from time import perf_counter

from nextoken.arrays import Floats, Ints
from nextoken.backends.base import Backend, Output, Segment
from nextoken.engine.kv.states import open_pool
from nextoken.engine.request import Request
from nextoken.engine.scheduler import Scheduler, cache_too_small
from nextoken.engine.sequence import Piece, Sequence
from nextoken.engine.speculative import Drafter, DraftHead, DraftModel, Speculation
from nextoken.engine.turns import Turns
from nextoken.graph.edits import Editor, Edits
from nextoken.graph.patches import Patches, PatchFunction, apply_patch
from nextoken.graph.plan import Plan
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
        draft: DraftModel | None = None,
        head: DraftHead | None = None,
    ) -> None:
        """Prefixes that nobody is using may take `idle_bytes` before their pages are reused."""
        self.backend, self.tokenizer, self.context = backend, tokenizer, context
        self.editor = Editor(plan, identity)
        empty_pool = self._empty_pool = partial(open_pool, backend, idle_bytes)
        logit_rows = max(LOGIT_BYTES // (4 * plan.vocabulary), 16)
        self.scheduler = Scheduler(empty_pool(), backend.chunk, logit_rows)
        self.speculation = Speculation(backend, tokenizer, draft, head) if speculate else None
        self._state_tap = head.tap if head else ""
        self._tapping_state = Edits(taps=(self._state_tap,))
        self._turns = Turns(self.scheduler, empty_pool)

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting)

    @property
    def drafters(self) -> list[Drafter]:
        return self.speculation.drafters if self.speculation else []

    def limit_cache(self, size: int) -> None:
        """Keep the cache within `size` bytes, or else the one page that it needs. Call it before any request."""
        layout = self.backend.layout
        if size < sum(blocks.number * blocks.size for blocks in layout.blocks):
            self.backend.layout = layout.with_budget(max(size, layout.least_bytes))
            self.scheduler.pool = self._empty_pool()

    def submit(self, request: Request) -> Sequence:
        """Queue a request. It makes progress whenever any thread calls `step`."""
        edits = self.editor.edits(request.taps, request.patches, request.start_at, request.stop_at)
        return self.enqueue(Sequence(request, edits, self.tokenizer, self.context))

    def enqueue(self, sequence: Sequence) -> Sequence:
        """Queue a sequence that the caller has made."""
        if len(sequence.tokens) > (capacity := self.scheduler.pool.capacity(sequence.observed)):
            raise cache_too_small(len(sequence.tokens), capacity)
        self._turns.enqueue(sequence)
        return sequence

    def cancel(self, sequence: Sequence) -> None:
        """Stop its work and free its pages: now, or with the next step if other threads have work."""
        if not sequence.done:
            self._turns.cancel(sequence)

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
        self._turns.take(self._step)

    def _step(self, scheduled: list[tuple[Sequence, int]]) -> None:
        groups: dict[Edits, list[tuple[Sequence, int]]] = {}
        for sequence, count in scheduled:
            groups.setdefault(sequence.edits, []).append((sequence, count))
        for edits, batch in groups.items():
            self._run(edits, batch)

    def _run(self, edits: Edits, batch: list[tuple[Sequence, int]]) -> None:
        drafts = self.speculation.propose(batch, self.scheduler.pool) if self.speculation else {}
        if self._state_tap and drafts:
            edits = self._tapping_state
        segments, patched = [], frozenset[str]()
        for sequence, count in batch:
            start, patches = sequence.computed, sequence.request.patches
            if edits.called and len(batch) > 1:
                patches = _contained(sequence, edits.called)
            draft = drafts.get(sequence, ())
            ids = sequence.tokens[start : start + count] + [each.token for each in draft]
            outputs = max(start + len(ids) - sequence.logits_from, 0)
            segments.append(segment := sequence.table.segment(ids, start, outputs, patches, len(draft)))
            segment.decode, segment.metric = sequence.decoding, sequence.request.metric
            segment.pair_start, segment.leading = sequence.request.pair_start, sequence.request.leading
            if any(each.parent != index for index, each in enumerate(draft, -1)):
                segment.parents = [each.parent + 1 for each in draft]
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
        for (sequence, _), segment, result in zip(batch, segments, results, strict=True):
            self._turns.updating = sequence
            try:
                if sequence.error is None:
                    self._take(sequence, segment, result)
            except Exception as error:
                sequence.error = error
            self._turns.updating = None
            self.scheduler.advanced(sequence)
        if self.speculation:
            self.speculation.learn(len(segments), sum(len(segment.ids) for segment in segments), elapsed)

    def _take(self, sequence: Sequence, segment: Segment, result: Output) -> None:
        request, logits = sequence.request, result.logits
        if request.on_taps and sequence.computed >= sequence.taps_from:
            request.on_taps(sequence.computed, result.taps)
        sequence.computed = segment.stop - segment.draft_tokens
        known = len(logits) - segment.draft_tokens  # rows for tokens that are not draft tokens
        if not known:
            return
        if request.on_logits and sequence.logits_from < len(request.prompt):
            request.on_logits(sequence.logits_from, logits[:known])
        sequence.logits_from = sequence.computed
        if sequence.computed < len(sequence.tokens):
            return
        sequence.choose(logits[known - 1])
        last = self._verify(sequence, segment, logits) if segment.draft_tokens else -1
        states = result.taps.get(self._state_tap)
        sequence.state = None if states is None else states[last]
        if not request.cache:
            sequence.computed = 0

    def _verify(self, sequence: Sequence, segment: Segment, logits: Floats) -> int:
        """Accept the draft tokens that the sampler chooses anyway, so no reply changes. Returns the last row used."""
        last = 0
        for row, parent in enumerate(segment.parents or range(segment.draft_tokens), 1):
            if parent == last and segment.ids[row] == sequence.tokens[-1] and not sequence.done:
                if segment.start + row != sequence.computed:
                    self.backend.move_kv(segment, segment.start + row, sequence.computed)
                sequence.computed = sequence.logits_from = sequence.computed + 1
                sequence.drafted_tokens += 1
                sequence.choose(logits[last := row])
        return last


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
