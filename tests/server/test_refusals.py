"""What the server refuses, and that it says why."""

import base64
import json
import socket

import pytest
from support.cli import run_cli
from support.serving import CHAT, CONTEXT, MESSAGES, RESPONSES, TEXT, serve, user
from support.tool_templates import WEATHER

from nextoken import NextokenError
from nextoken.server.dialects import Messages, Responses
from nextoken.server.guard import MAX_BODY, Guard

HELLO = {"messages": user("Hello"), "max_tokens": 2}
ROUTES = [
    ("/health", None),
    ("/metrics", None),
    ("/v1/models", None),
    (TEXT, {"prompt": "RAG"}),
    (CHAT, HELLO),
    (RESPONSES, {"input": "Hello", "max_output_tokens": 2}),
    (MESSAGES, HELLO),
    (f"{MESSAGES}/count_tokens", HELLO),
    ("/x", None),
]


def refusal(response, status):
    assert response.status == status, response.text
    error = json.loads(response.text)["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return error


def guarded(response, path, status, code):
    """The guard's refusal is in the shape of the API that was asked."""
    if not path.startswith(MESSAGES):
        return refusal(response, status)["code"] == code
    return anthropic_refusal(response, status)["type"] == {401: "authentication_error", 403: "permission_error"}[status]


def anthropic_refusal(response, status):
    assert response.status == status, response.text
    body = json.loads(response.text)
    assert (body["type"], body["error"].keys()) == ("error", {"type", "message"})
    return body["error"]


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {}


def schema(value):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": value}}}


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"audio": {"voice": "alloy"}}, "audio"),
        ({"modalities": ["text", "audio"]}, "modalities"),
        ({"functions": [{"name": "f"}]}, "functions"),
        ({"web_search_options": {}}, "web_search_options"),
        ({"typical_p": 0.5}, "typical_p"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": float("nan")}, "temperature"),
        ({"temperature": "hot"}, "temperature"),
        ({"top_p": -0.5}, "top_p"),
        ({"n": 129}, "n"),
        ({"reasoning_effort": "some"}, "reasoning_effort"),
        ({"add_generation_prompt": False}, "add_generation_prompt"),
        ({"continue_final_message": True}, "continue_final_message"),
        ({"response_format": {"type": "json_schema", "schema": {}}}, "response_format"),
        ({"max_tokens": 1.5}, "max_tokens"),
        ({"max_completion_tokens": 3}, "max_tokens"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"logit_bias": {"99999": 1}}, "logit_bias"),
        ({"stop": [1]}, "stop"),
        ({"regex": "("}, "regex"),
        ({"regex": "a", "ignore_eos": True}, "ignore_eos"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": [WEATHER], "tool_choice": {"type": "function", "function": {"name": "x"}}}, "tool_choice"),
        ({"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs"),
        ({"response_format": {"type": "yaml"}}, "response_format"),
        (schema({"type": "thing"}), "response_format"),
        (schema({"description": "x" * 200_000}), "response_format"),
    ],
)
def test_a_bad_or_unsupported_field_is_named(server, fields, named):
    error = refusal(server.call(CHAT, HELLO | fields), 400)
    assert error["param"] == named
    assert named in error["message"]


@pytest.mark.parametrize(
    ("fields", "says"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id is not supported. Nothing is stored"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"background": True}, "background"),
        ({"truncation": "auto"}, "truncation"),
        ({"include": ["message.output_text.logprobs"]}, "logprobs"),
        ({"tools": [{"type": "web_search"}]}, "tools.0 is 'web_search'"),
        ({"tool_choice": {"type": "function", "name": "f"}}, "tool_choice"),
        ({"input": [{"type": "item_reference", "id": "1"}]}, "item_reference"),
        ({"input": user([{"type": "input_image", "image_url": "data:,"}])}, "input_image"),
        ({"input": [{"type": "function_call", "name": "f"}]}, "call_id"),
        ({"input": []}, "input"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": "thing"}}}}, "text.format"),
        ({"text": {"verbosity": "high"}}, "text.verbosity"),
    ],
)
def test_what_responses_refuses(server, fields, says):
    assert says in refusal(server.call(RESPONSES, {"input": "Hello"} | fields), 400)["message"]


@pytest.mark.parametrize(
    ("fields", "says"),
    [
        ({"container": "c"}, "container"),
        ({"mcp_servers": [{"type": "url"}]}, "mcp_servers"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "context_management"),
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, "tools.0 is 'bash_20250124'"),
        ({"thinking": {"type": "between_tools"}}, "thinking.type"),
        ({"messages": user([{"type": "image", "source": {}}])}, "'image'"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "'tool'"),
        ({"messages": []}, "messages"),
        ({"messages": user("\ud800")}, "Unicode"),
        ({"messages": user("a" * 4_000_000)}, "context"),
    ],
)
def test_what_messages_refuses(server, fields, says):
    for path in (MESSAGES, f"{MESSAGES}/count_tokens"):
        error = anthropic_refusal(server.call(path, HELLO | fields), 400)
        assert (error["type"], says in error["message"]) == ("invalid_request_error", True), error


