"""Same prompt, same reply: at one precision, nothing about how a token is run changes a bit of its logits."""

import functools
from itertools import pairwise

import numpy as np
import pytest
from support.rig import assert_near, assert_same_bits
from support.synthetic import ids, load, segment

from nextoken.engine.stream import Stream
from nextoken.graph.edits import Edits

PROMPT = ids(600)


@pytest.fixture(params=["rotary", "learned"])
def name(request):
    return request.param


@pytest.fixture
def fresh(name, precision):
    return functools.partial(load, name, precision=precision)


@pytest.fixture
def expected(name, precision):
    return _on_one_thread(name, precision)


@functools.cache
def _on_one_thread(name, precision):
    return load(name, precision=precision, threads=1).logits(PROMPT)


def step(model, *segments, taps=()):
    outputs = model.engine.backend.step(model.engine.editor.prepare(Edits(taps)), segments)
    return [output.logits.copy() for output in outputs]


def decode(model, prompt, **options):
    """The reply, and the logits that each of its tokens was chosen from."""
    rows, request = [], model.request(prompt, ignore_end=True, **options)
    request.on_choice = lambda sampler, logits, token: rows.append(logits.copy())
    return Stream(model.engine, request).reply, np.stack(rows)


def test_the_whole_model_is_near_the_reference(name, precision, expected):
    reference = load(name, backend="reference").logits(PROMPT)
    if precision == "exact":
        assert_near(expected, reference, 5e-5)
    assert np.std(expected - reference) < {"exact": 1e-5, "bf16": 0.02, "q8": 0.06, "q4": 0.6}[precision] * np.std(
        reference
    )


@pytest.mark.parametrize("threads", [2, 3, 16])
def test_thread_count(fresh, expected, threads):
    model = fresh(threads=threads)
    assert_same_bits(model.logits(PROMPT), expected)
    for length in (1, 300, 599):
        assert_same_bits(model.predict(PROMPT[:length]).logits, expected[length - 1])


@pytest.mark.parametrize("size", [1, 7, 16, 17, 97, 600])
def test_chunk_size(fresh, expected, size):
    model = fresh()
    for start, stop in pairwise([*range(0, 600, size), 600]):
        (logits,) = step(model, segment(PROMPT[start:stop], start, range(10), stop - start))
        assert_same_bits(logits, expected[start:stop], f"from {start}")


def test_batch_mates(fresh, expected):
    """Five copies of the prompt go at random paces, so that decoding and prefill share steps in every way."""
    model, draw, done = fresh(threads=3), np.random.default_rng(0), [0] * 5
    while min(done) < 600:
        segments = []
        for mate in draw.permutation(5).tolist():
            if chunk := PROMPT[done[mate] :][: draw.choice([0, 1, 1, 3, 16, 17, 90])]:
                segments.append(segment(chunk, done[mate], range(mate, 50, 5), int(draw.integers(len(chunk) + 1))))
                done[mate] += len(chunk)
        for each, logits in zip(segments, step(model, *segments), strict=True):
            assert_same_bits(logits, expected[each.stop - each.outputs : each.stop])


def test_prefix_reuse(fresh, expected):
    model = fresh()
    model.generate(PROMPT[:300] + ids(30, seed=1), max_tokens=5)
    for length in (320, 257, 64, 600):
        reply, logits = decode(model, PROMPT[:length], max_tokens=1)
        assert_same_bits(logits[0], expected[length - 1])
    assert reply.cached_tokens >= 256


def test_taps(fresh, expected):
    """Each tap alone, since a tap changes what is fused and where buffers lie."""
    model = fresh()
    for taps in [*((hook,) for hook in model.hooks), model.hooks]:
        (logits,) = step(model, segment(PROMPT[:20], 0, [0], 3), taps=taps)
        assert_same_bits(logits, expected[17:20], taps[0])


