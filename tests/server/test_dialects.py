"""Thoughts, calls and history in every chat dialect. The tiny model is steered to say what each test wants."""

import json
import threading

import anthropic
import openai
import pytest
import uvicorn
from hypothesis import given, settings
from hypothesis import strategies as st
from support.clients import CLIENTS, TOOLS, Chat, Messages, Responses, anthropic_tool
from support.serving import CHAT, END, MESSAGES, RESPONSES, Server, user
from support.tool_templates import TAGGED

import nextoken
from nextoken.engine import Sequence
from nextoken.server import listen
from nextoken.server.app import create_app

THINKS = TAGGED.replace(
    "{{ message.content }}",
    "{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}{{ message.content }}",
).replace("assistant\n{% endif %}", "assistant\n<think>{{ '' if enable_thinking else '</think>' }}{% endif %}")
CITY = TOOLS[0]["parameters"]


class Steered(Server):
    """In this process. Each reply is `script`, as far as its grammar allows; `prompt` is the last one's."""

    script = prompt = ""

    def client(self, kind, text="Hello"):
        client = self.clients[kind]
        client.history.clear()
        client.say(text)
        return client


@pytest.fixture(scope="module")
def steered(tiny_folder):
    model, choose = nextoken.load(tiny_folder, chat_template=THINKS, threads=1, speculate=False), Sequence.choose

    def steer(sequence, logits):
        server.prompt = b"".join(map(model.tokenizer.token_bytes, sequence.request.prompt)).decode()
        if server.failure and len(sequence.tokens) > len(sequence.request.prompt) + 5:
            assert server.failure.wait(60)
            raise nextoken.CapacityError("It broke.")
        logits = logits.copy()
        logits[[*model.encode(server.script), END][len(sequence.tokens) - len(sequence.request.prompt)]] += 1000
        choose(sequence, logits)

    with pytest.MonkeyPatch.context() as patch, listen.bind("127.0.0.1", 0) as listener:
        patch.setattr(Sequence, "choose", steer)
        server = Steered(listener.getsockname()[1])
        server.failure, server.clients = None, {kind: kind(server.url, "tiny") for kind in CLIENTS}
        running = uvicorn.Server(uvicorn.Config(create_app({"tiny": model}), log_level="warning", ws="none"))
        (thread := threading.Thread(target=running.run, args=([listener],))).start()
        yield server
        running.should_exit = True
        thread.join()


def calling(*cities):
    calls = ({"name": "get_weather", "arguments": {"city": city}} for city in cities)
    return "\n".join(f"<tool_call>\n{json.dumps(call, ensure_ascii=False)}\n</tool_call>" for call in calls)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("kind", CLIENTS)
def test_thought_text_and_calls_come_apart_and_go_back(steered, kind, stream):
    steered.script, client = f"No <tool_call> yet.</think>Wait.{calling('Oslo', 'Köln')}", steered.client(kind)
    turn = client.ask(stream, 400, thinking=True, tools=TOOLS)
    assert (turn.thought, turn.text, turn.finish) == ("No <tool_call> yet.", "Wait.", "tool_calls")
    assert [call[1:] for call in turn.calls] == [("get_weather", f'{{"city": "{city}"}}') for city in ("Oslo", "Köln")]
    client.report([(turn.calls[0][0], "Rain"), (turn.calls[1][0], "Fog")])
    steered.script = "Wet."
    assert client.ask(stream, tools=TOOLS)[:4] == ("", "Wet.", [], "stop")
    places = [steered.prompt.index(text) for text in ("Hello", "yet.</think>", "Wait.", "Oslo", "Köln", "Rain", "Fog")]
    assert places == sorted(places)
    assert steered.prompt.count("assistant") == 2


@pytest.mark.parametrize("kind", CLIENTS)
def test_a_schema_or_a_required_call_comes_after_the_thought(steered, kind):
    steered.script = 'Free text.</think>{"city": "Oslo"}'
    assert steered.client(kind).ask(thinking=True, schema=CITY)[:2] == ("Free text.", '{"city": "Oslo"}')
    steered.script = "Hm.</think>X" + calling("Oslo")[1:]
    turn = steered.client(kind).ask(thinking=True, tools=TOOLS, required=True, logit_bias={"27": 100})  # "<"
    assert (turn.thought, turn.text, len(turn.calls)) == ("Hm.", "", 1)


WORDS = st.lists(st.sampled_from(["a", " ", "\n", "é", "😀", '"', "\\", "{", "}", "<", "<tool"]), max_size=5).map(
    "".join
)


@pytest.mark.parametrize("kind", CLIENTS)
@settings(max_examples=20, deadline=None, derandomize=True, database=None)
@given(thought=st.none() | WORDS, text=WORDS, cities=st.lists(WORDS, max_size=2), cut=st.randoms(use_true_random=True))
def test_a_reply_cut_anywhere_streams_the_same_and_is_taken_back(steered, kind, thought, text, cities, cut):
    steered.script = ("" if thought is None else f"{thought}</think>") + text + calling(*cities)
    options = {"max_tokens": cut.randint(0, len(steered.script.encode()) + 2), "thinking": thought is not None}
    turns, prompts = [], []
    for stream in (False, True):
        client = steered.client(kind)
        turns.append(turn := client.ask(stream, tools=TOOLS[:1], **options))
        client.report([(id, "Rain") for id, _, _ in turn.calls])
        client.say("Go on.")
        client.ask(max_tokens=1, tools=TOOLS[:1], thinking=options["thinking"])
        prompts.append(steered.prompt)
    assert turns[0] == turns[1]
    assert prompts[0] == prompts[1]
    assert turn.thought in steered.prompt
    assert turn.text in steered.prompt
    assert steered.prompt.count("Rain") == len(turn.calls)


