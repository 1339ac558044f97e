import json

import jsonschema
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import tool_templates as templates
from support.serving import END, user
from support.tool_templates import CLOCK, WEATHER

import nextoken
from nextoken.chat.tools.formats import HERMES as TAGGED
from nextoken.chat.tools.formats import LLAMA
from nextoken.chat.tools.parser import CallParser

TOOLS = [WEATHER, CLOCK]
PARIS = '{"name": "get_weather", "arguments": {"city": "Paris"}}'
LLAMA_PARIS = PARIS.replace("arguments", "parameters")


@pytest.fixture(scope="module")
def models(tiny, tiny_folder):
    return {TAGGED: tiny, LLAMA: nextoken.load(tiny_folder, chat_template=templates.LLAMA)}


def allows(model, text, **options):
    """Whether the grammar lets the model write this text, and then end."""
    grammar = model.request.chat("Hi", tools=TOOLS, **options).request.constraint
    for token in [*model.encode(text), END]:
        grammar.mask(logits := np.zeros(model.tokenizer.size, np.float32))
        if logits[token] < 0:
            return False
        if token != END:
            grammar.accept(token)
    return True


@pytest.mark.parametrize("format", [TAGGED, LLAMA])
@pytest.mark.parametrize("seed", range(3))
def test_a_required_call_meets_its_functions_schema(models, format, seed):
    stream = models[format].stream_chat("Hi", tools=TOOLS, tool_choice="get_weather", seed=seed)
    assert "".join(piece.text for piece in stream) == stream.reply.text == ""
    (call,) = stream.reply.tool_calls
    assert call.name == "get_weather"
    jsonschema.validate(call.arguments, WEATHER["function"]["parameters"])


@pytest.mark.parametrize(
    ("format", "text", "options", "allowed"),
    [
        (TAGGED, "", {}, True),
        (TAGGED, "Just <text>.", {}, True),
        (TAGGED, f"Let me see.\n<tool_call>\n{PARIS}\n</tool_call>", {}, True),
        (TAGGED, f"<tool_call>{PARIS}</tool_call>\n<tool_call>{PARIS}</tool_call>", {}, True),
        (TAGGED, f"<tool_call>{PARIS}</tool_call>" * 2, {"parallel_tool_calls": False}, False),
        (TAGGED, f"<tool_call>{PARIS.replace('weather', 'rich')}</tool_call>", {}, False),
        (TAGGED, f"<tool_call>{PARIS.replace('city', 'town')}</tool_call>", {}, False),
        (TAGGED, "So <tool_call>", {}, False),
        (TAGGED, "Just text.", {"tool_choice": "required"}, False),
        (TAGGED, f"<tool_call>{PARIS}</tool_call>", {"tool_choice": "get_time"}, False),
        (TAGGED, f"<tool_call>{PARIS}</tool_call>", {"json_schema": {"type": "integer"}}, True),
        (TAGGED, "12", {"json_schema": {"type": "integer"}}, True),
        (TAGGED, "twelve", {"json_schema": {"type": "integer"}}, False),
        (LLAMA, "Just {text}.", {}, True),
        (LLAMA, LLAMA_PARIS, {}, True),
        (LLAMA, f"<|python_tag|>{LLAMA_PARIS}", {}, True),
        (LLAMA, PARIS, {}, False),
    ],
)
def test_what_the_grammar_allows(models, format, text, options, allowed):
    assert allows(models[format], text, **options) == allowed


TRICKY = st.lists(st.sampled_from(['"', "\\", "}", "{", "</tool_call>", "<tool_call>", "é", "\n", "n"])).map("".join)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.lists(st.dictionaries(TRICKY, TRICKY | st.just({"a": [{}]}), max_size=2), max_size=3), st.integers(1, 9))
def test_calls_are_read_wherever_the_pieces_end(arguments, size):
    calls = "\n".join(f"<tool_call>\n{json.dumps({'name': 'f', 'arguments': one})}\n</tool_call>" for one in arguments)
    text, reader = f"a <tool b <\n{calls}", CallParser(TAGGED, {"f": {}, "ff": {}}, "x")
    parts = [part for start in range(0, len(text), size) for part in reader.push(text[start : start + size])]
    shown = "".join(part for part in parts if isinstance(part, str)) + reader.finish()
    assert shown == ("a <tool b <" if arguments else text)
    assert [call.arguments for call in reader.calls] == arguments
    assert len({call.id for call in reader.calls}) == len(arguments)


@pytest.mark.parametrize("text", ['{"name": "Bob"}', "Hello {", '{"na'])
def test_other_json_is_not_a_llama_call(text):
    reader = CallParser(LLAMA, {"f": {}}, "x")
    assert "".join(part for character in text for part in reader.push(character)) + reader.finish() == text


@pytest.mark.parametrize("template", [templates.TAGGED, templates.FORGETFUL, templates.LLAMA], ids=range(3))
def test_a_reply_goes_back_into_the_conversation(tiny_folder, template):
    model = nextoken.load(tiny_folder, chat_template=template)
    reply = model.chat("Hi", tools=TOOLS, tool_choice="get_time")
    messages = [*user("Hi"), reply.message, {"role": "tool", "content": "noon"}]
    bare = [tool["function"] for tool in TOOLS]
    ids = model.request.chat(messages, tools=TOOLS).request.prompt
    assert '"get_time"' in model.decode(ids).partition("assistant")[2]
    assert model.chat_prompt(messages, TOOLS) == model.chat_prompt(messages, bare) == ids


def test_an_unknown_format_makes_a_prompt_and_answers_without_calls(tiny_folder):
    model = nextoken.load(tiny_folder, chat_template=templates.UNKNOWN)
    assert "get_time" in model.decode(model.chat_prompt("Hi", TOOLS))
    assert model.chat("Hi", tools=TOOLS, tool_choice="none", max_tokens=3) == model.chat("Hi", max_tokens=3)


@pytest.mark.parametrize(
    ("template", "says"),
    [(templates.UNKNOWN, "cannot read"), ("{{ messages[0].content }}", "does not use tools")],
    ids=range(2),
)
def test_other_templates_are_refused(tiny_folder, template, says):
    with pytest.raises(nextoken.PromptError, match=says):
        nextoken.load(tiny_folder, chat_template=template).chat("Hi", tools=TOOLS)
