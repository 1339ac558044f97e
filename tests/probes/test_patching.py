"""Patches: functions, the built-in helpers, and the sweep."""

import numpy as np
import pytest
from support.probing import assert_near, assert_same, some_ids

import nextoken
from nextoken import combine, copy_from, steer, zero_head
from nextoken.engine.stream import replies
from nextoken.sampling import log_softmax

STREAM, Z, PATTERN = "blocks.1.hook_resid_pre", "blocks.0.attn.hook_z", "blocks.0.attn.hook_pattern"
VECTOR = np.random.default_rng(0).normal(size=60).astype(np.float32)


def logits(model, ids, patches):
    return model.trace(ids, [], patches).logits


def test_no_patch_is_ignored(load, layout):
    model = load(layout)
    ids = some_ids(model, 6)
    plain = model.logits(ids)
    for name in model.hooks:
        assert_near(logits(model, ids, {name: lambda value, _: value}), plain, name=name)
        # The toy's next norm would undo a mere change of scale, so a divisor also changes sign.
        sign = -1 if name.endswith("hook_scale") else 1
        factors = sign * np.linspace(0.3, 2, 1 if sign < 0 else model.trace(ids, name)[name].shape[-1])
        bent = logits(model, ids, {name: lambda value, _, factors=factors: value * factors + 0.01})
        assert np.abs(bent - plain).max() > 1e-4, name


def test_a_function_sees_the_prompt_once_and_then_each_token(load, backend):
    toy, seen = load("post", backend), []
    length = toy.engine.backend.chunk + 5

    def watch(value, positions):
        seen.append(positions.tolist())
        return value

    toy.trace(some_ids(toy, length), STREAM, {STREAM: watch}, start=-1, max_tokens=3, ignore_end=True)
    assert seen == [list(range(length)), [length], [length + 1], [length + 2]]


@pytest.mark.parametrize(
    ("patch", "message"),
    [
        (lambda value, _: value[0], r"shape \(60,\).*\(4, 60\)"),
        (lambda value, _: None, "returned None"),
        (lambda value, _: value.astype(complex), "complex"),
        (3, "must map"),
        (steer(np.ones(59)), r"\(59,\).*\(60,\)"),
        (steer(VECTOR, positions=4), "positions are 0 to 3"),
        (steer(VECTOR, positions=-5), "positions are 0 to 3"),
        (steer(VECTOR, positions=slice(9, None)), "positions are 0 to 3"),
        (steer(VECTOR, positions=[]), "positions are 0 to 3"),
        (zero_head(0), "has no heads"),
    ],
)
def test_a_patch_that_cannot_work_is_refused(model, patch, message):
    with pytest.raises(nextoken.OptionError, match=message):
        model.predict([1, 2, 3, 4], patches={STREAM: patch})
    assert model.engine.scheduler.pool.held == 0


def test_wrong_arguments_to_helpers_are_refused(model, toy):
    short = model.trace([1, 2], [STREAM, PATTERN])
    for message, patches in {
        "heads are 0 to 5": lambda: {Z: zero_head(6)},
        "whole number": lambda: {Z: zero_head(1.5)},
        "finite": lambda: {STREAM: steer(VECTOR * np.nan)},
        "takes a trace": lambda: {STREAM: copy_from("a prompt")},
        "does not hold": lambda: {Z: copy_from(short)},
        "source has 2 tokens": lambda: {STREAM: copy_from(short)},
        "source positions are 0 to 1": lambda: {STREAM: copy_from(short, 2)},
        "2 source positions for 3": lambda: {STREAM: copy_from(short, [0, 1, 2], source_positions=[0, 1])},
        "position that it came from": lambda: {PATTERN: copy_from(short, -1)},
        "start=0": lambda: {STREAM: copy_from(model.trace([1, 2, 3], STREAM, start=1))},
        "in the source": lambda: {STREAM: copy_from(toy.trace([1, 2, 3]))},
        "combine takes": lambda: {Z: combine(zero_head(0), abs)},
        "Near names": lambda: {"blocks.9.attn.hook_z": zero_head(0)},
    }.items():
        with pytest.raises(nextoken.OptionError, match=message):
            model.predict([1, 2, 3], patches=patches())