def test_a_tap_has_the_same_bits_alone_and_among_others(fresh):
    model = fresh()
    together = model.trace(PROMPT[:20], taps="*")
    for hook in model.hooks:
        np.testing.assert_array_equal(model.trace(PROMPT[:20], taps=hook)[hook], together[hook], hook)


@pytest.mark.parametrize("options", [{}, {"seed": 3, "temperature": 0.2}], ids=["greedy", "seeded"])
def test_speculative_decoding(fresh, options):
    """The head is narrowed to five words, so that the reply repeats itself and n-grams are drafted, right and wrong."""

    def few_words(arrays):
        arrays["unembed" if "unembed" in arrays else "embed"][5:] *= 0.01

    model, prompt = fresh(change=few_words), [token % 5 for token in PROMPT[:200]]
    model.warm()
    reply, logits = decode(model, prompt, max_tokens=150, **options)
    plain_reply, plain_logits = decode(fresh(change=few_words, speculate=False), prompt, max_tokens=150, **options)
    assert reply.drafted_tokens > 0
    assert reply == plain_reply
    assert_same_bits(logits, plain_logits)
    assert_same_bits(model.logits(prompt + reply.ids)[199:-1], logits)
    assert model.generate(prompt, max_tokens=150, ignore_end=True, **options) == reply  # with nobody watching


@pytest.mark.parametrize("poison", [np.nan, np.inf, 1e38])
def test_what_an_earlier_step_left_in_pages_and_buffers(fresh, expected, poison):
    model = fresh()
    plan = model.engine.editor.prepare(Edits(called=frozenset({"hook_embed"})), frozenset({"hook_embed"}))
    patches = {"hook_embed": lambda value, positions: np.full_like(value, poison)}
    model.engine.backend.step(plan, [segment(PROMPT, 0, range(10), 600, patches=patches)])
    for start, stop in pairwise([0, 1, 4, 63, 65, 255, 258, 259, 400]):
        (logits,) = step(model, segment(PROMPT[start:stop], start, range(10), stop - start))
        assert_same_bits(logits, expected[start:stop])


def test_a_batch_mate_full_of_nan():
    def spoil(arrays):
        arrays["embed"][0] = np.nan

    model = load(change=spoil)
    for count in (100, 1, 13):
        spoilt, clean = step(model, segment([0] * count, 0, [0, 1], count), segment(PROMPT[:count], 0, [2, 3], count))
        assert np.isnan(spoilt).all()
        assert_same_bits(clean, _on_one_thread("rotary", "exact")[:count])


@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize("options", [{"precision": "exact"}, {"precision": "q8"}, {"backend": "reference"}], ids=str)
def test_a_nan_reaches_only_the_positions_that_see_it(options, poison):
    def spoil(arrays):
        arrays["embed"][0] = poison

    model, clean = load(change=spoil, **options), load(**options)
    same = functools.partial(assert_near, tolerance=1e-5) if "backend" in options else assert_same_bits
    for at in (1, 5, 64, 101):
        logits = model.logits([*PROMPT[:at], 0, *PROMPT[:9]])
        same(logits[:at], clean.logits(PROMPT[:at]))
        assert np.isnan(logits[at:]).all()
        reply = model.generate(PROMPT[: at + 2], max_tokens=3)
        assert (reply.ids, reply.cached_tokens >= at) == (clean.generate(PROMPT[: at + 2], max_tokens=3).ids, True)


def test_a_nan_is_forgotten_once_the_window_has_passed_it(precision):
    def spoil(value, positions):
        value[positions == 3] = np.nan
        return value

    model, z = load(precision=precision), "blocks.0.attn.hook_z"
    spoilt = model.trace(PROMPT[:140], z, {"blocks.0.attn.hook_v": spoil}, logits="last", max_tokens=0)[z]
    sees = np.isin(np.arange(140), range(3, 73))
    assert np.isnan(spoilt[sees]).all()
    assert_same_bits(spoilt[~sees], model.trace(PROMPT[:140], z)[z][~sees])
