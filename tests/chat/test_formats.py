"""Each call format's grammar and parser, on calls typed out as its models write them."""

import json

import numpy as np
import pytest
from support import tool_templates as templates
from support.serving import END, user

from nextoken import OptionError
from nextoken.chat.detection import Traits
from nextoken.chat.grammar.compiler import Compiler
from nextoken.chat.messages import check_messages
from nextoken.chat.prompt import encode_chat
from nextoken.chat.thinking import start_rule, thought_tags
from nextoken.chat.tools.formats import FORMATS, MARKUP
from nextoken.chat.tools.offer import Tools

NAMED = {format.name: format for format in FORMATS}
PARAMETERS = {
    "properties": {
        "city": {"type": "string"},
        "hot": {"type": "boolean"},
        "unit": {"enum": ["C", "F"]},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "days": {"type": "integer", "maximum": 9},
        "stops": {"type": "array", "items": {"$ref": "#/$defs/Stop"}, "maxItems": 2},
    },
    "required": ["city"],
    "$defs": {"Stop": {"type": "object", "properties": {"at": {"type": "number"}, "next": {"$ref": "#/$defs/Stop"}}}},
}
TOOLS = [{"name": "trip", "parameters": PARAMETERS}, {"name": "trips"}]
OSLO = {"hot": True, "city": "Oslo"}
JSON = '{"hot": true, "city": "Oslo"}'
TYPED = {
    "Qwen XML": "<tool_call>\n<function=trip>\n<parameter=hot>\nTrue\n</parameter>\n<parameter=city>\nOslo\n"
    "</parameter>\n</function>\n</tool_call>",
    "Ministral": f"[TOOL_CALLS]trip[ARGS]{JSON}",
    "Mistral Small 3.2": f"[TOOL_CALLS]trip[CALL_ID]a1b2c3d4e[ARGS]{JSON}",
    "Mistral": f'[TOOL_CALLS][{{"name": "trip", "arguments": {JSON}, "id": "a1b2c3d4e"}}]',
    "Granite 3": f'<|tool_call|>[{{"name": "trip", "arguments": {JSON}}}]',
    "LFM2": "<|tool_call_start|>[trip(hot=True, city='Oslo')]<|tool_call_end|>",
    "OLMo 3": '<function_calls>trip(hot=true, city="Oslo")</function_calls>',
    "Gemma 4": '<|tool_call>call:trip{hot:true,city:<|"|>Oslo<|"|>}<tool_call|>',
}
SYNTAXES = ["Qwen XML", "LFM2", "Gemma 4"]


def read(model, format, text, tools=TOOLS):
    """The parser and its parts, or None if the grammar rules the text out."""
    offer = Tools(format, tools, "auto", True)
    grammar, parser = model.request._grammar(None, None, offer, None), offer.parser(0)
    for token in model.encode(text):
        if not allowed(model, grammar)[token]:
            return None
        grammar.accept(token)
    return (
        (parser, [part for character in text for part in parser.push(character)])
        if allowed(model, grammar)[END]
        else None
    )


def allowed(model, grammar):
    grammar.mask(logits := np.zeros(model.tokenizer.size, np.float32))
    return logits == 0


@pytest.mark.parametrize("name", TYPED)
def test_a_call_as_the_model_writes_it(tiny, name):
    parser, parts = read(tiny, NAMED[name], f"Let me see.\n{TYPED[name]}")
    assert [(call.name, call.arguments) for call in parser.calls] == [("trip", OSLO)]
    assert "".join(part for part in parts if isinstance(part, str)) + parser.finish() == "Let me see."


