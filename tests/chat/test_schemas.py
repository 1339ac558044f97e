"""Schemas as libraries write them: what the grammar enforces, and what is checked on the finished value."""

import itertools
import json
import re
import socket

import jsonschema
import llguidance
import pytest
from support.library_schemas import LIBRARIES, MODELS

import nextoken
from nextoken.chat.grammar.schema.document import Document
from nextoken.chat.grammar.schema.lark import to_lark

BYTES = llguidance.LLTokenizer("byte")
NO_REPEAT = {"type": "string", "pattern": r"^(a|b)\1$", "minLength": 3, "maxLength": 3}  # compiles, and is never met


def acceptor(schema):
    """Whether the schema's grammar alone lets a value through."""
    compiled = llguidance.LLMatcher(BYTES, to_lark(Document(json.dumps(schema))), log_level=0)
    assert not compiled.is_error(), compiled.get_error()

    def accepts(value, text=None):
        matcher, tokens = compiled.deep_copy(), list((text or json.dumps(value, ensure_ascii=False)).encode())
        return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()

    return accepts


def bias(model, characters, by):
    return {model.encode(character)[-1]: by for character in characters}


def closed(properties, **keywords):
    return {"type": "object", "properties": properties, "additionalProperties": False, **keywords}


@pytest.mark.parametrize("library", LIBRARIES)
def test_random_tokens_give_values_that_the_library_accepts(tiny, library):
    schemas, rejects = LIBRARIES[library]
    options = {"temperature": 1, "top_k": 0, "top_p": 1, "max_tokens": 400, "logit_bias": bias(tiny, '"]},@ ', 2)}
    replies = {
        name: tiny.generate("a", json_schema=schema, seed=seed, **options)
        for seed, (name, schema) in enumerate(schemas().items())
        if "draft-7" not in name or seed % 8 == 1
    }
    values = [(name, reply.text) for name, reply in replies.items() if reply.finish_reason == "stop"]
    assert len(values) >= max(30, 0.9 * len(replies))
    assert rejects(values) == []


SAMPLES = [
    None,
    True,
    False,
    -1,
    0,
    1,
    2,
    3,
    2.5,
    "",
    "a",
    "ab",
    "b",
    'q"\n',
    [],
    [1],
    [1, 1],
    [1, "a"],
    ["a", "b"],
    {},
]
SAMPLES += [{"a": 1}, {"b": 1}, {"a": "a"}, {"a": 1, "b": 2}, {"a": 2, "b": "a"}, {"ab": 1}, {"a": 1, "b": 1, "c": 1}]


