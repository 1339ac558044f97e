"""A back end with no arithmetic, for testing the engine: its logits are a hash of what it reads from its cache.

A wrong, stale or overwritten page or state fails an assertion at once, or else changes the reply.
"""

import numpy as np

from nextoken.architecture import Architecture, Attention, Block, FeedForward, Norm
from nextoken.backends.base import MAX_DRAFT_TOKENS, Backend, Output, QuantizedCopy
from nextoken.backends.cache import GONE, PAGE, UNLIMITED, Blocks, CacheLayout, Kind
from nextoken.engine import Engine, Request
from nextoken.engine.speculative import DraftModel
from nextoken.sampling import Sampling
from nextoken.text import Tokenizer
from nextoken.transformer import forward

WORDS = [*"abcdefg", "<eos>"]
CONTEXT = 1024
HOOK = "blocks.0.hook_resid_post"
TOKENIZER = Tokenizer.from_words(WORDS, "<eos>")
_BLOCK = Block(Attention(1, 1, 2, 1.0), FeedForward(2, "relu"))
PLAN = forward(Architecture("backend", len(WORDS), 2, CONTEXT, (_BLOCK,), Norm(False, 1e-6)))


def chain(before, token):
    return hash((before, token))


def next_token(digest, token):
    """Mostly a cycle, which n-grams predict, and now and then a token that depends on all that came before."""
    return digest // 8 % 7 if digest % 5 == 0 else (token + 1) % 7


def reply_to(prompt, count, patched=False):
    digest, tokens = int(patched), list(prompt)
    for token in tokens:
        digest = chain(digest, token)
    for _ in range(count):
        tokens.append(next_token(digest, tokens[-1]))
        digest = chain(digest, tokens[-1])
    return tokens[len(prompt) :]


class FakeBackend(Backend):
    """Each position's entry is (digest before it, digest after it), so a reader can check that entries join up."""

    name = precision = "fake"
    weight_bytes = 0

    def __init__(self, pages=None, window=0, window_pages=0, states=0, chunk=100, drafts=False):
        blocks = (
            Blocks(pages or UNLIMITED, bool(pages)),
            Blocks(window_pages, bool(window)),
            Blocks(states, bool(states)),
        )
        self.layout, self.chunk = CacheLayout(CONTEXT, window, blocks, {}), chunk
        self.memory = {kind: {} for kind in Kind}
        self.steps = []  # the segments of each, as (start, stop)
        self.drafts, self._salt = drafts, 0

    def step(self, plan, segments):
        self.steps.append([(segment.start, segment.stop) for segment in segments])
        outputs = [self._run(plan, segment) for segment in segments]
        self._salt = 0
        return outputs

    def _run(self, plan, segment):
        assert segment.ids
        assert segment.draft_tokens <= MAX_DRAFT_TOKENS + 1
        window, pools = self.layout.window, self.layout.blocks
        firsts = {Kind.PAGES: 0, Kind.WINDOW_PAGES: max(segment.start + 1 - window, 0)}
        tables = {kind: (segment.blocks[kind], pools[kind].number, firsts[kind]) for kind in firsts if pools[kind].size}
        digests = {self._read(kind, *table, segment.start) for kind, table in tables.items()}
        history, state = {}, None
        if pools[Kind.STATES].size:
            (state,) = segment.blocks[Kind.STATES]
            assert 0 <= state < pools[Kind.STATES].number
            history = self.memory[Kind.STATES][state] if segment.start else {}
            digests.add(history[segment.start] if segment.start else None)
        (digest,) = digests if segment.start else [int(bool(segment.patches))]
        history = {at: kept for at, kept in history.items() if at < segment.start} | {segment.start: digest}

        logits = np.zeros((len(segment.ids), len(WORDS)), np.float32)
        assert not segment.parents or len(segment.ids) <= self.tree_room(segment.start)
        parents, after = (-1, *(segment.parents or range(len(segment.ids) - 1))), {-1: digest}
        for row, (token, parent) in enumerate(zip(segment.ids, parents, strict=True)):
            slot, entry = segment.start + row, (after[parent], chain(after[parent], token) + self._salt)
            after[row] = history[slot + 1] = entry[1]
            logits[row, next_token(entry[1], token)] = 9
            for kind, (table, size, _) in tables.items():
                assert 0 <= table[slot // PAGE] < size
                self.memory[kind].setdefault(table[slot // PAGE], {})[slot % PAGE] = entry
        kept = {at: digest for at, digest in history.items() if at >= segment.stop - segment.draft_tokens}
        self.memory[Kind.STATES][state] = kept
        for patch in segment.patches.values():
            patch(np.zeros((len(segment.ids), 2), np.float32), segment.positions)
        return Output(logits[len(logits) - segment.outputs :], dict.fromkeys(plan.taps, segment.positions))

    def _read(self, kind, table, size, first, stop):
        digest = None
        for position in range(first, stop):
            assert table[position // PAGE] != GONE
            before, after = self.memory[kind][table[position // PAGE]][position % PAGE]
            assert digest in (None, before), f"{kind} do not join up at position {position}"
            digest = after
        return digest

    def tree_room(self, start):
        return 0 if self.layout.blocks[Kind.STATES].size else min(100 - start % 100, MAX_DRAFT_TOKENS)

    def move_kv(self, segment, source, target):
        for kind in (kind for kind in (Kind.PAGES, Kind.WINDOW_PAGES) if self.layout.blocks[kind].size):
            stored, replaced = (self.memory[kind][segment.blocks[kind][slot // PAGE]] for slot in (source, target))
            replaced[target % PAGE] = stored[source % PAGE]

    def copy_block(self, kind, source, target):
        self.memory[kind][target] = dict(self.memory[kind].get(source, {}))

    def weight(self, name, start=0, stop=None):
        raise NotImplementedError

    def kv_read(self, op, part, segment):
        raise NotImplementedError


class _Draft(QuantizedCopy):
    """Writes entries of its own in the same cache, as a low-bit copy of a model does."""

    size = weight_bytes = 0

    def __init__(self, backend):
        self._backend = backend

    def open(self):
        return self

    def compile(self, plan):
        pass

    def step(self, plan, segments):
        self._backend._salt = 1
        return self._backend.step(plan, segments)


def engine_on(backend, idle=10**6, speculate=True, draft=None):
    """`draft` is another fake back end, to stand for a smaller model."""
    weights = draft or (backend.drafts and _Draft(backend))
    engine = Engine(backend, PLAN, TOKENIZER, CONTEXT, speculate, idle, draft=weights and DraftModel(PLAN, weights))
    for drafter in engine.drafters:
        drafter.warm()
    return engine


def request(prompt, max_tokens, **options):
    return Request(list(prompt), Sampling.resolve(1.0), max_tokens, **options)


def run(engine, prompt, max_tokens, **options):
    sequence = engine.submit(request(prompt, max_tokens, **options))
    list(engine.pieces(sequence))
    return sequence.reply
