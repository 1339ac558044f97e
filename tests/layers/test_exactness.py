"""On the cpu, with state, windows or experts too, how a sequence is run changes no bit of its logits."""

from itertools import product

import numpy as np
import pytest
from support.tiny import assert_close, random_ids

import nextoken
from nextoken.backends.cpu.kernels import isa
from nextoken.engine.speculative.estimates import DraftToken

KINDS = ["delta and experts", "convolutions", "some windows"]
PROMPT, NEW = random_ids(210), 40


def start(model, prompt=PROMPT, max_tokens=NEW, **options):
    """A queued sequence, and the list that its logits will be put in."""
    rows = []
    request = model.request(prompt, max_tokens=max_tokens, ignore_end=True, seed=1, **options)
    request.on_choice = lambda sampler, logits, token: rows.append(logits.copy())
    return model.engine.submit(request), rows


def finish(model, sequence, rows):
    list(model.engine.pieces(sequence))
    return np.stack(rows)


def run(model, **options):
    return finish(model, *start(model, **options))


class NoisyOracle:
    """Stands in for the drafters: it knows the reply, and hides some of it in a random tree, or a chain."""

    def __init__(self, tokens, backend):
        self._tokens, self._backend, self._random = tokens, backend, np.random.default_rng(0)

    def propose(self, batch, pool):
        (sequence, count), length, draw = batch[0], len(batch[0][0].tokens), self._random.integers
        room = self._backend.tree_room(length - 1) if count == 1 else 0  # only a chain can follow a prompt
        size = min(draw(room or 12), sequence.limit - 1 - length)
        if sequence.computed + count < length or not pool.grow(sequence.table, length + size):
            return {}
        draft, depths = [], {-1: 0}
        for index in range(size):
            parent = int(draw(max(index - 3, -1), index)) if room else index - 1
            depths[index] = depths[parent] + 1
            draft.append(DraftToken(1.0, self._tokens[length + depths[parent]] ^ int(draw(4) == 0), parent, None))
        return {sequence: draft}

    def learn(self, batch_size, tokens, seconds):
        pass


@pytest.mark.parametrize(
    ("kind", "precision"),
    [
        *product(KINDS, ["exact", "q8", "q4"]),
        *product(["capped scores", "shared keys"], ["exact", "q8"]),
        *product(["stretched queries", "whole norms"], ["exact"]),
    ],
)
def test_every_way_of_running_gives_the_same_bits(tiny, kind, precision):
    def load(threads=2, speculate=False, **options):
        return nextoken.load(tiny(kind), precision, "cpu", threads, speculate=speculate, **options)

    def check(logits):
        np.testing.assert_array_equal(logits, expected[: len(logits)])

    model = load(threads=1)
    alone, rows = start(model)
    expected = finish(model, alone, rows)
    check(load(threads=3).logits(alone.tokens)[len(PROMPT) - 1 : -1])
    check(run(model, cache=False, max_tokens=3))
    check(run(model, patches={"blocks.0.hook_resid_mid": lambda value, positions: value}))

    again, rows = start(model)
    check(finish(model, again, rows))
    assert again.reply.cached_tokens >= 192

    model = load()
    model.engine.scheduler.chunk = 13
    mates = [start(model, PROMPT[:length]) for length in (1, 70, 200)]
    check(run(model))
    assert all(rows for _, rows in mates)

    model = load()
    model.engine.speculation = NoisyOracle(alone.tokens, model.engine.backend)
    drafted, rows = start(model)
    check(finish(model, drafted, rows))
    assert drafted.reply.drafted_tokens > NEW // 3

    model = load(speculate=True)
    model.warm()
    check(run(model))

    model = load()
    preempted, rows = start(model)
    while not preempted.done:
        model.engine.step()
        if len(rows) % 9 == 1 and not preempted.done:
            model.engine.scheduler.preempt(preempted)
    check(np.stack(rows))


@pytest.mark.parametrize("kind", KINDS)
def test_draft_tokens_are_rolled_back_on_the_reference_too(tiny, kind):
    model = nextoken.load(tiny(kind), backend="reference", speculate=False)
    alone, rows = start(model)
    expected = finish(model, alone, rows)
    model.engine.speculation = NoisyOracle(alone.tokens, model.engine.backend)
    assert_close(run(model), expected)


@pytest.mark.parametrize("kind", ["experts", "convolutions", "delta"])
def test_lossy_precisions_stay_near_exact(tiny, kind):
    exact = nextoken.load(tiny(kind)).logits(PROMPT)
    for precision, most in (("q8", 0.06), ("q6", 0.2), ("q4", 0.7)):
        error = np.linalg.norm(nextoken.load(tiny(kind), precision).logits(PROMPT) - exact, axis=1)
        assert 0 < np.median(error / np.linalg.norm(exact, axis=1)) < most


@pytest.mark.parametrize("name", [each.name for each in isa.runnable() if each.name in ("avx2", "plain")])
def test_narrower_instruction_sets_agree(tiny, monkeypatch, name):
    folder = tiny("delta and experts")
    monkeypatch.setenv("NEXTOKEN_ISA", name)
    assert_close(nextoken.load(folder).logits(PROMPT), nextoken.load(folder, backend="reference").logits(PROMPT))