def spoiled(value, junk):
    """Copies with `junk` in each place in turn."""
    yield junk
    if isinstance(value, dict):
        yield from (value | {key: copy} for key, item in value.items() for copy in spoiled(item, junk))
    elif isinstance(value, list):
        yield from ([*value[:i], copy, *value[i + 1 :]] for i, item in enumerate(value) for copy in spoiled(item, junk))


@pytest.mark.parametrize(
    ("kind", "body"),
    [
        (
            Responses,
            {
                "input": [
                    *user([{"type": "input_text", "text": "a"}]),
                    {"type": "reasoning", "summary": [{"type": "summary_text", "text": "b"}]},
                    {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"},
                    {"type": "function_call_output", "call_id": "1", "output": "c"},
                ],
                "tools": [{"type": "function", "name": "f"}],
                "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "f"}]},
                "text": {"format": {"type": "json_schema", "schema": {}}},
            },
        ),
        (
            Messages,
            {
                "system": "a",
                "messages": [
                    *user("a"),
                    {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "f", "input": {}}]},
                    *user([{"type": "tool_result", "tool_use_id": "1", "content": "c"}]),
                ],
                "tools": [{"name": "f", "input_schema": {}}],
                "tool_choice": {"type": "tool", "name": "f"},
                "stop_sequences": ["a"],
            },
        ),
    ],
)
def test_junk_anywhere_is_taken_or_explained(tiny, kind, body):
    kind(body, "tiny").prepare(tiny)
    refused = 0
    for junk in (None, "", "\ud800", -1, [], [{}], {"type": []}):
        for copy in list(spoiled(body, junk))[1:]:
            try:
                kind(copy, "tiny").prepare(tiny)
            except NextokenError:
                refused += 1
    assert refused > 100


def test_anthropics_other_errors(server):
    assert anthropic_refusal(server.call(MESSAGES, HELLO | {"model": "other"}), 404)["type"] == "not_found_error"
    assert anthropic_refusal(server.call(f"{MESSAGES}/batches", HELLO), 404)["type"] == "not_found_error"
    assert anthropic_refusal(server.call(MESSAGES, b" " * (MAX_BODY + 1)), 413)["type"] == "request_too_large"


@pytest.mark.parametrize("fields", [{"suffix": "end"}, {"best_of": 2}, {"prompt": ["a"] * 65, "n": 2}])
def test_unsupported_text_fields(server, fields):
    assert refusal(server.call(TEXT, {"prompt": "a"} | fields), 400)["param"] in fields


def test_fields_that_change_nothing_are_accepted(server):
    server.json(CHAT, HELLO | {"user": "u", "store": False, "audio": None, "modalities": ["text"], "tools": []})
    server.json(TEXT, {"prompt": "a", "best_of": 1, "suffix": None, "model": "tiny", "top_k": -1})


