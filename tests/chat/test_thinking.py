import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import tool_templates as templates
from support.cli import run_cli
from support.scripts import RuledOutError, saying, says, with_template
from support.serving import user
from support.tool_templates import WEATHER

import nextoken
from nextoken.chat.thinking import TAGS
from nextoken.text.thought import ThoughtParser

CALL = '<tool_call>{"name": "get_weather", "arguments": {"city": "Oslo"}}</tool_call>'


@pytest.fixture(scope="module", params=["<think>\n", ""], ids=["the model opens", "the template opens"])
def thinker(request, tiny_folder):
    """A model, and how its replies start."""
    return with_template(tiny_folder, templates.THINKER if request.param else templates.OPENED), request.param


def test_the_thought_is_kept_out_of_the_answer(thinker):
    model, start = thinker
    thought = f"{start}Two and\ntwo.\n</think>"
    reply, pieces = says(model, f"{thought}\n\nFour </think>")
    assert (reply.reasoning, reply.text) == ("Two and\ntwo.", "Four </think>")
    assert "".join(piece.reasoning for piece in pieces) == reply.reasoning
    assert "".join(piece.text for piece in pieces) == reply.text
    assert reply.reasoning_tokens == len(model.encode(thought))
    assert reply.message == {"role": "assistant", "content": reply.text, "reasoning_content": reply.reasoning}


def test_a_thought_that_is_closed_twice_leaves_no_tag_in_the_answer(thinker):
    model, start = thinker
    reply, pieces = says(model, f"{start}a</think>\n</think>\n</b>")
    assert (reply.reasoning, reply.text, "".join(piece.text for piece in pieces)) == ("a", "</b>", "</b>")


def test_a_stop_string_counts_only_after_the_thought(thinker):
    model, start = thinker
    reply, _ = says(model, f"{start}a.\nb</think>\n\nc\nd", stop=["\n", "."])
    assert (reply.reasoning, reply.text, reply.stop_string) == ("a.\nb", "c", "\n")


@pytest.mark.parametrize("shape", [{"json_schema": {"type": "integer"}}, {"regex": r"\d+"}])
def test_a_shape_holds_only_after_the_thought(thinker, shape):
    model, start = thinker
    reply, _ = says(model, f"{start}Any words.</think>\n\n12", **shape)
    assert (reply.reasoning, reply.text) == ("Any words.", "12")
    for script in ("Any words.</think>twelve", "It never ends"):
        with pytest.raises(RuledOutError):
            says(model, start + script, **shape)


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_call_in_a_thought_is_no_call(thinker, choice):
    model, start = thinker
    thought = f"Use <tool_call> tags, as in {CALL.replace('Oslo', 'Rome')}"
    reply, _ = says(model, f"{start}{thought}</think>\n\n{CALL}", tools=[WEATHER], tool_choice=choice)
    assert (reply.reasoning, reply.text) == (thought, "")
    assert [call.arguments for call in reply.tool_calls] == [{"city": "Oslo"}]


def test_thinking_can_be_turned_off_with_or_without_a_switch(thinker):
    model, _ = thinker
    assert model.decode(model.chat_prompt("Hi", thinking=False)).split()[-2:] == ["<think>", "</think>"]
    assert says(model, "12", thinking=False, regex=r"\d+")[0].text == "12"
    with pytest.raises(RuledOutError):
        says(model, "<think>hm</think>12", thinking=False, regex=r"\d+")


def test_a_model_that_never_thinks_keeps_the_tags_as_text(tiny_folder):
    model = with_template(tiny_folder, templates.TAGGED)
    assert says(model, "<think>a</think>b")[0].text == "<think>a</think>b"
    assert model.chat_prompt("Hi", thinking=False) == model.chat_prompt("Hi")


def test_a_reply_cut_anywhere_is_history_and_can_be_continued(thinker):
    model, start = thinker
    script = f"{start}Let me\n</think>\nAn answer"
    for cut in range(len(model.encode(script))):
        reply, _ = says(model, script, max_tokens=cut)
        prompt = model.decode(model.chat_prompt([*user("Hi"), reply.message, *user("Go on")]))
        assert f"assistant\n{reply.text}<|im_end|>" in prompt  # this template has no place for a past thought
    for cut in (len(start) + 3, len(script) - 7):
        first, _ = says(model, script, max_tokens=len(model.encode(script[:cut])))
        messages = [*user("Hi"), first.message]
        assert model.decode(model.chat_prompt(messages, continue_final_message=True)).endswith(script[:cut])
        rest, _ = says(model, script[cut:], messages, continue_final_message=True)
        assert (first.reasoning + rest.reasoning, first.text + rest.text) == ("Let me", "An answer")


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(TAGS), st.text("a <>/\n[", max_size=8), st.text("b <>/", max_size=8), st.integers(1, 9))
def test_any_tags_are_read_wherever_the_pieces_end(tags, thought, answer, size):
    wrapped = answer.join(tags.answer) if tags.answer else answer
    text, parser = f"{tags.opener}{thought}{tags.closer}\n{wrapped}", ThoughtParser(tags)
    parts = [parser.push(text[start : start + size]) for start in range(0, len(text), size)]
    answers, thoughts = zip(*parts, parser.push("", final=True), strict=True)
    assert ("".join(thoughts), "".join(answers)) == (thought.strip(), answer.rstrip() if tags.answer else answer)


def test_the_terminal_shows_thought_and_answer_apart(tiny, tiny_folder, tmp_path, capsys):
    (template := tmp_path / "thinker.jinja").write_text(templates.THINKER)
    command = "chat", "Hi", "-m", tiny_folder, "--chat-template", template, "--no-speculate"
    with saying(tiny.encode("<think>Hm\x1b.</think>Yes")):
        run = run_cli(capsys, *command)
    assert run.out == "Yes\n"
    assert run.err.startswith("[thinking]\nHm\\x1b.\n[answer]\n")
    with saying(tiny.encode("<think>Hm.</think>Yes")):
        assert json.loads(run_cli(capsys, *command, "--json").out)["reasoning"] == "Hm."
    with saying(tiny.encode(" it is")):
        assert run_cli(capsys, *command, "--no-thinking", "--prefill", "Yes,").out == "Yes, it is\n"


def test_thinking_must_be_a_switch_and_belongs_to_chat(tiny):
    with pytest.raises(nextoken.OptionError, match="True or False"):
        tiny.chat("Hi", thinking="false")
    with pytest.raises(nextoken.OptionError, match="Use chat"):
        tiny.generate("Hi", thinking=False)
