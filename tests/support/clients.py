"""A conversation through each official client, in one form, and an agent's loop over it."""

import json
from typing import NamedTuple

import anthropic
import openai


def tool(name, description, parameter):
    schema = {"type": "object", "properties": {parameter: {"type": "string"}}, "required": [parameter]}
    return {"name": name, "description": description, "parameters": schema}


TOOLS = [tool("get_weather", "The weather in a city.", "city"), tool("get_time", "The local time in a city.", "city")]
RESULTS = {"get_weather": "Sunny, 23 degrees", "get_time": "14:05"}
QUESTION = "What is the weather in Paris, and what time is it in Tokyo?"


class Turn(NamedTuple):
    thought: str
    text: str
    calls: list  # (id, name, arguments)
    finish: str  # in the words of Chat Completions
    prompt_tokens: int
    new_tokens: int


class Client:
    """It checks every response against the client's own types. `history` gets the objects that the client returned."""

    def __init__(self, url, model):
        self.api, self.model, self.history, self.cached = self.connect(url), model, [], []

    def connect(self, url):
        return openai.OpenAI(base_url=url, api_key="unused", max_retries=0, _strict_response_validation=True)

    def say(self, text):
        self.history.append({"role": "user", "content": text})

    def ask(self, stream=False, max_tokens=200, thinking=False, tools=(), required=False, schema=None, **extra):
        options = {"model": self.model, "extra_body": {"temperature": 0} | extra}
        turn, said, cached = self.send(options, stream, max_tokens, thinking, tools, required, schema)
        self.history += said
        self.cached.append(cached)
        return turn


class Chat(Client):
    def send(self, options, stream, max_tokens, thinking, tools, required, schema):
        options |= {"messages": self.history, "max_tokens": max_tokens}
        options["reasoning_effort"] = "low" if thinking else "none"
        if tools:
            options["tools"] = [{"type": "function", "function": each} for each in tools]
            options["tool_choice"] = "required" if required else "auto"
        if schema:
            options["response_format"] = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
        if stream:
            with self.api.chat.completions.stream(**options, stream_options={"include_usage": True}) as events:
                response = events.until_done().current_completion_snapshot
        else:
            response = self.api.chat.completions.create(**options)
        (choice,), usage = response.choices, response.usage
        said = choice.message
        calls = [(call.id, call.function.name, call.function.arguments) for call in said.tool_calls or ()]
        content = getattr(said, "reasoning_content", ""), said.content or "", calls
        turn = Turn(*content, choice.finish_reason, usage.prompt_tokens, usage.completion_tokens)
        return turn, [said], usage.prompt_tokens_details.cached_tokens

    def report(self, results):
        self.history += [{"role": "tool", "tool_call_id": id, "content": text} for id, text in results]


class Responses(Client):
    def send(self, options, stream, max_tokens, thinking, tools, required, schema):
        options |= {"input": self.history, "max_output_tokens": max_tokens}
        options["reasoning"] = {"effort": "low" if thinking else "none"}
        if tools:
            options["tools"] = [{"type": "function", **each} for each in tools]
            options["tool_choice"] = "required" if required else "auto"
        if schema:
            options["text"] = {"format": {"type": "json_schema", "name": "x", "schema": schema}}
        response = self._streamed(options) if stream else self.api.responses.create(**options)
        output, usage = response.output, response.usage
        thought = "".join(item.content[0].text for item in output if item.type == "reasoning")
        calls = [(item.call_id, item.name, item.arguments) for item in output if item.type == "function_call"]
        finish = "length" if response.status == "incomplete" else "tool_calls" if calls else "stop"
        turn = Turn(thought, response.output_text, calls, finish, usage.input_tokens, usage.output_tokens)
        return turn, output, usage.input_tokens_details.cached_tokens

    def _streamed(self, options):
        """The last event has the whole response, so the pieces are checked against it here."""
        with self.api.responses.stream(**options) as stream:
            events = list(stream)
        assert [event.sequence_number for event in events] == list(range(len(events)))
        response = events[-1].response
        for item in response.output:
            pieces = [event.delta for event in events if event.type.endswith(".delta") and event.item_id == item.id]
            assert "".join(pieces) == (item.arguments if item.type == "function_call" else item.content[0].text)
        return response

    def report(self, results):
        self.history += [{"type": "function_call_output", "call_id": id, "output": text} for id, text in results]


class Messages(Client):
    def connect(self, url):
        root = url.removesuffix("/v1")
        return anthropic.Anthropic(base_url=root, api_key="unused", max_retries=0, _strict_response_validation=True)

    def send(self, options, stream, max_tokens, thinking, tools, required, schema):
        options |= {"messages": self.history, "max_tokens": max_tokens}
        if thinking:
            options["thinking"] = {"type": "adaptive"}
        if tools:
            options["tools"] = list(map(anthropic_tool, tools))
            options["tool_choice"] = {"type": "any" if required else "auto"}
        if schema:
            options["output_config"] = {"format": {"type": "json_schema", "schema": schema}}
        if stream:
            with self.api.messages.stream(**options) as events:
                response = events.get_final_message()
        else:
            response = self.api.messages.create(**options)
        blocks, usage = response.content, response.usage
        thought, text = ("".join(getattr(b, kind) for b in blocks if b.type == kind) for kind in ("thinking", "text"))
        calls = [(b.id, b.name, json.dumps(b.input, ensure_ascii=False)) for b in blocks if b.type == "tool_use"]
        finish = {"end_turn": "stop", "max_tokens": "length", "tool_use": "tool_calls"}[response.stop_reason]
        cached = usage.cache_read_input_tokens
        turn = Turn(thought, text, calls, finish, usage.input_tokens + cached, usage.output_tokens)
        return turn, [{"role": "assistant", "content": blocks}], cached

    def report(self, results):
        blocks = [{"type": "tool_result", "tool_use_id": id, "content": text} for id, text in results]
        self.history += [{"role": "user", "content": blocks}] if blocks else []


CLIENTS = Chat, Responses, Messages


def anthropic_tool(function):
    return {"name": function["name"], "description": function["description"], "input_schema": function["parameters"]}


def agent_loop(client, **options):
    """Its turns, up to the first that calls nothing."""
    client.say(QUESTION)
    turns = []
    while len(turns) < 4 and (not turns or turns[-1].calls):
        turns.append(client.ask(tools=TOOLS, **options))
        client.report([(id, RESULTS[name]) for id, name, _ in turns[-1].calls])
    return turns
