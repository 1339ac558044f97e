"""What a guarded request reuses says nothing about a guess that is only partly right."""

import random

import pytest
from support.fake_backend import CONTEXT, PLAN, FakeBackend, reply_to, request, run

from nextoken.engine import Caller, Engine
from nextoken.text import Tokenizer

LINE, END = 6, 7  # the other tokens are letters
TOKENIZER = Tokenizer.from_words([*"abcdef", "\n", "<eos>"], "<eos>")
CACHES = {
    "attention": {"pages": 200},
    "windowed": {"pages": 200, "window": 100, "window_pages": 200},
    "recurrent": {"pages": 200, "states": 60},
}


@pytest.fixture(params=CACHES)
def fresh(request):
    return lambda: Engine(FakeBackend(**CACHES[request.param]), PLAN, TOKENIZER, CONTEXT, False, 10**6)


def letters(count, seed=0):
    return random.Random(seed).choices(range(6), k=count)


def lines(count, seed=0):
    return [LINE if at % 20 == 19 else token for at, token in enumerate(letters(count, seed))]


def send(engine, prompt, max_tokens=1, guarded=True, **options):
    """All that a client can see of the cache: the count, and the work of each step."""
    engine.backend.steps.clear()
    reply = run(engine, prompt, max_tokens, guarded=guarded, **options)
    assert reply.ids == reply_to(prompt, max_tokens)
    return reply.cached_tokens, list(engine.backend.steps)


def observe(fresh, seed, secret, guarded=True):
    """A victim sends a secret, once or more, among guesses that are right up to some point."""
    rng, engine, seen = random.Random(seed), fresh(), []
    known = lines(rng.choice([0, 60, 120, 185]) + rng.randrange(9), seed) + rng.choice([[], [END], [LINE]])
    after = [LINE, *lines(rng.choice([0, 30, 300]), 1)]
    for turn in range(12):
        if turn == 4:
            seen.append(send(engine, known + secret + after, guarded=guarded))  # the metrics show this one
        guess = [0] * rng.randrange(6) + rng.choice([[], [2], [2, LINE], [LINE], [END], [2, *after]])
        seen.append(send(engine, known + guess or [2], rng.choice([0, 1, 2]), guarded))
    return seen


def test_nothing_seen_depends_on_the_secret(fresh):
    """Whatever its place in a page, and whether the guesses come before it or after."""
    for seed in range(25):
        assert observe(fresh, seed, [0] * 9) == observe(fresh, seed, [1] * 9), f"seed {seed}"
    assert any(observe(fresh, seed, [0] * 9, False) != observe(fresh, seed, [1] * 9, False) for seed in range(25))


def test_a_guess_cannot_run_on_into_a_reply(fresh):
    prompt = [*lines(120), END, 0, LINE]
    reply = reply_to(prompt, 40)
    for count in range(1, reply.index(LINE)):
        found = []
        for last in (reply[count - 1], (reply[count - 1] + 1) % 6):
            send(engine := fresh(), prompt, 40)
            found.append(send(engine, [*prompt, *reply[: count - 1], last, LINE, 0]))
        assert found[0] == found[1]
    assert reply.index(LINE) > 2


def test_a_next_turn_computes_no_more_than_an_unguarded_one(fresh):
    engines, conversation = (fresh(), fresh()), []
    for turn in range(6):
        conversation += [*letters(70, turn), END, 0, LINE]
        guarded, plain = (send(engine, conversation, 30, engine is engines[0]) for engine in engines)
        assert guarded[0] == plain[0] >= len(conversation) - 76
        conversation += [*reply_to(conversation, 30), END]


def test_questions_about_one_document_share_its_whole_pages(fresh):
    engine = fresh()
    assert [send(engine, lines(400) + letters(9, seed))[0] for seed in range(3)][-1] == 384


def test_the_choices_of_one_request_share_a_prompt_that_has_no_boundary(fresh):
    engine, first = fresh(), request(letters(500), 9, guarded=True, caller=Caller())
    choices = [engine.submit(first) for _ in range(8)]
    while engine.busy:
        engine.step()
    assert min(choice.cached_tokens for choice in choices[2:]) >= 384


@pytest.mark.parametrize("guarded", [False, True])
def test_salts_keep_caches_apart(fresh, guarded):
    engine = fresh()
    reused = [send(engine, lines(200), 1, guarded, cache_salt=salt)[0] > 0 for salt in (None, "a", "b", "a", None)]
    assert reused == [False, False, False, True, True]


def test_a_salt_is_forgotten_with_its_pages():
    engine = Engine(FakeBackend(pages=4), PLAN, TOKENIZER, CONTEXT, False, 10**6)
    for salt in range(50):
        send(engine, [1, 2], cache_salt=str(salt))
    assert len(engine.scheduler.pool._roots) == 4


def test_the_count_of_held_pages_does_not_show_that_two_sequences_are_alike(fresh):
    held = []
    for other in (letters(130), letters(130, 1)):
        engine = fresh()
        for prompt in (letters(130), other):
            engine.submit(request(prompt, 50, guarded=True))
        for _ in range(9):
            engine.step()
        held.append(engine.scheduler.pool.held)
    assert held[0] == held[1]
