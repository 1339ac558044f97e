"""Taps: what a trace holds, and that looking changes nothing."""

import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.probing import assert_near, assert_same, some_ids

import nextoken
from nextoken.probes.trace_names import is_grid

PATTERN, STREAM = "blocks.1.attn.hook_pattern", "blocks.1.hook_resid_post"


def test_looking_changes_no_bit(any_model):
    ids = some_ids(any_model, 70)
    trace = any_model.trace(ids)
    assert tuple(trace) == any_model.hooks
    np.testing.assert_array_equal(trace.logits, any_model.logits(ids))


def test_each_tap_alone_is_the_same_as_among_all(load, layout):
    model = load(layout)
    ids = some_ids(model, 9)
    whole = model.trace(ids)
    for name in model.hooks:
        alone = model.trace(ids, name)
        np.testing.assert_array_equal(alone[name], whole[name], name)
        np.testing.assert_array_equal(alone.logits, whole.logits, name)


def test_cpu_matches_reference(load, layout):
    ids = some_ids(load(layout), 70)
    fast, plain = (load(layout, backend).trace(ids, max_tokens=3, ignore_end=True) for backend in ("cpu", "reference"))
    assert fast.ids == plain.ids
    for name in plain:
        assert_near(fast[name], plain[name], name=name)


@pytest.mark.parametrize("options", [{}, {"cache": False}, {"start": 61}, {"start": -1}, {"taps": []}], ids=str)
def test_generated_tokens_have_the_rows_that_a_prompt_would(model, options):
    ids, choosing = some_ids(model, 62), {"max_tokens": 5, "seed": 1, "ignore_end": True}
    trace = model.trace(ids, **choosing, **options)
    assert trace.reply == model.generate(ids, **choosing)
    assert trace.ids == ids + trace.reply.ids
    whole = model.trace(trace.ids)
    assert_same(model, trace.logits, whole.logits[trace.start :])
    for name in trace:
        assert_near(trace[name], whole[name][:, trace.start :] if is_grid(name) else whole[name][trace.start :])


@pytest.mark.parametrize(
    ("options", "why", "count"),
    [
        ({"max_tokens": 3}, "max_tokens", 5),
        ({"max_tokens": 9, "stop": "a a"}, "stop string", 4),
        ({"max_tokens": 99}, "end token", 66),
    ],
)
def test_every_token_has_a_row_however_the_reply_ends(toy, options, why, count):
    trace = toy.trace("Explain RAG", **options)
    assert trace.reply.stopped_by == why
    assert len(trace.tokens) == len(trace.logits) == len(trace[STREAM]) == count
    assert trace[PATTERN].shape == (1, count, count)


def test_a_full_context_is_traced(load):
    trace = load("post", context=5).trace("Explain RAG", max_tokens=99)
    assert (trace.reply.stopped_by, len(trace[STREAM])) == ("context", 5)


def test_a_prompt_that_the_cache_cannot_hold_is_refused(load, toy):
    with pytest.raises(nextoken.CapacityError, match="Raise cache_bytes"):
        load("post", cache_bytes=toy.engine.backend.layout.least_bytes).trace([3] * 65, STREAM)


def test_a_prompt_of_several_steps_is_joined(load, backend):
    toy = load("post", backend)
    ids = some_ids(toy, 2 * toy.engine.backend.chunk + 9)
    trace = toy.trace(ids, ["*pattern", "*scores"], logits="last")
    assert_near(trace[PATTERN].sum(-1), np.ones((1, len(ids))))
    future = np.triu(np.ones((len(ids), len(ids)), bool), 1)
    assert not trace[PATTERN][0][future].any()
    np.testing.assert_array_equal(np.isneginf(trace["blocks.1.attn.hook_attn_scores"][0]), future)
    assert_same(toy, trace.logits, toy.logits(ids)[-1:])


def test_a_cached_prefix_serves_only_what_is_not_kept(model):
    ids = some_ids(model, 100, seed=7)
    model.predict(ids)
    assert model.trace(ids, STREAM, max_tokens=1).reply.cached_tokens == 0
    assert model.trace(ids, STREAM, max_tokens=1, start=-3).reply.cached_tokens == 97


