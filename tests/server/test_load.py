"""Many clients at once, a small cache, clients that leave, and a long mixed run."""

import asyncio
import json
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psutil
import pytest
from support.serving import CHAT, TEXT, events, serve, until, user
from support.tool_templates import WEATHER

import nextoken
from nextoken.server.app import create_app

ENDLESS = {"prompt": "a", "max_tokens": 2000, "ignore_eos": True, "n": 32}


def story(number):
    text = f"Story {number}. " + "Once upon a time. " * (number % 8)
    return {"messages": user(text), "seed": number, "max_tokens": 80, "logprobs": True, "top_logprobs": 2}


@pytest.fixture(scope="module")
def cramped(tiny_folder, tiny):
    """Room for 1,024 positions, and for 40 replies in the queue."""
    cache = 16 * tiny.engine.backend.layout.least_bytes
    with serve("-m", tiny_folder, "--threads", 1, "--cache-bytes", cache, "--max-queue", 40) as server:
        yield server


def test_the_same_reply_alone_among_others_after_a_cached_prefix_and_in_a_full_cache(server, cramped):
    alone = [server.json(CHAT, story(number)) for number in range(16)]
    for target in (server, cramped):
        with ThreadPoolExecutor(16) as pool:
            together = list(pool.map(target.json, [CHAT] * 16, map(story, range(16))))
        assert [response["choices"] for response in together] == [response["choices"] for response in alone]
    again = server.json(CHAT, story(7))
    assert again["choices"] == alone[7]["choices"]
    assert again["usage"]["prompt_tokens_details"]["cached_tokens"] > 128


def test_a_reply_that_outgrows_the_whole_cache_is_an_error_not_a_cut(cramped):
    body = {"prompt": "a" * 1000, "max_tokens": 100, "ignore_eos": True}
    assert cramped.call(TEXT, body).status == 400
    response = cramped.call(TEXT, body | {"stream": True})
    last = events(response.text)[-1] if response.status == 200 else json.loads(response.text)
    assert "cache_bytes" in last["error"]["message"]


def test_a_full_queue_refuses_and_harms_nobody(cramped):
    expected = cramped.json(CHAT, story(1))["choices"]
    with closing(cramped.open(TEXT, ENDLESS | {"max_tokens": 900})):
        until(lambda: cramped.metric("nextoken_sequences_running"))
        waiting = cramped.open(CHAT, story(1))
        response = cramped.call(TEXT, ENDLESS)
        assert (response.status, response.getheader("retry-after")) == (429, "1")
        assert json.loads(response.text)["error"]["type"] == "rate_limit_error"
    with closing(waiting):
        assert json.load(waiting.getresponse())["choices"] == expected


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_pages(server, stream):
    before = server.metric("nextoken_request_seconds_count"), server.metric("nextoken_completion_tokens_total")
    with closing(server.open(TEXT, ENDLESS | {"stream": stream})):
        until(lambda: server.metric("nextoken_cache_pages_held"))
    server.wait_idle()
    until(lambda: server.metric("nextoken_request_seconds_count") > before[0])
    assert server.metric("nextoken_completion_tokens_total") - before[1] < 32 * 2000


def test_work_stops_within_a_step_of_a_disconnect(tiny_folder, monkeypatch):
    """In this process, so that the client can leave during a known step."""
    model = nextoken.load(tiny_folder, speculate=False)
    app, step, steps = create_app(model), model.engine.backend.step, []

    async def exchange():
        inbox, loop = asyncio.Queue(), asyncio.get_running_loop()
        inbox.put_nowait({"type": "http.request", "body": json.dumps(ENDLESS | {"n": 1}).encode()})

        def counted(*arguments):
            steps.append(model.engine.scheduler.running[0])
            if len(steps) == 5:
                loop.call_soon_threadsafe(inbox.put_nowait, {"type": "http.disconnect"})
                until(lambda: steps[0].cancelled)
            return step(*arguments)

        monkeypatch.setattr(model.engine.backend, "step", counted)
        scope = {
            "type": "http",
            "method": "POST",
            "path": TEXT,
            "query_string": b"",
            "headers": [(b"host", b"localhost")],
        }
        await app(scope, inbox.get, asyncio.Queue().put)
        await asyncio.to_thread(until, lambda: not model.engine.busy and not model.engine.scheduler.pool.held)

    asyncio.run(exchange())
    assert len(steps) == 5


def visit(server, number):
    """One request of a random kind; its status, or "left"."""
    chance = random.Random(number)
    text = "Shared opening. " * chance.randrange(6) + str(chance.randrange(50))
    path, body = chance.choice([(CHAT, {"messages": user(text), "logprobs": True}), (TEXT, {"prompt": text})])
    body |= {"max_tokens": chance.randrange(12), "stream": chance.random() < 0.5, "n": chance.choice([1, 1, 1, 3])}
    kind = chance.random()
    if kind < 0.15:
        with closing(server.open(path, body | {"max_tokens": 500, "ignore_eos": True})) as connection:
            if body["stream"] and chance.random() < 0.7:
                connection.getresponse().close()
        return "left"
    if kind < 0.35:
        names = "messages prompt stop tools tool_choice response_format regex logit_bias seed top_p n model echo"
        junk = [-1, 1e400, 2**70, "", "\ud800", "(", [], [[]], [{}], {}, {"type": []}, [{"role": []}], True]
        body[chance.choice(names.split())] = chance.choice(junk)
    elif kind < 0.45:
        body["regex"] = f"[a-z]{{{chance.randrange(40)}}}"
    elif kind < 0.5:
        body |= {"tools": [WEATHER], "tool_choice": "required"} if path == CHAT else {"echo": True, "logprobs": 2}
    response = server.call(path, body)
    if response.status == 200 and body["stream"]:
        assert not any("error" in event for event in events(response.text))
    return response.status


def test_two_thousand_mixed_requests(cramped):
    expected, statuses, memory = cramped.json(CHAT, story(3))["choices"], Counter(), []
    with ThreadPoolExecutor(12) as pool:
        for start in range(0, 2000, 500):
            statuses.update(pool.map(visit, [cramped] * 500, range(start, start + 500)))
            cramped.wait_idle()  # which includes that no page is held
            memory.append(psutil.Process(cramped.process.pid).memory_info().rss)
    print(statuses, [f"{size / 1e6:.1f} MB" for size in memory])
    assert statuses.keys() <= {200, 400, 404, 429, "left"}
    assert min(statuses[200] / 5, statuses[400], statuses["left"]) > 200
    assert memory[-1] - memory[0] < 8e6
    assert cramped.json(CHAT, story(3))["choices"] == expected
    assert "failed" not in cramped.log.read_text()
