"""One client cannot read another's prompt, fill the queue against it, or take memory without bound."""

import json
import tracemalloc
from contextlib import ExitStack, closing

import pytest
from support.clients import Messages, Responses
from support.serving import CHAT, TEXT, events, serve, until, user

import nextoken
from nextoken.server import completion
from nextoken.server.completion import Completion
from nextoken.server.dialects import DIALECTS
from nextoken.server.endpoint import encode

CODE = "482913"


def cached(server, prompt, **fields):
    route, body = (TEXT, {"prompt": prompt}) if isinstance(prompt, str) else (CHAT, {"messages": prompt})
    return server.json(route, body | {"max_tokens": 1} | fields)["usage"]["prompt_tokens_details"]["cached_tokens"]


def recover(reused, opening):
    """Sixty guesses: each digit in turn is the one for which the most is reused."""
    reused(f"{opening}{CODE}. Keep it safe.")
    code = ""
    for _ in CODE:
        code += max("0123456789", key=lambda digit: reused(f"{opening}{code}{digit}?"))
    return code


@pytest.mark.parametrize("form", [str, user])
def test_sixty_requests_do_not_recover_a_code(server, tiny, form):
    opening = "You work for a bank.\n" * 4 + "The code is "
    assert (
        recover(lambda text: tiny.generate(text, max_tokens=1, cache_salt=form.__name__).cached_tokens, opening) == CODE
    )
    assert recover(lambda text: cached(server, form(text)), opening) == "000000"


@pytest.mark.parametrize("kind", [Responses, Messages])
def test_nor_do_they_in_another_dialect(server, kind):
    client = kind(server.url, "tiny")

    def reused(text):
        client.history[:] = user(text)
        client.ask(max_tokens=1)
        return client.cached[-1]

    assert recover(reused, f"You work for {kind.__name__}.\n" * 4 + "The code is ") == "000000"
    assert client.cached[-1] >= 64


def test_padding_that_ends_a_page_inside_the_code_does_not_help(server):
    for known in range(len(CODE) - 1):
        opening = f"Padding {known}.\n".ljust(128 - known - 1, "x")
        cached(server, f"{opening}{CODE}\nKeep it safe.")
        assert len({cached(server, f"{opening}{CODE[:known]}{digit}\n") for digit in "0123456789"}) == 1


def test_a_next_turn_reuses_the_whole_of_the_last(server):
    messages = user("A conversation of its own")
    first = server.json(CHAT, {"messages": messages, "regex": "[0-9]{90}"})
    messages += [first["choices"][0]["message"], *user("Go on")]
    assert cached(server, messages) == first["usage"]["total_tokens"] - 1


def test_cache_salt(server, tiny):
    text = "A prompt for those who share a salt."
    assert [cached(server, text, cache_salt=salt) > 0 for salt in ("a", "b", None, "a")] == [False, False, False, True]
    assert [tiny.generate(text, max_tokens=1, cache_salt=salt).cached_tokens > 0 for salt in "aba"] == [0, 0, 1]


def test_requests_for_many_choices_leave_room_in_the_queue_and_the_batch(tiny_folder):
    many = {"prompt": "a", "n": 128, "max_tokens": 2000, "ignore_eos": True}
    with serve("-m", tiny_folder, "--threads", 1, "--max-queue", 128) as server, ExitStack() as stack:
        stack.enter_context(closing(server.open(TEXT, many)))
        until(lambda: server.metric("nextoken_sequences_running") == 64)
        assert server.call(TEXT, many).status == 429
        server.json(TEXT, {"prompt": "b", "max_tokens": 1})
        assert server.metric("nextoken_sequences_waiting") >= 64


def finished(model, route, **body):
    dialect = next(kind for kind in DIALECTS if kind.route == route)({"ignore_eos": True, "seed": 0} | body, "tiny")
    made = Completion(model, dialect.conversation)
    made.submit()
    while not made.done:
        model.engine.step()
    return dialect, made


@pytest.mark.parametrize(
    ("route", "body"),
    [
        (CHAT, {"messages": user("a"), "logprobs": True, "top_logprobs": 20}),
        (TEXT, {"prompt": "a" * 20, "echo": True, "logprobs": 20}),
    ],
)
def test_log_probabilities_are_held_compactly(tiny_folder, route, body):
    tiny = nextoken.load(tiny_folder, threads=1, speculate=False)  # a drafter keeps what it has looked up
    finished(tiny, route, max_tokens=2, n=8, **body)
    tracemalloc.start()
    try:
        dialect, made = finished(tiny, route, max_tokens=100, n=8, **body)
        held = tracemalloc.get_traced_memory()[0]
        tracemalloc.reset_peak()
        size = sum(map(len, dialect.body(made)))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert held < 800 * 1000
    assert peak < held + 2 * size


def test_a_backlog_leaves_in_parts_and_whole(server, tiny):
    body = {"prompt": "a", "n": 64, "max_tokens": 20, "logprobs": 1}
    (dialect, made), bursts = finished(tiny, TEXT, stream=True, **body), []
    while not made.closed:
        bursts.append(json.loads(encode(list(dialect.chunks(made)))))
    assert len(bursts) == 3
    sent = events(server.call(TEXT, body | {"stream": True, "ignore_eos": True, "seed": 0}).text)
    for chunks in (sent, [chunk for burst in bursts for chunk in burst]):
        scored = [chunk["choices"][0]["logprobs"] for chunk in chunks]
        assert sum(len(scores["tokens"]) for scores in scored if scores) == 64 * 20


def test_a_request_without_max_tokens_is_never_too_large(tiny, monkeypatch):
    monkeypatch.setattr(completion, "MAX_SCORES", 21 * 4 * 5)
    dialect, made = finished(tiny, CHAT, messages=user("a"), n=4, logprobs=True, top_logprobs=20)
    response = json.loads(b"".join(dialect.body(made)))
    assert response["usage"]["completion_tokens"] == 4 * 5
    assert {choice["finish_reason"] for choice in response["choices"]} == {"length"}
