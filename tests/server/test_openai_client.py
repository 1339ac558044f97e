"""The official client, against a real server process."""

import json
import shutil
from typing import Literal

import numpy as np
import openai
import pydantic
import pytest
from support.serving import CHAT, END, MESSAGES, RESPONSES, TEXT, events, serve, user
from support.tiny import in_float64, logits_of
from support.tool_templates import CLOCK, TAGGED, WEATHER

from nextoken.sampling import log_softmax

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # what the client says of /v1/completions

OPENAI_DEFAULTS = {"temperature": 1, "top_k": 0, "top_p": 1, "repetition_penalty": 1}


def chat(client, text="Hello", **options):
    return client.chat.completions.create(model="tiny", messages=user(text), **{"max_tokens": 12} | options)


def test_models(client):
    assert [model.id for model in client.models.list()] == ["tiny"]
    assert client.models.retrieve("tiny").owned_by == "nextoken"


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0},
        {"top_p": 0.5, "temperature": 1.5},
        {"presence_penalty": 2.0, "frequency_penalty": -1.0},
        {"logit_bias": {"65": 5, "66": 4}},
        {"top_k": 3, "min_p": 0.2, "repetition_penalty": 1.5},
    ],
)
def test_replies_are_the_python_apis_with_openais_defaults(client, tiny, options):
    settings = OPENAI_DEFAULTS | options | {"seed": 7}
    expected = tiny.chat("Hello", max_tokens=40, **settings)
    response = chat(client, max_tokens=40, seed=7, extra_body=options)
    assert response.choices[0].message.content == expected.text
    assert response.choices[0].finish_reason == expected.finish_reason
    assert (response.usage.prompt_tokens, response.usage.completion_tokens) == (
        expected.prompt_tokens,
        len(expected.ids),
    )
    completion = client.completions.create(model="tiny", prompt="Hello", seed=7, extra_body=options)
    assert completion.choices[0].text == tiny.generate("Hello", max_tokens=16, **settings).text


@pytest.mark.parametrize(
    ("sent", "means"),
    [
        ({"stop": ""}, {}),
        ({"stop": ["", "a"]}, {"stop": "a"}),
        ({"top_p": 0}, {"temperature": 0}),
        ({"max_tokens": -1, "regex": "a{30}"}, {"max_tokens": 99, "regex": "a{30}"}),
        *(
            ({"response_format": {"type": "json_schema", "json_schema": named}}, {"response_format": format})
            for named, format in [
                ({"name": "x"}, {"type": "json_object"}),
                ({"schema": {"type": "object"}, "strict": False}, {"type": "json_object"}),
            ]
        ),
    ],
)
def test_values_that_other_servers_take(server, sent, means):
    for route, body in ((CHAT, {"messages": user("Hello")}), (TEXT, {"prompt": "Hello"})):
        first, second = (server.json(route, body | {"seed": 1, "max_tokens": 20} | fields) for fields in (sent, means))
        assert first["choices"] == second["choices"]


def test_history_with_null_content_or_a_refusal(server):
    def prompt_tokens(**said):
        messages = [*user("Hello"), {"role": "assistant", **said}, *user("Please")]
        return server.json(CHAT, {"messages": messages, "max_tokens": 1})["usage"]["prompt_tokens"]

    assert prompt_tokens(content=None) == prompt_tokens(content="")
    refusals = {"content": None, "refusal": "No."}, {"content": [{"type": "refusal", "refusal": "No."}]}
    assert {prompt_tokens(**said) for said in refusals} == {prompt_tokens(content="No.")}


def test_a_models_own_settings_fill_what_is_left_out(tiny, tiny_folder, tmp_path):
    folder, own = shutil.copytree(tiny_folder, tmp_path / "own"), {"temperature": 0.3, "top_k": 5}
    settings = folder / "generation_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | own | {"do_sample": True}))
    with serve("-m", folder, "--threads", 1) as server:
        for sent in ({}, {"temperature": 1.5}, {"top_k": 0}, {"temperature": 0}):
            expected = tiny.chat("Hello", max_tokens=30, seed=3, **OPENAI_DEFAULTS | own | sent).text
            body = {"messages": user("Hello"), "max_tokens": 30, "seed": 3} | sent
            assert server.json(CHAT, body)["choices"][0]["message"]["content"] == expected
            assert server.json(MESSAGES, body)["content"][0]["text"] == expected
        assert server.json(RESPONSES, {"input": "Hello", "max_output_tokens": 1})["temperature"] == 0.3


def test_the_reported_seed_repeats_a_reply(client):
    first = chat(client)
    assert chat(client, seed=first.seed).choices == first.choices
    assert chat(client).seed != first.seed


def test_a_stream_joins_to_the_whole_response(client):
    options = {"n": 3, "seed": 1, "logprobs": True, "top_logprobs": 2, "max_tokens": 30}
    whole = chat(client, **options)
    assert len({choice.message.content for choice in whole.choices}) == 3
    *chunks, last = chat(client, stream=True, stream_options={"include_usage": True}, **options)
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    for choice in whole.choices:
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert own[0].delta.role == "assistant"
        assert "".join(part.delta.content or "" for part in own) == choice.message.content
        assert [item for part in own if part.logprobs for item in part.logprobs.content] == choice.logprobs.content
        assert [part.finish_reason for part in own] == [None] * (len(own) - 1) + [choice.finish_reason]