def test_patched_state_never_enters_the_prefix_cache(load, backend):
    model, ids = nextoken.load(load.source("pre"), backend=backend), list(range(150))
    for patch in (steer(VECTOR), lambda value, _: value + VECTOR):
        patched = model.generate(ids, max_tokens=3, patches={STREAM: patch})
    clean = model.generate(ids, max_tokens=3)
    assert clean.cached_tokens == 0
    assert clean.ids != patched.ids
    again = model.generate(ids, max_tokens=3, patches={STREAM: steer(VECTOR)})
    assert (again.cached_tokens, again.ids) == (0, patched.ids)
    model.sweep(ids[:70], ids[1:71], 1, 2)
    model.lens(ids)
    assert_same(model, model.predict(ids).logits, load("pre", backend).logits(ids)[-1])
    assert model.engine.scheduler.pool.held == 0


def test_helpers_equal_the_functions_that_they_stand_for(model):
    ids, source = some_ids(model, 8), model.trace(some_ids(model, 8, seed=1))

    def by_hand(change):
        def patch(value, _):
            change(value)
            return value

        return patch

    def assign(where, new):
        return by_hand(lambda value: value.__setitem__(where, new))

    for name, helper, function in [
        (Z, zero_head(1, 4), assign(np.s_[:, [1, 4]], 0)),
        (Z, zero_head([2], positions=-1), assign(np.s_[7, 2], 0)),
        (PATTERN, zero_head(3), assign(3, 0)),
        (STREAM, steer(VECTOR, 2, slice(-3, None)), by_hand(lambda value: value[5:].__iadd__(2 * VECTOR))),
        (STREAM, copy_from(source, [2, 5]), assign([2, 5], source[STREAM][[2, 5]])),
        (STREAM, copy_from(source, -1, source_positions=0), assign(7, source[STREAM][0])),
        (Z, copy_from(source, 3, heads=[0, 5]), assign(np.s_[3, [0, 5]], source[Z][3, [0, 5]])),
        (PATTERN, copy_from(source, heads=2), assign(2, source[PATTERN][2])),
        (STREAM, combine(copy_from(source), steer(VECTOR)), assign(np.s_[:], source[STREAM] + VECTOR)),
        (STREAM, combine(steer(VECTOR), copy_from(source)), assign(np.s_[:], source[STREAM])),
    ]:
        assert_same(model, logits(model, ids, {name: helper}), logits(model, ids, {name: function}))


def test_negative_positions_line_up_the_ends_of_two_prompts(model):
    source = model.trace([1, 2, 3], STREAM)
    patches = {STREAM: copy_from(source, slice(-2, None))}
    trace = model.trace([4, 5, 6, 7, 8], STREAM, patches, max_tokens=2, ignore_end=True)
    np.testing.assert_array_equal(trace[STREAM][3:5], source[STREAM][1:])


def test_a_head_is_ablated_alike_wherever_it_is_done(model):
    names = Z, PATTERN, "blocks.0.attn.hook_result"
    first, *others = (model.trace([5, 6, 7], [], {name: zero_head(2)}, max_tokens=4).logits for name in names)
    for other in others:
        assert_near(other, first)


@pytest.mark.parametrize("spoilt", [np.nan, np.inf, -np.inf])
def test_a_value_that_is_not_finite_is_replaced(model, spoilt):
    ids = [5, 6, 7]
    clean = model.trace(ids)

    def spoil(value, _):
        value[:, 2] = spoilt
        return value

    def run(patches):
        return logits(model, ids, {"blocks.0.attn.hook_v": spoil} | patches)

    assert not np.isfinite(run({})).any()
    assert_same(model, run({Z: zero_head(2)}), logits(model, ids, {Z: zero_head(2)}))
    assert_same(model, run({Z: copy_from(clean, heads=2)}), clean.logits)
    assert_near(run({"blocks.0.attn.hook_result": copy_from(clean, heads=2)}), clean.logits)
    for name in ("blocks.0.attn.hook_attn_scores", PATTERN):
        assert_near(logits(model, ids, {"blocks.0.attn.hook_q": spoil, name: copy_from(clean, heads=2)}), clean.logits)


def test_copied_scores_keep_the_future_masked(model):
    name, source = "blocks.0.attn.hook_attn_scores", model.trace([1, 2, 3, 4])
    trace = model.trace([5, 6, 7], PATTERN, {name: copy_from(source)}, max_tokens=3, ignore_end=True)
    assert_near(trace[PATTERN][:, :4, :4], source[PATTERN])
    assert not np.triu(trace[PATTERN], 1).any()


