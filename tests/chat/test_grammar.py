import json
import re

import jsonschema
import numpy as np
import pytest
import tokenizers
from tokenizers import decoders, pre_tokenizers

import nextoken
from nextoken.chat.grammar.compiler import Compiler
from nextoken.chat.grammar.rules import regex_rule
from nextoken.text import Tokenizer

ORDER = {
    "type": "object",
    "properties": {
        'naïve "name"': {"type": "string", "maxLength": 6},
        "size": {"enum": ["S", "M", None, 3]},
        "items": {"type": "array", "items": {"$ref": "#/$defs/count"}, "minItems": 1, "maxItems": 3},
        "note": {"const": "</s>"},
    },
    "required": ['naïve "name"', "size", "items", "note"],
    "additionalProperties": False,
    "$defs": {"count": {"type": "integer", "minimum": -5, "maximum": 120}},
}


@pytest.mark.parametrize("seed", range(8))
def test_a_reply_meets_its_schema(tiny, seed):
    reply = tiny.chat("An order", json_schema=ORDER, seed=seed, temperature=2, top_k=0)
    jsonschema.validate(json.loads(reply.text), ORDER)
    assert (reply.finish_reason, reply.stopped_by) == ("stop", "constraint")


@pytest.mark.parametrize("regex", [r"\d{3}-\d{4}", "(yes|no)/é", "^ a\n[b-d]{2,5}$", "[😀-😎]{2}", ""])
def test_a_reply_matches_its_regex(tiny, regex):
    replies = tiny.generate_many(["a", "b", "c"], regex=regex, seed=1)
    assert all(re.fullmatch(regex, reply.text) for reply in replies)


def test_speculation_does_not_change_a_constrained_reply(tiny, tiny_folder):
    options = {"regex": "(ab|ac|, ){60}", "seed": 4}
    plain = nextoken.load(tiny_folder, speculate=False)
    assert tiny.generate("ab, ac, ab", **options) == plain.generate("ab, ac, ab", **options)


def test_a_vocabulary_of_whole_words():
    assert re.fullmatch("( is| RAG){3}", nextoken.load("toy").generate("Explain", regex="( is| RAG){3}").text)


def test_the_penalty_defaults_to_one(tiny):
    assert tiny.request("a").sampling.repetition_penalty == 1.1
    assert tiny.request("a", regex="a").sampling.repetition_penalty == 1
    assert tiny.request("a", regex="a", repetition_penalty=1.3).sampling.repetition_penalty == 1.3


def test_predict_shows_what_a_regex_leaves(tiny):
    assert {tiny.decode([id]) for id in tiny.predict("a", regex="[xy]", sample=True, top_p=1).final.nonzero()[0]} == {
        "x",
        "y",
    }


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"regex": "(?=a)b"}, "look-around"),
        ({"regex": 3}, "must be text"),
        ({"regex": "a" * 20_001}, "limit"),
        ({"json_schema": "{}"}, "as a dict"),
        ({"json_schema": {"$ref": "#"}}, "no value"),
        ({"json_schema": {"type": "integer", "minimum": 3, "maximum": 1}}, "no value"),
        ({"json_schema": {"prefixItems": 5}}, "wrong kind"),
        ({"json_schema": {}, "regex": "a"}, "one of them"),
        ({"tools": []}, "Use chat"),
    ],
)
def test_refusals(tiny, options, says):
    with pytest.raises(nextoken.NextokenError, match=says):
        tiny.generate("a", **options)


def test_a_tokenizer_that_adds_a_space_and_has_no_end_token():
    names = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "h", "i", "hi", "▁hi"]
    model = tokenizers.models.BPE(
        {name: id for id, name in enumerate(names)}, [("h", "i"), ("▁", "hi")], byte_fallback=True
    )
    inner = tokenizers.Tokenizer(model)
    inner.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    inner.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    grammar, chosen = Compiler(Tokenizer(inner))(f"start: {regex_rule('hi hi!')}", "regex"), []
    while not grammar.finished:
        grammar.mask(logits := np.zeros(len(names), np.float32))
        grammar.accept(token := int(logits.argmax()))
        chosen.append(names[token])
    assert chosen == ["hi", "▁hi", "<0x21>"]