def test_a_text_stream_joins_to_the_whole_response(server):
    body = {"prompt": ["ab", "cd"], "n": 2, "seed": 3, "echo": True, "logprobs": 1}
    whole = server.json(TEXT, body)
    parts = [chunk["choices"][0] for chunk in events(server.call(TEXT, body | {"stream": True}).text)]
    assert [choice["text"][:2] for choice in whole["choices"]] == ["ab", "ab", "cd", "cd"]
    assert whole["usage"]["prompt_tokens"] == 4
    for choice in whole["choices"]:
        own = [part for part in parts if part["index"] == choice["index"]]
        assert "".join(part["text"] for part in own) == choice["text"]
        for key, values in choice["logprobs"].items():
            assert [value for part in own if part["logprobs"] for value in part["logprobs"][key]] == values


def test_stop(client):
    response = chat(client, stop=["cd"], extra_body={"regex": "abcdef"})
    assert (response.choices[0].message.content, response.choices[0].finish_reason) == ("ab", "stop")


def test_usage_counts_cached_tokens(client):
    text = "A prompt that nothing else uses. " * 6
    assert chat(client, text).usage.prompt_tokens_details.cached_tokens < 30
    again = chat(client, text).usage
    assert again.prompt_tokens_details.cached_tokens == again.prompt_tokens - 1


def test_logprobs_are_the_models_own(client, tiny):
    letter = tiny.encode("A")[0]
    response = chat(client, logprobs=True, top_logprobs=3, logit_bias={letter: 100}, frequency_penalty=1, max_tokens=3)
    expected = log_softmax(tiny.logits([*tiny.chat_prompt("Hello"), letter, letter]))[-3:]
    for item, row in zip(response.choices[0].logprobs.content, expected, strict=True):
        assert (item.token, item.bytes, item.logprob) == ("A", [65], pytest.approx(row[letter], abs=1e-4))
        assert [top.logprob for top in item.top_logprobs] == pytest.approx(np.sort(row)[:-4:-1], abs=1e-4)


def test_echo_gives_the_log_probabilities_of_transformers(server, tiny, tiny_folder):
    text = "né 1, 2. " * 40  # longer than one step
    ids = tiny.encode(text)
    expected = log_softmax(logits_of(in_float64(tiny_folder), ids))[np.arange(len(ids) - 1), ids[1:]]
    for prompt in (text, ids):  # the second time, the prefix is in the cache
        (choice,) = server.json(TEXT, {"prompt": prompt, "echo": True, "logprobs": 0, "max_tokens": 0})["choices"]
        scores = choice["logprobs"]
        assert (choice["text"], scores["token_logprobs"][0], scores["top_logprobs"][0]) == (text, None, None)
        assert scores["token_logprobs"][1:] == pytest.approx(expected, abs=2e-3)
        assert (scores["tokens"][:4], scores["text_offset"][:5]) == (["n", "\\xc3", "\\xa9", " "], [0, 1, 1, 2, 3])


@pytest.mark.parametrize("bias", [100, -100])
def test_echo_has_one_entry_after_the_prompt_even_if_it_is_the_end_token(server, bias):
    body = {"prompt": [[1, 2, 3]], "echo": True, "logprobs": 1, "max_tokens": 1, "logit_bias": {END: bias}}
    assert len(server.json(TEXT, body)["choices"][0]["logprobs"]["token_logprobs"]) == 4


class Pet(pydantic.BaseModel):
    kind: Literal["cat", "dog"]
    legs: int = pydantic.Field(ge=0, le=8)


def test_structured_output(client):
    response = client.chat.completions.parse(model="tiny", messages=user("A pet"), response_format=Pet, n=4)
    assert all(isinstance(choice.message.parsed, Pet) for choice in response.choices)
    closing = {"92": 100}  # "}"
    assert chat(client, response_format={"type": "json_object"}, logit_bias=closing).choices[0].message.content == "{}"


def test_tool_calls_whole_streamed_and_answered(client):
    options = {
        "tools": [WEATHER, CLOCK],
        "tool_choice": "required",
        "seed": 2,
        "max_tokens": 900,
        "logit_bias": {END: 2},
    }
    (choice,) = chat(client, **options).choices
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    with client.chat.completions.stream(model="tiny", messages=user("Hello"), **options) as stream:
        (streamed,) = stream.get_final_completion().choices

    def calls(message):
        return [(call.id, call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls]

    assert calls(streamed.message) == calls(choice.message)
    results = [{"role": "tool", "tool_call_id": call.id, "content": "fine"} for call in choice.message.tool_calls]
    messages = [*user("Hello"), choice.message, *results]
    answer = client.chat.completions.create(
        model="tiny", messages=messages, tools=[WEATHER, CLOCK], tool_choice="none", max_tokens=4
    )
    assert answer.choices[0].message.tool_calls is None


def test_a_call_that_is_cut_short_says_length(client):
    named = {"type": "function", "function": {"name": "get_weather"}}
    (choice,) = chat(client, tools=[WEATHER], tool_choice=named, max_tokens=54).choices
    assert choice.finish_reason == "length"
    assert choice.message.tool_calls[0].function.arguments.startswith('{"c')


def test_errors(client):
    with pytest.raises(openai.BadRequestError) as caught:
        chat(client, verbosity="high", stream=True)
    assert (caught.value.param, caught.value.type) == ("verbosity", "invalid_request_error")
    with pytest.raises(openai.NotFoundError) as caught:
        client.completions.create(model="other", prompt="a")
    assert caught.value.code == "model_not_found"


def test_a_real_model_calls_a_tool_through_a_template_file(tmp_path):
    (template := tmp_path / "tools.jinja").write_text(TAGGED)
    with serve("--chat-template", template) as server:
        body = {"messages": user("What is the weather in Paris?"), "temperature": 0, "max_tokens": 40}
        (choice,) = server.json(CHAT, body | {"tools": [WEATHER], "tool_choice": "get_weather"})["choices"]
    assert choice["message"]["tool_calls"][0]["function"] == {"name": "get_weather", "arguments": '{"city": "Paris"}'}