@pytest.mark.parametrize(
    "schema",
    [
        {"not": {"enum": ["a", 1, None, True]}},
        {"type": "integer", "not": {"minimum": 1, "maximum": 2}},
        {"type": "string", "not": {"pattern": "^a"}},
        {"not": {"type": ["string", "object"]}},
        {"not": {"required": ["a"]}},
        {"enum": ["a", "ab", 1], "minLength": 2},
        {"type": "object", "oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
        {"dependentRequired": {"a": ["b"]}},
        {"if": {"properties": {"a": {"const": 1}}}, "then": {"required": ["a"]}, "else": {"required": ["b"]}},
        {"propertyNames": {"maxLength": 1}, "minProperties": 1, "maxProperties": 2},
        {"patternProperties": {"^a": {"type": "integer"}, "b$": {"maximum": 1}}, "additionalProperties": False},
        closed({"a": {}, "b": {}, "c": {}}, minProperties=2, maxProperties=2),
        {
            "allOf": [{"properties": {"a": {"type": "integer"}}}, {"$ref": "#b"}],
            "$defs": {"b": {"$anchor": "b", "required": ["b"]}},
        },
        {"prefixItems": [{"type": "integer"}], "items": {"type": "string"}, "minItems": 1},
        {"items": {"enum": [1, "a", "b"]}, "uniqueItems": True},
        {"type": "array", "contains": {"const": 1}},
    ],
    ids=json.dumps,
)
def test_the_grammar_agrees_with_another_validator(schema):
    assert [*filter(acceptor(schema), SAMPLES)] == [*filter(jsonschema.Draft202012Validator(schema).is_valid, SAMPLES)]


@pytest.mark.parametrize(
    "pattern",
    [
        r"^(?=.*a)(?!.*--).{2,3}$",
        r"\ba+\b",
        r"a\B",
        r"^a|-$",
        r"(?<=a)-(?!a)",
        r"^((?!a-).)*$",
        r'^(?!-)[a"-]+(?<!-)$',
        r"^((?!-)[a-]{1,2}(?<!-)1)+$",
        r"^[^a]\W?\Z",
        r"(?i)^A",
    ],
)
def test_patterns_agree_with_pythons(pattern):
    texts = ["".join(letters) for size in range(5) for letters in itertools.product('a1-"', repeat=size)]
    accepts = acceptor({"type": "string", "pattern": pattern})
    assert [*filter(accepts, texts)] == [text for text in texts if re.search(pattern, text)]


@pytest.mark.parametrize(("low", "high"), [(-(2**63), 2**63 - 1), (0, 2**64 - 1), (-(10**30), -(10**20)), (7, 10**19)])
def test_wide_bounds_are_exact(low, high):
    accepts = acceptor({"type": "integer", "minimum": low, "maximum": high})
    for number in (low - 1, low, low + 1, -1, 0, 9, high - 1, high, high + 1, high * 10):
        assert accepts(number) == (low <= number <= high)


def test_optional_properties_come_in_any_order_and_once():
    accepts = acceptor(closed({key: {"const": 0} for key in "abcd"}, required=["b", "d"]))
    for size in range(6):
        for keys in itertools.product("abcd", repeat=size):
            text = "{" + ", ".join(f'"{key}": 0' for key in keys) + "}"
            assert accepts(None, text) == (len(set(keys)) == size and [k for k in keys if k in "bd"] == ["b", "d"])


def test_the_grammar_grows_in_step_with_the_properties():
    schemas = [closed({f"p{n:04}": {"type": "integer"} for n in range(count)}) for count in (50, 500)]
    small, large = (len(to_lark(Document(json.dumps(schema)))) for schema in schemas)
    assert large < 11 * small
    assert acceptor(schemas[1])(dict.fromkeys(reversed(schemas[1]["properties"]), 1))


def test_choices_do_not_multiply_without_end():
    accepts = acceptor({"allOf": [{"anyOf": [{"required": [f"a{n}"]}, {"required": [f"b{n}"]}]} for n in range(30)]})
    assert accepts({f"a{n}": 0 for n in range(30)})
    assert not accepts({})


@pytest.mark.parametrize("item", [{"type": "integer"}, {"type": "string"}, {"type": "string", "pattern": "^[a-e]x$"}])
def test_a_model_that_would_repeat_itself_cannot_in_a_set(tiny, item):
    unique = {"type": "array", "items": item, "uniqueItems": True, "minItems": 5, "maxItems": 5}
    schema = {"type": "array", "items": unique, "minItems": 2, "maxItems": 2}
    first, second = json.loads(tiny.generate("a", json_schema=schema, logit_bias=bias(tiny, '",]', 50)).text)
    assert len(set(first)) == len(set(second)) == 5


def test_a_tag_with_a_default_is_written_in_a_call(tiny):
    tool = {"name": "f", "parameters": MODELS["tagged"].model_json_schema()}
    (call,) = tiny.chat("Hi", tools=[tool], tool_choice="f", logit_bias=bias(tiny, "}", 50)).tool_calls
    assert call.arguments["value"].keys() == {"kind"}


def test_a_value_that_breaks_its_schema_is_an_error(tiny):
    tools = [{"name": "f", "parameters": closed({"x": NO_REPEAT}, required=["x"])}]
    for run in (
        lambda: tiny.generate("a", json_schema=NO_REPEAT),
        lambda: list(tiny.generate_many(["a", "b"], json_schema=NO_REPEAT)),
        lambda: list(tiny.stream_chat("a", json_schema=NO_REPEAT)),
        lambda: tiny.chat("a", tools=tools, tool_choice="f"),
    ):
        with pytest.raises(nextoken.NextokenError, match=r"breaks its schema: .*does not match") as caught:
            run()
        assert caught.value.code == "schema_violation"
    assert tiny.generate("a", json_schema=NO_REPEAT, max_tokens=2).finish_reason == "length"


def test_a_slow_check_is_given_up(tiny):
    twice = {str(n): {"allOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(40)}
    schema = {"const": [1], "items": {"$ref": "#/$defs/0"}, "$defs": twice | {"40": {"minimum": 0}}}
    with pytest.raises(nextoken.CapacityError, match="checking a value"):
        tiny.generate("a", json_schema=schema)
    assert tiny.generate("a", json_schema={"const": 1}).text == "1"


def test_nothing_outside_the_schema_is_fetched(tiny, tmp_path):
    (file := tmp_path / "schema.json").write_text('{"const": 1}')
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"http://127.0.0.1:{listener.getsockname()[1]}/schema.json"
        for target in (address, file.as_uri(), "other.json", "#/$defs/missing"):
            with pytest.raises(nextoken.OptionError, match="inside the schema"):
                tiny.generate("a", json_schema={"$ref": target})
        assert tiny.generate("a", json_schema={"$schema": address, "const": 2}).text == "2"
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
