"""A real model in an agent's loop, through the official clients."""

import json

import pytest
from support.clients import CLIENTS, agent_loop
from support.serving import serve

MODEL = "ibm-granite/granite-4.0-350m"


@pytest.fixture(scope="module")
def granite():
    with serve("-m", MODEL, "--precision", "q8", "--threads", 1, "--no-speculate") as server:
        yield server


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("kind", CLIENTS)
def test_a_loop_with_two_tools_ends_with_the_answer(granite, kind, stream):
    client = kind(granite.url, MODEL)
    *calling, last = agent_loop(client, stream=stream)
    calls = [(name, json.loads(arguments)) for turn in calling for _, name, arguments in turn.calls]
    assert calls == [("get_weather", {"city": "Paris"}), ("get_time", {"city": "Tokyo"})]
    assert last.finish == "stop"
    assert "23" in last.text
    assert "14:05" in last.text
    for earlier, cached in zip(calling, client.cached[1:], strict=True):
        assert cached >= earlier.prompt_tokens + earlier.new_tokens - 1
