"""A GGUF file's tokenizer gives the ids of the one that it was made from."""

from pathlib import Path

import pytest
import tokenizers
from huggingface_hub import hf_hub_download
from support.gguf_files import tokenizer_metadata

from nextoken.chat.prompt import encode_chat
from nextoken.checkpoint.gguf.vocabulary import read_tokenizer
from nextoken.families.config import Config

TEXTS = [
    "It's 12345.678 o'clock, isn't it? I'LL   wait.\n\n\n  Done  ",
    "Größe, naïve café; Привет, мир! 你好，世界。こんにちは 안녕하세요 مرحبا ٣٤٥ नमस्ते ½ 🦙👩‍👩‍👧",
    "def f(x):\r\n\tif x <= 0x1F:\n        return {'a': [1, 22, 333]}  # <|im_end|><|endoftext|>\n",
]


def built(metadata):
    return read_tokenizer(Config(metadata, "test.gguf"))


def sentencepiece(pieces, architecture="llama", **settings):
    """`pieces` maps text to score. They follow <unk>, <s>, </s> and the 256 bytes."""
    values = {
        "model": "llama",
        "tokens": ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces, "<b>", "[PAD]"],
        "token_type": [2, 3, 3, *[6] * 256, *[1] * len(pieces), 4, 5],
        "scores": [*[0.0] * 259, *map(float, pieces.values()), 0.0, 0.0],
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    values = {f"tokenizer.ggml.{key}": value for key, value in (values | settings).items()}
    return built(values | {"general.architecture": architecture})


def spelt(tokenizer, text):
    return [tokenizer.inner.id_to_token(id) for id in tokenizer.encode(text)]


@pytest.mark.parametrize(
    ("name", "pre"), [("HuggingFaceTB/SmolLM2-135M-Instruct", "smollm"), ("openai-community/gpt2", "gpt-2")]
)
def test_byte_level_vocabularies(name, pre):
    path = Path(hf_hub_download(name, "tokenizer.json"))
    original, tokenizer = tokenizers.Tokenizer.from_file(str(path)), built(tokenizer_metadata(path, pre))
    for text in [*TEXTS, Path(tokenizers.__file__).read_text()]:
        assert tokenizer.encode(text) == original.encode(text).ids
        assert tokenizer.decode(tokenizer.encode(text)) == text


def test_the_files_template_and_start_token(tiny_llama):
    metadata = tokenizer_metadata(tiny_llama / "tokenizer.json")
    assert spelt(built(metadata), "the") == ["th", "e"]
    tokenizer = built(metadata | {"tokenizer.ggml.add_bos_token": True})
    assert spelt(tokenizer, "the") == ["<s>", "th", "e"]
    assert encode_chat(tokenizer, [{"role": "user", "content": "th"}]).ids == [256, 255, 257]
    assert tokenizer.end_ids == {257}


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("llama-bpe", ["I", "'LL", "ĠaB", "Ġ", "123", "4", "!Ċ"]),
        ("qwen2", ["I", "'LL", "ĠaB", "Ġ", "1", "2", "3", "4", "!Ċ"]),
        ("tekken", ["I", "'LL", "Ġa", "B", "Ġ", "1", "2", "3", "4", "!Ċ"]),
        ("pixtral", ["I", "'LL", "Ġa", "B", "Ġ", "1", "2", "3", "4", "!Ċ"]),
        ("falcon3", ["I", "'LL", "ĠaB", "Ġ", "123", "4", "!Ċ"]),
        ("gpt-4o", ["I'LL", "Ġa", "B", "Ġ", "123", "4", "!Ċ"]),
        (None, ["I", "'", "LL", "ĠaB", "Ġ", "123", "4", "!", "Ċ"]),
    ],
)
def test_each_kind_cuts_words_its_own_way(tiny_llama, pre, words, caplog):
    splitter = built(tokenizer_metadata(tiny_llama / "tokenizer.json", pre)).inner.pre_tokenizer
    assert [word for word, _ in splitter.pre_tokenize_str("I'LL aB 1234!\n")] == words
    assert ("does not name its pre-tokenizer" in caplog.text) == (pre is None)


def test_sentencepiece_joins_the_best_scoring_pair_first():
    letters = dict.fromkeys("▁abc", -9)
    assert spelt(sentencepiece(letters | {"ab": -2, "bc": -1}), "abc") == ["<s>", "▁", "a", "bc"]
    assert spelt(sentencepiece(letters | {"ab": -1, "bc": -2, "▁ab": -3}), "abc") == ["<s>", "▁ab", "c"]


def test_sentencepiece_bytes_spaces_and_added_tokens():
    tokenizer = sentencepiece(dict.fromkeys("▁a", -9), add_space_prefix=False, add_bos_token=False)
    assert spelt(tokenizer, "a é<b></s>") == ["a", "▁", "<0xC3>", "<0xA9>", "<b>", "</s>"]
    assert all(tokenizer.decode(tokenizer.encode(text)) == text for text in TEXTS)
    assert tokenizer.size == 262  # the padding at the end is not a token


def test_gemma4_follows_its_merges_and_not_its_scores():
    pieces = dict.fromkeys("▁abc", -9) | {"ab": -2, "bc": -1}
    assert spelt(sentencepiece(pieces, model="gemma4", merges=["a b", "b c"]), "abc a") == ["<s>", "ab", "c", "▁", "a"]


def test_phi3s_marks_take_in_the_spaces_after_them():
    tokenizer = sentencepiece(dict.fromkeys("▁a", -9), "phi3")
    assert spelt(tokenizer, "<b>\na") == ["<s>", "<b>", "▁", "a"]


def test_sentencepiece_has_its_usual_start_and_end_unless_the_file_names_others(tiny_llama):
    metadata = tokenizer_metadata(tiny_llama / "tokenizer.json")
    values = {"model": "llama", "scores": [0.0] * 258, "add_space_prefix": False, "add_eos_token": True}
    metadata = {key: value for key, value in metadata.items() if not key.endswith("_id")}
    tokenizer = built(metadata | {f"tokenizer.ggml.{key}": value for key, value in values.items()})
    assert (tokenizer.encode("th"), tokenizer.end_ids) == ([1, 255, 2], {2})


def test_further_keys_that_llama_cpp_applies(tiny_llama):
    metadata = tokenizer_metadata(tiny_llama / "tokenizer.json")
    values = {"add_eos_token": True, "normalizer.nfc": True, "fim_pad_token_id": 256}
    tokenizer = built(metadata | {f"tokenizer.ggml.{key}": value for key, value in values.items()})
    assert tokenizer.decode(tokenizer.encode("e\u0301")) == "\u00e9</s>"
    assert tokenizer.end_ids == {256, 257}