@pytest.mark.parametrize(
    ("route", "body"),
    [
        (CHAT, {"messages": [{"role": "system", "content": "A\nB"}, *user("C\nD")]}),
        (RESPONSES, {"instructions": "A\nB", "input": "C\nD"}),
        (
            RESPONSES,
            {
                "input": [{"role": "developer", "content": "A\nB"}, *user([{"type": "input_text", "text": "C\nD"}])],
                "include": ["reasoning.encrypted_content"],
                "reasoning": {"summary": "auto"},
                "text": {"verbosity": "medium"},
                "store": False,
                "previous_response_id": None,
            },
        ),
        (
            f"{MESSAGES}?beta=true",
            {
                "system": [{"type": "text", "text": text, "cache_control": {"type": "ephemeral"}} for text in "AB"],
                "messages": user("C") + user("D"),
                "metadata": {"user_id": "u"},
                "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            },
        ),
    ],
)
def test_every_dialect_makes_the_same_prompt(steered, route, body):
    steered.script = ""
    steered.json(route, body)
    assert "system\nA\nB<|im_end|>\n<|im_start|>user\nC\nD<|im_end|>" in steered.prompt


@pytest.mark.parametrize("kind", CLIENTS)
def test_a_value_that_breaks_its_schema_is_an_error(steered, kind):
    steered.script = '"ab"'
    with pytest.raises((openai.UnprocessableEntityError, anthropic.UnprocessableEntityError)):
        steered.client(kind).ask(schema={"type": "string", "pattern": r"^(a|b)\1$"})


def test_an_anthropic_call_with_any_kind_of_value_may_be_cut_anywhere(steered):
    arguments = {"a": [-1.5e-7, True, None, {"b": "\n"}]}
    steered.script = f"<tool_call>\n{json.dumps({'name': 'f', 'arguments': arguments})}\n</tool_call>"
    body = {"messages": user("Go"), "tools": [{"name": "f", "input_schema": {"type": "object"}}]}
    for cut in range(38, len(steered.script) - 12):
        blocks = steered.json(MESSAGES, body | {"max_tokens": cut})["content"]
        assert all(block["input"].keys() <= {"a"} for block in blocks)
    assert blocks[0]["input"] == arguments


def test_a_final_message_is_continued(steered):
    steered.script, messages = " blue", [*user("Sky?"), {"role": "assistant", "content": "It is"}]
    body = {"messages": messages, "continue_final_message": True, "add_generation_prompt": False}
    assert steered.json(CHAT, body)["choices"][0]["message"]["content"] == " blue"
    assert steered.prompt.endswith("It is")
    assert steered.json(MESSAGES, {"messages": messages})["content"] == [{"type": "text", "text": " blue"}]
    assert steered.prompt.endswith("It is")


def test_anthropics_stop_sequence_hidden_thought_failed_tool_and_count(steered):
    steered.script, api = "one, two</think>one, two", steered.client(Messages).api
    use = {"type": "tool_use", "id": "1", "name": "get_time", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": "No clock", "is_error": True}
    messages = [*user("When?"), {"role": "assistant", "content": [use]}, *user([result])]
    options = {"model": "tiny", "messages": messages, "tools": list(map(anthropic_tool, TOOLS))}
    options["thinking"] = {"type": "enabled", "budget_tokens": 1024, "display": "omitted"}
    reply = api.messages.create(max_tokens=99, stop_sequences=["x", ","], **options)
    assert (reply.stop_reason, reply.stop_sequence) == ("stop_sequence", ",")
    assert (reply.content[0].thinking, reply.content[1].text) == ("", "one")
    assert reply.usage.output_tokens_details.thinking_tokens == reply.usage.output_tokens - len("one,")
    assert "Error:\nNo clock" in steered.prompt
    switched = steered.json(MESSAGES, {"messages": messages, "chat_template_kwargs": {"enable_thinking": True}})
    assert switched["content"][0]["thinking"] == "one, two"
    read = reply.usage.input_tokens + reply.usage.cache_read_input_tokens
    assert api.messages.count_tokens(**options).input_tokens == read
    assert api.messages.count_tokens(model="tiny", messages=user("a" * 5000)).input_tokens > 5000


@pytest.mark.parametrize(
    ("kind", "create"),
    [
        (Chat, lambda api, **options: api.chat.completions.create(messages=user("Hello"), **options)),
        (Responses, lambda api, **options: api.responses.create(input="Hello", **options)),
        (Messages, lambda api, **options: api.messages.create(messages=user("Hello"), max_tokens=99, **options)),
    ],
)
def test_a_stream_that_fails_raises_in_its_client(steered, monkeypatch, kind, create):
    monkeypatch.setattr(steered, "failure", threading.Event())
    steered.script = "A reply that will not end."
    stream = create(steered.client(kind).api, model="tiny", stream=True)
    steered.failure.set()
    with pytest.raises((openai.APIError, anthropic.APIError), match="It broke"):
        list(stream)
