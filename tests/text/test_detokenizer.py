import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nextoken import OptionError
from nextoken.text import TextStream

quick = settings(max_examples=150, deadline=None, derandomize=True, database=None)


def streamed(tokenizer, ids, stop=(), prompt=(), continues=False):
    stream = TextStream(tokenizer, prompt, stop, continues)
    return [text for text, _ in (*map(stream.push, ids), stream.finish())], bool(stream.stopped)


def test_characters_split_over_tokens_come_whole(smol):
    assert streamed(smol, smol.encode("你😀")) == (["", "你", "", "", "😀", ""], False)


def test_a_character_may_start_in_the_prompt_or_never_end(smol):
    first, second = smol.encode("你")
    assert streamed(smol, [second, first], prompt=[first], continues=True)[0] == ["你", "", "\ufffd"]


def test_a_stop_string_across_tokens_or_inside_one_is_not_shown(smol):
    ids = smol.encode("one two three")
    assert streamed(smol, ids, ["o th"]) == (["one", " tw", "", ""], True)
    assert streamed(smol, ids, "hre") == (["one", " two", " t", ""], True)


def test_held_text_is_released_when_it_proves_harmless(smol):
    assert streamed(smol, smol.encode("one two three"), ["two!", "ee."]) == (["on", "e ", "two thr", "ee"], False)


def test_a_continuation_keeps_its_space_and_a_chat_reply_does_not(pieces):
    prompt, ids = pieces.encode("a"), pieces.encode("hi a")[1:]
    assert "".join(streamed(pieces, ids, prompt=prompt, continues=True)[0]) == " hi a"
    assert "".join(streamed(pieces, ids, prompt=prompt, continues=False)[0]) == "hi a"


@pytest.mark.parametrize("stop", [[""], "", [3], 3, ["a"] * 65, ["a" * 1025]])
def test_bad_stop_strings_are_refused(smol, stop):
    with pytest.raises(OptionError, match="stop"):
        TextStream(smol, [], stop, True)


@quick
@given(ids=st.lists(st.integers(0, 300) | st.integers(0, 49_151), max_size=30))
def test_any_tokens_join_to_their_decoding(smol, ids):
    assert "".join(streamed(smol, ids)[0]) == smol.decode(ids)


@quick
@given(text=st.text("ab hi你\n", max_size=20), stops=st.lists(st.text("ab 你", min_size=1, max_size=3), max_size=3))
def test_stopping_is_as_if_characters_came_one_by_one(smol, pieces, text, stops):
    text = f"h{text}"
    expected = text, False
    for end in range(len(text), 0, -1):
        if lengths := [len(stop) for stop in stops if text[:end].endswith(stop)]:
            expected = text[: end - max(lengths)], True
    for tokenizer, ids in ((smol, smol.encode(text)), (pieces, pieces.encode(text)[1:])):
        shown, stopped = streamed(tokenizer, ids, stops)
        assert ("".join(shown), stopped) == expected