@pytest.mark.parametrize(
    ("path", "body", "says"),
    [
        (CHAT, b"{", "not valid JSON"),
        (CHAT, b"\xff\xfe\xfd", "not valid JSON"),
        (CHAT, b"[]", "JSON object"),
        (CHAT, b"[" * 100_000, "nested"),
        (CHAT, {}, "messages"),
        (CHAT, {"messages": user([{"type": "image_url", "image_url": {}}])}, "image_url"),
        (CHAT, {"messages": user("\ud800")}, "Unicode"),
        (CHAT, HELLO | schema(nested(70)), "nested"),
        (TEXT, {"prompt": [999]}, "999"),
        (TEXT, {"prompt": {"a": 1}}, "token ids"),
        (TEXT, {"prompt": [[1], 2]}, "token ids"),
        (TEXT, {"prompt": ["a" * CONTEXT] * 60, "echo": True, "logprobs": 20}, "limit"),
        (TEXT, {"prompt": "a", "n": 128, "max_tokens": 2000, "logprobs": 20}, "limit is 95,238"),
        (TEXT, {"prompt": "a", "cache_salt": ""}, "cache_salt"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_body(server, path, body, says):
    assert says in refusal(server.call(path, body), 400)["message"]


@pytest.mark.parametrize("length", [CONTEXT + 1, 4_000_000])
def test_an_over_long_prompt(server, length):
    error = refusal(server.call(TEXT, {"prompt": "a" * length}), 400)
    assert error["code"] == "context_length_exceeded"
    assert str(CONTEXT) in error["message"]


def test_an_oversized_body(server):
    refusal(server.call(TEXT, b" " * (MAX_BODY + 1)), 413)
    refusal(server.call(TEXT, iter([b" " * (1 << 20)] * 9)), 413)  # chunked, so of no declared length


@pytest.mark.parametrize("name", ["toy", "openai-community/gpt2", "."])
def test_no_other_model_is_loaded(server, tiny_folder, name):
    for model in (name, str(tiny_folder)):
        assert refusal(server.call(TEXT, {"prompt": "a", "model": model}), 404)["code"] == "model_not_found"


@pytest.mark.parametrize(("path", "body"), ROUTES)
def test_a_foreign_host_or_origin(server, path, body):
    for host in ("example.test", "localhost.example.test:80", "example.test@localhost", "192.0.2.1"):
        assert guarded(server.call(path, body, {"Host": host}), path, 403, "foreign_host")
    for origin in ("http://example.test", "null", "http://127.0.0.1:1"):
        assert guarded(server.call(path, body, {"Origin": origin}), path, 403, "foreign_origin")


def test_its_own_names_pass_without_cors(server):
    for host in ("localhost:9", "[::1]:9"):
        response = server.call("/health", None, {"Host": host, "Origin": f"http://{host}"})
        assert (response.status, response.getheader("access-control-allow-origin")) == (200, None)


@pytest.fixture(scope="module")
def keyed():
    with serve("-m", "toy", "--allow-origin", "http://app.test", "--allow-host", "models.test", key="sesame") as server:
        yield server


@pytest.mark.parametrize(("path", "body"), ROUTES)
def test_the_key_guards_every_route(keyed, path, body):
    for offered in (None, "Bearer", "Bearer sesam", "sesame", "Basic !", "Bearer sésame"):
        assert guarded(keyed.call(path, body, {"Authorization": offered}), path, 401, "invalid_api_key")
    for offered in ("Bearer sesame", "Basic " + base64.b64encode(b"anyone:sesame").decode()):
        assert keyed.call(path, body, {"Authorization": offered}).status != 401
    for offered, refused in (("sesame", False), ("sesam", True), ("", True)):
        assert (keyed.call(path, body, {"Authorization": None, "x-api-key": offered}).status == 401) == refused


def test_hosts_and_origins_that_were_allowed(keyed):
    asking = {"Origin": "http://app.test", "Access-Control-Request-Method": "POST", "Authorization": None}
    assert keyed.call(TEXT, None, asking, method="OPTIONS").status == 200
    response = keyed.call("/health", None, {"Origin": "http://app.test", "Host": "models.test"})
    assert (response.status, response.getheader("access-control-allow-origin")) == (200, "http://app.test")


def test_prompts_and_keys_are_not_logged(keyed):
    assert keyed.json(TEXT, {"prompt": "Explain RAG", "temperature": 0, "max_tokens": 1})["choices"][0]["text"] == " a"
    refusal(keyed.call(TEXT, {"prompt": "confidential"}), 400)
    assert not any(word in keyed.log.read_text() for word in ("Explain", "confidential", "sesame"))


def test_beyond_loopback_needs_a_key(capsys, monkeypatch):
    monkeypatch.delenv("NEXTOKEN_API_KEY", raising=False)
    run = run_cli(capsys, "serve", "-m", "toy", "--host", "0.0.0.0")
    assert run.status == 1
    assert "--api-key" in run.err
    with pytest.raises(ValueError, match="api_key"):
        Guard(None, api_key="")


def test_a_port_in_use(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        run = run_cli(capsys, "serve", "-m", "toy", "--port", taken.getsockname()[1])
    assert run.status == 1
    assert "is in use" in run.err
