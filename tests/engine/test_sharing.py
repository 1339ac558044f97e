"""One caller cannot keep the engine from another."""

import random
from collections import Counter
from types import SimpleNamespace

import pytest
from support.fake_backend import HOOK, FakeBackend, engine_on, reply_to, request

from nextoken.engine import Caller
from nextoken.engine.scheduler import MAX_RUNNING

CACHES = {
    "slots": {"pages": 3000},
    "pages": {"pages": 24},
    "window pages": {"window": 100, "window_pages": 24},
    "states": {"pages": 3000, "states": 6},
}


def crowd(engine, prompts, max_tokens, **options):
    caller = Caller()
    return [engine.submit(request(prompt, max_tokens, caller=caller, **options)) for prompt in prompts]


def steps(engine, count):
    for _ in range(count):
        engine.step()


def steps_for_one_token(engine):
    sequence = engine.submit(request([5, 5, 5], 1))
    for count in range(1, 50):
        engine.step()
        if sequence.done:
            assert sequence.reply.ids == reply_to([5, 5, 5], 1)
            return count
    pytest.fail("it never had its turn")


@pytest.mark.parametrize("cache", CACHES)
def test_one_token_comes_at_once_beside_crowds(cache):
    for seed in range(6):
        rng = random.Random(seed)
        engine = engine_on(FakeBackend(**CACHES[cache], chunk=256), speculate=False)
        for _ in range(rng.randint(1, 3)):
            prompts = [rng.choices(range(7), k=rng.choice([2, 30, 300])) for _ in range(rng.choice([1, 128]))]
            crowd(engine, prompts * (128 // len(prompts)), 40)
        for _ in range(4):
            steps(engine, rng.randrange(8))
            assert steps_for_one_token(engine) <= 3, f"seed {seed}"


def test_crowds_get_equal_shares_and_the_same_replies():
    engine = engine_on(FakeBackend(pages=3000), speculate=False)
    sequences = []
    for number in range(4):
        sequences += crowd(engine, [[number, 1]] * 70, 20)
        steps(engine, 2)
    assert list(Counter(sequence.caller for sequence in engine.scheduler.running).values()) == [MAX_RUNNING // 4] * 4
    while engine.busy:
        engine.step()
    assert all(sequence.reply.ids == reply_to(sequence.request.prompt, 20) for sequence in sequences)


def test_callers_take_turns_when_only_one_sequence_fits():
    engine = engine_on(FakeBackend(pages=9, states=1), speculate=False)
    crowd(engine, [[1, 2]] * 128, 5)
    engine.step()
    assert steps_for_one_token(engine) <= 5


def test_a_crowd_that_cannot_be_preempted_leaves_slots_free():
    engine = engine_on(FakeBackend(pages=3000, chunk=256))
    crowd(engine, [[1, 2]] * 128, 50, taps=(HOOK,))
    steps(engine, 3)
    assert steps_for_one_token(engine) == 1


def test_short_prompts_pass_a_long_one_and_do_not_starve_it():
    engine = engine_on(FakeBackend(pages=3000, chunk=64))
    long = engine.submit(request([3] * 960, 1))
    engine.submit(request([4] * 960, 1))
    engine.step()
    assert steps_for_one_token(engine) == 1
    for number in range(960 // 32):
        engine.submit(request(random.Random(number).choices(range(7), k=60), 1))
        engine.step()
    assert long.done


def test_small_requests_pass_one_that_waits_for_pages_and_do_not_starve_it():
    engine = engine_on(FakeBackend(pages=15, chunk=1000), speculate=False)
    engine.submit(request([1] * 300, 30))
    large = engine.submit(request([2] * 950, 1))
    engine.step()
    assert steps_for_one_token(engine) == 1
    for _ in range(45):
        engine.submit(request([3], 5))
        engine.step()
    assert large.done


def test_a_stream_with_a_slow_grammar_sits_out_unless_it_is_alone():
    engine = engine_on(FakeBackend(pages=9), speculate=False)
    slow, plain = (engine.submit(request([1, 2], 5)) for _ in range(2))
    slow.request.constraint = SimpleNamespace(resting=True, finished=False)
    steps(engine, 5)
    assert (len(slow.tokens), plain.done) == (3, True)
    steps(engine, 4)
    assert slow.done