def test_threads_trace_side_by_side(model):
    prompts = [some_ids(model, 20 + seed, seed) for seed in range(6)]

    def run(ids):
        return model.trace(ids, STREAM, max_tokens=4)[STREAM]

    with ThreadPoolExecutor(3) as pool:
        for ids, got in zip(prompts, list(pool.map(run, prompts)), strict=True):
            assert_same(model, got, run(ids))


def test_a_name_that_matches_nothing_suggests_others(toy):
    with pytest.raises(nextoken.OptionError, match=r"Near names: blocks\.0\.attn\.hook_pattern"):
        toy.trace("a", ["hook_embed", "blocks.*.attn.hook_patern"])
    trace = toy.trace("a", STREAM)
    with pytest.raises(nextoken.NextokenError, match=r"Name it in taps.*blocks\.1\.hook_resid_post"):
        trace["blocks.1.resid_post"]
    assert trace.get("hook_embed") is None


@pytest.mark.parametrize(
    "options",
    [{"taps": 3}, {"taps": [None]}, {"start": 2}, {"start": 0.5}, {"logits": True}, {"memory_limit": 0}],
    ids=str,
)
def test_a_wrong_option_is_named(toy, options):
    with pytest.raises(nextoken.OptionError, match=next(iter(options))):
        toy.trace("Explain RAG", **options)


def test_with_no_taps_it_keeps_what_fits(model):
    trace = model.trace(some_ids(model, 100), memory_limit=900_000)
    assert 600_000 < trace.nbytes <= 900_000
    assert {STREAM, PATTERN} <= trace.keys()
    assert sorted([*trace, *trace.left_out]) == sorted(model.hooks)
    with pytest.raises(nextoken.NextokenError, match="memory limit"):
        trace["blocks.0.attn.hook_result"]


def test_a_request_past_the_limit_is_refused_before_it_allocates(toy):
    tracemalloc.start()
    try:
        with pytest.raises(nextoken.CapacityError, match=r"needs 50\.3 MB .* memory_limit is 10\.0 MB"):
            toy.trace("Explain RAG", "*pattern", max_tokens=5000, memory_limit=10**7)
        assert tracemalloc.get_traced_memory()[1] < 10**6
    finally:
        tracemalloc.stop()


def test_a_limit_above_the_machines_memory_does_not_help(toy, monkeypatch):
    monkeypatch.setattr("nextoken.system.memory.available", lambda: 10**6)
    monkeypatch.setattr("nextoken.probes.tracing.SMALL", 0)
    with pytest.raises(nextoken.CapacityError, match=r"1\.0 MB is available"):
        toy.trace("a", "*pattern", max_tokens=2000)


def test_weights_give_the_tapped_values(load, layout, backend):
    model = load(layout, backend)
    trace, weights = model.trace(some_ids(model, 5)), model.weights
    assert_near(weights["W_E"][trace.ids], trace["hook_embed"])
    at = next(name for name in trace if name.endswith(".attn.hook_v")).removesuffix(".attn.hook_v")
    x = trace[f"{at}.hook_resid_pre"]
    if layout != "post":
        x = trace[f"{at}.ln1.hook_normalized"] * weights[f"{at}.ln1.w"] + weights.get(f"{at}.ln1.b", 0)
    values = np.einsum("td,hde->the", x, weights[f"{at}.attn.W_V"]) + weights.get(f"{at}.attn.b_V", 0)
    assert_near(values, trace[f"{at}.attn.hook_v"])
    assert weights["W_U"].shape == (model.architecture.width, model.architecture.vocabulary)


def test_weights_cannot_be_written(model):
    for name, weight in model.weights.items():
        assert not weight.flags.writeable, name
    with pytest.raises(TypeError):
        model.weights["W_E"] = 0
    with pytest.raises(nextoken.NextokenError, match=r"Near names: blocks\.0\.attn\.W_"):
        model.weights["blocks.0.attn.WQ"]