def test_sequences_with_different_helpers_share_steps(model, monkeypatch):
    ids, backend = some_ids(model, 5, seed=3), model.engine.backend
    choices = [{}, {STREAM: steer(VECTOR, 9)}, {STREAM: steer(VECTOR, -9)}, {Z: zero_head(0, 1, 2)}]
    requests = [model.request(ids, max_tokens=6, ignore_end=True, patches=patches) for patches in choices]
    alone = [next(replies(model.engine, [request])).ids for request in requests]
    sizes, step = [], backend.step
    monkeypatch.setattr(backend, "step", lambda plan, segments: sizes.append(len(segments)) or step(plan, segments))
    assert [reply.ids for reply in replies(model.engine, requests)] == alone
    assert len(set(map(tuple, alone))) == sizes[0] == 4


def test_chat_takes_helpers(load):
    toy = load("post", chat_template="{{ messages[0].content }}")
    patches = {"blocks.2.hook_resid_post": steer(toy.weights["W_U"][:, 4], 50, slice(-1, None))}
    assert toy.chat("Explain RAG", max_tokens=2, patches=patches).text == "retrieval retrieval"


def swept_by_hand(model, ids, source, name, **where):
    scores = model.predict(ids, patches={name: copy_from(source, **where)}).logits
    return scores.item(1) - scores.item(2)


@pytest.mark.parametrize("hook", ["hook_resid_pre", "hook_mlp_out"])
def test_a_sweep_equals_one_run_for_each_cell(any_model, hook):
    ids = some_ids(any_model, 68)
    changed = ids[:62] + some_ids(any_model, 6, seed=1)
    sweep, source = any_model.sweep(ids, changed, 1, 2, hook=hook), any_model.trace(changed, f"*{hook}")
    wanted = [[swept_by_hand(any_model, ids, source, name, positions=at) for at in range(61, 68)] for name in source]
    assert_same(any_model, sweep.scores[:, 61:], np.float32(wanted))
    assert_same(any_model, sweep.scores[:, :62], np.full((len(source), 62), sweep.baseline, np.float32))
    assert sweep.target == pytest.approx(source.logits[-1, 1] - source.logits[-1, 2], abs=1e-4)


@pytest.mark.parametrize("hook", ["attn.hook_z", "attn.hook_pattern", "attn.hook_result"])
def test_a_sweep_over_heads(model, hook):
    ids, changed = [1, 2, 3, 4, 5], [1, 2, 9, 4, 5]
    sweep, source = model.sweep(ids, changed, 1, 2, hook=hook, over="heads"), model.trace(changed, f"*{hook}")
    assert_near(
        sweep.scores, [[swept_by_hand(model, ids, source, name, heads=at) for at in range(6)] for name in source]
    )


def test_a_sweep_shares_steps_and_reuses_the_prefix(load, monkeypatch):
    model = nextoken.load(load.source("pre"))
    ids, backend = some_ids(model, 40), model.engine.backend
    starts, step = [], backend.step

    def spy(plan, segments):
        if segments[0].patches:
            starts.append([segment.start for segment in segments])
        return step(plan, segments)

    monkeypatch.setattr(backend, "step", spy)
    model.sweep(ids, ids[:34] + [(token + 1) % 200 for token in ids[34:]], 1, 2)
    assert starts == [list(range(34, 40))] * 2  # one step for each layer


def test_a_sweep_in_a_cache_of_one_page(load):
    toy = load("post")
    tight = load("post", cache_bytes=toy.engine.backend.layout.least_bytes)
    sweep = tight.sweep("Explain RAG is", "a RAG method", "a")
    np.testing.assert_array_equal(sweep.scores, toy.sweep("Explain RAG is", "a RAG method", "a").scores)
    assert sweep.baseline == log_softmax(toy.predict("Explain RAG is").logits)[3]


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("a", {}, "2 tokens and the source has 1"),
        ("a is", {"hook": "resid"}, "Near names"),
        ("a is", {"hook": "hook_resid_*"}, "one value"),
        ("a is", {"over": "heads"}, "no axis of heads"),
        ("a is", {"over": "layers"}, "over must be"),
        ("a is", {"other": "a is"}, "is 2 tokens"),
    ],
)
def test_a_sweep_that_cannot_work_is_refused(toy, source, options, message):
    with pytest.raises(nextoken.NextokenError, match=message):
        toy.sweep("Explain RAG", source, "a", **options)
