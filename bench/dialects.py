"""Each chat API of the server, as far as the serving benchmark speaks it."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

Json = dict[str, Any]

_CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
_TOOLS = {"get_weather": "The weather in a city.", "get_time": "The local time in a city."}
_RESULTS = {"get_weather": "Sunny, 23 degrees", "get_time": "14:05"}
TOOL_QUESTIONS = ("What is the weather in Paris, and what time is it in Tokyo?", "And what is the weather in Rome?")


class Usage(NamedTuple):
    prompt: int
    cached: int
    new: int


class Dialect(NamedTuple):
    route: str
    body: Callable[[list[Json], int], Json]  # for a history and the longest reply
    has_text: Callable[[Json], bool]  # a stream's event
    usage: Callable[[Json], Usage]
    tools: list[Json]
    answer: Callable[[Json], tuple[list[Json], list[Json]]]  # what a response, and its calls' results, add to a history


def _tools(schema: str) -> Iterable[Json]:
    return ({"name": name, "description": text, schema: _CITY} for name, text in _TOOLS.items())


def _chat_answer(response: Json) -> tuple[list[Json], list[Json]]:
    said = response["choices"][0]["message"]
    return [said], [
        {"role": "tool", "tool_call_id": call["id"], "content": _RESULTS[call["function"]["name"]]}
        for call in said.get("tool_calls", ())
    ]


def _responses_answer(response: Json) -> tuple[list[Json], list[Json]]:
    return response["output"], [
        {"type": "function_call_output", "call_id": item["call_id"], "output": _RESULTS[item["name"]]}
        for item in response["output"]
        if item["type"] == "function_call"
    ]


def _messages_answer(response: Json) -> tuple[list[Json], list[Json]]:
    return [{"role": "assistant", "content": response["content"]}], [
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": block["id"], "content": _RESULTS[block["name"]]}],
        }
        for block in response["content"]
        if block["type"] == "tool_use"
    ]


def _openai_usage(read: str, written: str) -> Callable[[Json], Usage]:
    return lambda usage: Usage(usage[read], usage.get(f"{read}_details", {}).get("cached_tokens", 0), usage[written])


def _messages_usage(usage: Json) -> Usage:
    cached = usage["cache_read_input_tokens"]
    return Usage(usage["input_tokens"] + cached, cached, usage["output_tokens"])


CHAT = Dialect(
    "/v1/chat/completions",
    lambda history, tokens: {"messages": history, "max_tokens": tokens, "stream_options": {"include_usage": True}},
    lambda event: any(choice["delta"].get("content") for choice in event["choices"]),
    _openai_usage("prompt_tokens", "completion_tokens"),
    [{"type": "function", "function": tool} for tool in _tools("parameters")],
    _chat_answer,
)
DIALECTS = {
    "Chat Completions": CHAT,
    "Responses": Dialect(
        "/v1/responses",
        lambda history, tokens: {"input": history, "max_output_tokens": tokens},
        lambda event: event["type"] == "response.output_text.delta",
        _openai_usage("input_tokens", "output_tokens"),
        [{"type": "function", **tool} for tool in _tools("parameters")],
        _responses_answer,
    ),
    "Messages": Dialect(
        "/v1/messages",
        lambda history, tokens: {"messages": history, "max_tokens": tokens, "thinking": {"type": "adaptive"}},
        lambda event: event["type"] == "content_block_delta",
        _messages_usage,
        list(_tools("input_schema")),
        _messages_answer,
    ),
}
