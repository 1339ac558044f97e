"""How much of a prompt the cache spares, and how much memory it takes to do so."""

import random

import pytest
from support.fake_backend import FakeBackend, engine_on, reply_to, run

from nextoken.backends.cache import UNLIMITED, divide
from nextoken.errors import CapacityError

WINDOWED = {"pages": 100, "window": 100, "window_pages": 100}
RECURRENT = {"pages": 100, "states": 20}
FORGETFUL = pytest.mark.parametrize("cache", [WINDOWED, RECURRENT], ids=["windowed", "recurrent"])


def text(length, seed=0):
    return random.Random(seed).choices(range(7), k=length)


def spared(engine, prompt):
    reply = run(engine, prompt, 20)
    assert reply.ids == reply_to(prompt, 20)
    return reply.cached_tokens


def test_attention_resumes_at_any_token():
    engine = engine_on(FakeBackend(pages=100))
    assert [spared(engine, prompt) for prompt in (text(300), text(300), [*text(99), 7])] == [0, 299, 99]


@pytest.mark.parametrize("cache", [{"pages": 100}, WINDOWED, RECURRENT], ids=["attention", "windowed", "recurrent"])
def test_the_next_turn_resumes_where_the_reply_ended(cache):
    engine, conversation = engine_on(FakeBackend(**cache)), text(300)
    spared(engine, conversation)
    for turn in range(3):
        conversation += reply_to(conversation, 20)
        assert spared(engine, conversation + text(50, turn)) == len(conversation) - 1
        conversation += text(50, turn)


@FORGETFUL
def test_a_turn_that_rewrites_the_end_of_the_last_prompt_resumes_near_it(cache):
    engine = engine_on(FakeBackend(**cache))
    run(engine, text(600), 300)
    assert spared(engine, [*text(595), 7]) >= 576


@FORGETFUL
def test_a_place_where_prompts_part_is_kept_for_the_third(cache):
    engine = engine_on(FakeBackend(**cache))
    assert [spared(engine, [*text(200), first, *text(700, first)]) // 64 for first in range(3)] == [0, 0, 3]


def test_window_pages_do_not_grow_with_the_text():
    engine = engine_on(FakeBackend(window=100, window_pages=100, chunk=64))
    assert run(engine, [1, 2], 1000).ids == reply_to([1, 2], 1000)
    assert engine.scheduler.pool.windows.touched <= 4


def test_a_cache_smaller_than_the_window_says_what_it_holds():
    with pytest.raises(CapacityError, match="300 positions and the cache holds 128"):
        run(engine_on(FakeBackend(window=200, window_pages=2)), text(300), 1)


def test_the_shares_of_the_cache_never_pass_its_size():
    rng = random.Random(0)
    for _ in range(2000):
        sizes = [rng.choice([0, rng.randrange(1, 500)]) for _ in range(3)]
        total = rng.randrange(10 ** rng.randrange(2, 6))
        if any(sizes):
            counts = [room.number for room in divide(total, sizes, rng.randrange(1, 900) if sizes[1] else 0)]
            assert sum(count * size for count, size in zip(counts, sizes, strict=True)) <= total
            assert all(count for count, size in zip(counts, sizes, strict=True) if size) == (total >= sum(sizes))
            assert counts[0] in (0, UNLIMITED) or sizes[0]
