"""A probe's working memory follows what it keeps. Only a function on a whole pattern makes it quadratic."""

import tracemalloc

import numpy as np
import pytest
from support import synthetic
from support.probing import assert_near, assert_same, some_ids
from support.tiny import write_tiny

import nextoken
from nextoken import copy_from, zero_head
from nextoken.system import memory

PATTERN, STREAM = "blocks.1.attn.hook_pattern", "blocks.0.hook_resid_post"
LONG = synthetic.ids(1000)
GRID = 4 * 6 * len(LONG) ** 2  # bytes in one layer's pattern


def halve(value, _):
    return value / 2


@pytest.fixture(scope="module")
def long():
    return synthetic.load("learned")


def peak(work):
    """NumPy's bytes, once the kernels are compiled."""
    work()
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("layout", "cache"), [("pre", True), ("pre", False), ("post", True), ("sandwich", True), ("delta", True)]
)
def test_a_function_and_a_start_give_the_last_rows_of_the_whole_trace(load, layout, backend, cache):
    model, calls = load(layout, backend), []
    ids, options = some_ids(model, 40), {"max_tokens": 2, "ignore_end": True, "cache": cache}
    grid = next(name for name in model.hooks if name.endswith("pattern"))
    patches = {STREAM: lambda value, positions: calls.append(len(positions)) or value / 2}
    patches |= {} if cache else {grid: halve}
    whole, last = (model.trace(ids, patches=patches, start=start, **options) for start in (0, 37))
    assert calls == ([40, 1, 1] if cache else [40, 41, 42]) * 2
    assert list(last) == list(whole)
    assert_same(model, last.logits, whole.logits[37:])
    for name, value in whole.items():
        assert_near(last[name], value[:, 37:] if name.endswith(("pattern", "scores")) else value[37:], name=name)


def test_rows_before_the_start_take_no_memory_under_a_function(long):
    assert peak(lambda: long.trace(LONG, None, {STREAM: halve}, start=-1, memory_limit=10**6)) < GRID / 8


def test_a_built_in_patch_of_a_pattern_goes_in_chunks(long, monkeypatch):
    monkeypatch.setattr(long.engine.scheduler, "chunk", 50)
    patches = {PATTERN: zero_head(1)}
    assert peak(lambda: long.predict(LONG, patches=patches)) < GRID / 2
    whole = long.predict(LONG, patches={PATTERN: lambda value, _: value * (np.arange(6) != 1)[:, None, None]})
    assert_near(long.predict(LONG, patches=patches).logits, whole.logits)


def test_copying_a_pattern_does_not_widen_the_source_to_the_longest_reply(long):
    source = long.trace(LONG[:100], PATTERN)
    assert peak(lambda: long.request(LONG[:100], patches={PATTERN: copy_from(source)})) < source[PATTERN].nbytes


def test_copied_scores_keep_what_the_source_knocked_out(model):
    def knock_out(value, _):
        value[:, 2:, 1] = -np.inf
        return value

    name, ids = "blocks.0.attn.hook_attn_scores", [5, 6, 7, 8]
    source = model.trace(ids, name, {name: knock_out})
    for patch in (copy_from(source), nextoken.combine(copy_from(source), copy_from(source))):
        assert_near(model.predict(ids, patches={name: patch}).logits, source.logits[-1])


def test_the_lens_reads_no_further_than_its_position(long):
    assert peak(lambda: long.lens(LONG, 3)) < 4 * long.architecture.width * len(LONG)
    np.testing.assert_array_equal(long.lens(LONG, 3).logits, long.lens(LONG[:4]).logits)


def test_a_whole_pattern_that_cannot_fit_is_refused(tmp_path, monkeypatch):
    model = nextoken.load(write_tiny(tmp_path, "llama", max_position_embeddings=4096), backend="cpu")
    monkeypatch.setattr(memory, "available", lambda: 10**8)
    with pytest.raises(nextoken.CapacityError, match="4,000 tokens at once"):
        model.predict(some_ids(model, 4000), patches={PATTERN: halve})