@pytest.mark.parametrize("format", FORMATS, ids=NAMED)
def test_what_a_format_writes_it_allows_and_reads_and_any_cut_is_history(tiny, format):
    arguments = {"city": 'a "b\'s" (c) {d},\n<e>\\', "stops": [{"at": -1.5, "next": {}}], "note": "12", "unit": "F"}
    calls = [("trip", arguments), ("trips", {}), ("trip", {"city": "7", "note": None, "days": 7})]
    calls = calls[:1] if format.alone else calls
    parser, parts = read(tiny, format, format.write([{"name": name, "arguments": given} for name, given in calls]))
    assert [(call.name, call.arguments) for call in parser.calls] == calls
    streamed = "".join(part.arguments for part in parts if part.number == 0)
    assert json.loads(streamed) == arguments
    for cut in range(len(streamed)):
        turn = {"role": "assistant", "tool_calls": [{"function": {"name": "trip", "arguments": streamed[:cut]}}]}
        kept = check_messages([turn])[0]["tool_calls"][0]["function"]["arguments"]
        assert arguments["city"].startswith(kept.get("city", ""))


@pytest.mark.parametrize("name", SYNTAXES)
@pytest.mark.parametrize(
    "arguments",
    [{"hot": True}, OSLO | {"town": "a"}, OSLO | {"days": 10}, OSLO | {"unit": "K"}, OSLO | {"stops": [{}] * 3}],
    ids=["missing", "unlisted", "too large", "not in the enum", "too many"],
)
def test_arguments_that_break_the_schema_are_ruled_out(tiny, name, arguments):
    assert read(tiny, NAMED[name], NAMED[name].write([{"name": "trip", "arguments": arguments}])) is None


def test_markup_may_be_special_tokens(smol):
    inner = type(smol.inner).from_str(smol.inner.to_str())
    inner.add_special_tokens(["<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"])
    tokenizer, tags = type(smol)(inner, end_ids=smol.end_ids), thought_tags("<channel|>")
    lark = f"{start_rule(tags)}\n{Tools(NAMED['Gemma 4'], TOOLS, 'trip', True).grammar(None)}"
    grammar = Compiler(tokenizer, MARKUP)(lark, "tools")
    for token in tokenizer.encode(f"{tags.opener}Hm.{tags.closer}{TYPED['Gemma 4']}"):
        grammar.mask(logits := np.zeros(tokenizer.size, np.float32))
        assert logits[token] == 0
        grammar.accept(token)
    assert grammar.finished


def test_a_key_comes_once(tiny):
    assert read(tiny, NAMED["LFM2"], TYPED["LFM2"].replace("hot=True", "city='Rome'")) is None


@pytest.mark.parametrize("name", SYNTAXES)
def test_a_function_without_listed_parameters_takes_any(tiny, name):
    call = {"name": "f", "arguments": {"a": [1, {"b": None}], "c": "text"}}
    parser, _ = read(tiny, NAMED[name], NAMED[name].write([call]), [{"name": "f", "parameters": {"type": "object"}}])
    assert parser.calls[0].arguments == call["arguments"]


@pytest.mark.parametrize("name", SYNTAXES)
@pytest.mark.parametrize("properties", [{"a=b>": {}}, {"a": 3}, {"a": {"$ref": "#/nowhere"}}, []], ids=range(4))
def test_parameters_that_cannot_be_written_are_named(tiny, name, properties):
    with pytest.raises(OptionError, match="parameters of f"):
        read(tiny, NAMED[name], "", [{"name": "f", "parameters": {"properties": properties}}])


@pytest.mark.parametrize("name", [name for name in TYPED if name != "Granite 3"])
def test_a_format_is_known_by_the_call_that_its_template_writes(name):
    call = NAMED[name].write([{"name": "sample", "arguments": {"x": "sample value"}}])
    assert (
        Traits("{% if messages[-1].tool_calls %}{% raw %}" + call + "{% endraw %}{% endif %}", ()).format.name == name
    )


def test_a_template_that_writes_no_calls_is_known_by_its_hint():
    assert Traits("List of tools: {{ tools }}", ()).format.name == "LFM2"
    assert Traits("Answer with <|tool_call|>. {{ tools }}", ()).format.name == "Granite 3"


def test_tools_go_where_the_template_looks_for_them(tiny):
    listing = "{% for m in messages %}{{ m.content }}{% if m.tools %}<|tool|>{{ m.tools }}{% endif %}{% endfor %}"
    for template in (listing, templates.TAGGED.replace(" tools %}", " xml_tools %}")):
        assert '"trips"' in tiny.decode(encode_chat(tiny.tokenizer.with_template(template), user("Hi"), TOOLS).ids)
