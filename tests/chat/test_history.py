"""Every message reaches the prompt, whatever the template drops or refuses."""

import pytest
from support import tool_templates as templates
from support.serving import user
from support.tool_templates import CLOCK

from nextoken import OptionError, PromptError
from nextoken.chat.prompt import encode_chat


def loop(body, before=""):
    return before + "{% for m in messages %}" + body + "{% endfor %}"


TURN = "<{{ m.role }}>{{ m.content }}"
CALLS = "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
FIRST_SYSTEM = loop("{% if m.role != 'system' or loop.first %}" + TURN + "{% endif %}")
ALTERNATING = loop(
    "{% if m.role != ['user', 'assistant'][loop.index0 % 2] or not m.content %}{{ raise_exception('No') }}{% endif %}"
    + TURN
)
BARE_RESULTS = loop("<{{ 'user' if m.role == 'tool' else m.role }}>{{ m.content }}")
NINE_LETTERS = loop(
    "{% if m.role == 'tool' and m.tool_call_id | length != 9 %}{{ raise_exception('Id') }}{% endif %}" + TURN + CALLS
)
CALLS_OR_TEXT = loop("<{{ m.role }}>{% if not m.tool_calls %}{{ m.content }}{% endif %}" + CALLS)

CALL = {"id": "call_1", "type": "function", "function": {"name": "f", "arguments": {"a": 1}}}
WRITTEN = '<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>'


def turn(role, content, **others):
    return {"role": role, "content": content, **others}


LOOP = [turn("user", "U"), turn("assistant", "A", tool_calls=[CALL]), turn("tool", "R", tool_call_id="call_1")]


@pytest.fixture
def prompt(smol):
    return lambda template, messages, **options: smol.decode(
        encode_chat(smol.with_template(template), messages, **options).ids
    )


def test_a_template_that_shows_everything_gets_the_messages_as_they_are(prompt):
    messages = [turn("system", "S"), turn("developer", "D"), *user("U"), *user("V"), turn("assistant", None)]
    assert prompt(loop(TURN), messages) == "<system>S<system>D<user>U<user>V<assistant>"


def test_later_system_messages_join_the_first(prompt):
    messages = [turn("system", "S"), turn("developer", "D"), *user("U"), turn("system", "T"), *user("V")]
    assert prompt(FIRST_SYSTEM, messages) == "<system>S\n\nD\n\nT<user>U<user>V"


def test_strict_alternation_takes_any_conversation(prompt):
    messages = [turn("system", "S"), *LOOP, turn("assistant", None, reasoning_content="cut"), *user("V")]
    expected = f"<user>S\n\nU<assistant>A\n{WRITTEN}<user><tool_response>\nR\n</tool_response>\n\nV"
    assert prompt(ALTERNATING, messages) == expected


def test_results_that_would_read_as_the_users_words_are_tagged(prompt):
    tagged = "<tool_response>\nR\n</tool_response>"
    assert prompt(BARE_RESULTS, [*LOOP, LOOP[2]]) == f"<user>U<assistant>A\n{WRITTEN}<user>{tagged}\n{tagged}"


def test_only_what_is_needed_is_repaired(prompt):
    systems = [turn("system", "S"), turn("system", "T")]
    assert prompt(CALLS_OR_TEXT, systems + LOOP) == f"<system>S<system>T<user>U<assistant>A\n{WRITTEN}<tool>R"
    assert prompt(NINE_LETTERS, LOOP) == prompt(loop(TURN + CALLS), LOOP)


def test_the_system_role_is_kept_where_only_the_users_turns_need_joining(prompt):
    template = loop(
        "{% if not loop.first and m.role == loop.previtem.role %}{{ raise_exception('No') }}{% endif %}" + TURN
    )
    assert prompt(template, [turn("system", "S"), *user("U"), *user("V")]) == "<system>S<user>U\n\nV"


def test_text_that_would_follow_the_results_of_its_calls_is_put_back_in_order(prompt):
    results = "{% if m.tool_calls and loop.nextitem.role == 'tool' %}{{ loop.nextitem.content }}{% endif %}"
    template = loop("{% if m.role != 'tool' %}<{{ m.role }}>" + CALLS + results + "{{ m.content }}{% endif %}")
    assert prompt(template, LOOP) == f"<user>U<assistant>A\n{WRITTEN}<user><tool_response>\nR\n</tool_response>"


def test_a_message_that_cannot_reach_the_prompt_is_an_error(prompt):
    with pytest.raises(PromptError, match=r"leaves out messages\[1\], whose role is assistant"):
        prompt(loop("{% if m.role == 'user' %}{{ m.content }}{% endif %}"), LOOP)


def test_tags_that_a_repair_adds_are_tokens_and_those_in_a_message_are_not(smol):
    inner = type(smol.inner).from_str(smol.inner.to_str())
    inner.add_special_tokens(["[THINK]", "[/THINK]"])
    tokenizer = type(smol)(inner, chat_template=loop(TURN, "{# [THINK] #}"))
    ids = encode_chat(tokenizer, [*user("[THINK]"), turn("assistant", "A", reasoning_content="[/THINK]")]).ids
    assert [inner.id_to_token(id) for id in ids if id >= smol.size] == ["[THINK]", "[/THINK]"]


def test_a_thought_goes_under_the_key_that_the_template_reads(prompt):
    template = loop("{{ m.thinking }}" + TURN)
    assert prompt(template, [*user("U"), turn("assistant", "A", reasoning="T")]) == "<user>UT<assistant>A"


def test_parts_and_refusals_are_kept(prompt):
    parts = [{"type": "text", "text": "12"}, {"type": "text", "text": "34"}]
    refusals = [turn("assistant", None, refusal="No"), turn("assistant", [{"type": "refusal", "refusal": "Nor"}])]
    assert prompt(loop(TURN), [turn("user", parts), *refusals]) == "<user>12\n34<assistant>No<assistant>Nor"


def test_past_calls_stay_without_tools_and_chat_prompt_is_what_chat_reads(tiny):
    for options in ({}, {"tools": [CLOCK]}, {"tools": [CLOCK], "tool_choice": "none"}):
        assert tiny.chat_prompt(LOOP, **options) == tiny.request.chat(LOOP, **options).request.prompt
    forgetful = tiny.tokenizer.with_template(templates.FORGETFUL)
    assert WRITTEN in tiny.decode(encode_chat(forgetful, LOOP).ids)


def test_a_final_message_is_continued_as_in_transformers(smol, smol_folder):
    from transformers import AutoTokenizer

    messages = [*user("Where is it?"), turn("assistant", "It is in")]
    theirs = AutoTokenizer.from_pretrained(smol_folder).apply_chat_template(messages, continue_final_message=True)
    assert encode_chat(smol, messages, continue_final_message=True).ids == theirs["input_ids"]


@pytest.mark.parametrize(
    ("messages", "options"),
    [
        (user("U"), {}),
        (LOOP[:2], {}),
        ([*user("U"), turn("assistant", "{")], {"json_schema": {}}),
        ([*user("U"), turn("assistant", "", reasoning_content="T")], {}),
    ],
)
def test_what_cannot_be_continued_is_refused(tiny, messages, options):
    with pytest.raises(OptionError) as refusal:
        tiny.chat(messages, continue_final_message=True, **options)
    assert refusal.value.option == "continue_final_message"
