"""Choosing and text, through real models."""

import pytest

import nextoken

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def gpt2():
    return nextoken.load("openai-community/gpt2")


@pytest.fixture(scope="module")
def chatty():
    return nextoken.load(SMOL, context=256)


def test_a_base_model_has_no_penalty_by_default(gpt2):
    prompt = "When Mary and John went to the store, John gave a drink to"
    assert gpt2.generate(prompt, max_tokens=1).text == " Mary"
    assert gpt2.generate(prompt, max_tokens=1, repetition_penalty=1.1).text == " them"


def test_a_base_model_does_not_chat(gpt2):
    with pytest.raises(nextoken.PromptError, match="generate"):
        gpt2.chat("Hi")


def test_an_empty_prompt_starts_from_the_start_token(gpt2):
    assert gpt2.generate("", max_tokens=2).ids == gpt2.generate([50256], max_tokens=2).ids


def test_a_prompt_that_does_not_fit_gets_both_numbers(chatty):
    with pytest.raises(nextoken.PromptError, match=r"300.*256"):
        chatty.generate([5] * 300)
    with pytest.raises(nextoken.PromptError, match=r"50000.*49152"):
        chatty.generate([50_000])


def test_pieces_are_whole_characters_that_join_to_the_reply(chatty):
    first, second = chatty.encode("你")
    in_turn = {"logit_bias": {first: 1000, second: 950}, "frequency_penalty": 100, "repetition_penalty": 1}
    stream = chatty.stream("Hi", max_tokens=4, **in_turn)
    pieces = [piece.text for piece in stream]
    assert [piece for piece in pieces if piece] == ["你", "你"]
    assert "".join(pieces) == stream.reply.text


def test_a_stop_string_ends_the_reply_unseen(chatty):
    reply = chatty.generate("one, two, three,", stop="r, fi", max_tokens=8, repetition_penalty=1)
    assert (reply.text, reply.finish_reason) == (" fou", "stop")
