import json

import pytest
import tokenizers

from nextoken import CheckpointError, OptionError, PromptError
from nextoken.chat.prompt import encode_chat
from nextoken.text import Tokenizer

WORDS = ["Explain", "RAG", "is", "a", "retrieval", "method", "<eos>"]
TEXTS = ["", " Hello,  world!\n\n\tIt's 2024.", "你好 😀 é\x00", "a<|endoftext|> b <|im_end|>"]


def test_ids_match_transformers(smol_folder, gpt2_folder):
    from transformers import AutoTokenizer

    for folder in (smol_folder, gpt2_folder):
        ours, theirs = Tokenizer.from_folder(folder), AutoTokenizer.from_pretrained(folder)
        assert ours.size == len(theirs)
        for text in TEXTS:
            assert ours.encode(text) == theirs.encode(text)
            assert ours.decode(ours.encode(text)) == text


def test_spaces_before_a_digit_follow_tokenizer_json(smol_folder, smol):
    from transformers import PreTrainedTokenizerFast

    text = "Steps:\n\n1. Add  23"
    assert smol.encode(text) == PreTrainedTokenizerFast(tokenizer_file=str(smol_folder / "tokenizer.json")).encode(text)


def test_the_toy():
    toy = Tokenizer.from_words(WORDS, "<eos>")
    assert (toy.size, toy.start_id, toy.end_ids) == (7, None, {6})
    assert toy.encode(" Explain  RAG\n") == [0, 1]
    assert (toy.decode([0, 1, 6]), toy.token_text(3)) == ("Explain RAG <eos>", " a")
    with pytest.raises(PromptError, match=f"'cats'.*{' '.join(WORDS)}"):
        toy.encode("Explain cats")
    with pytest.raises(OptionError, match="no start token"):
        toy.encode("a", prepend_bos=True)


def test_prepend_bos_never_doubles_the_start_token(smol, pieces):
    assert smol.encode("hi", prepend_bos=True) == [smol.start_id, *smol.encode("hi")]
    assert pieces.encode("hi", prepend_bos=True) == pieces.encode("hi") == [1, pieces.inner.token_to_id("▁hi")]


def test_every_tokens_bytes_agree_with_decode(smol):
    expected = smol.inner.decode_batch([[id] for id in range(smol.size)], skip_special_tokens=False)
    assert [smol.token_bytes(id).decode(errors="replace") for id in range(smol.size)] == expected
    assert [smol.token_text(id) for id in smol.encode("你")] == ["\\xe4\\xbd", "\\xa0"]
    assert smol.token_text(50_000) == "<unused 50000>"


def test_bad_input_is_named(smol):
    with pytest.raises(PromptError, match=r"character 2 .* U\+D800"):
        smol.encode("ab\ud800")
    with pytest.raises(PromptError, match="not bytes"):
        smol.encode(b"ab")
    with pytest.raises(PromptError, match="8,000,001 characters"):
        smol.encode("a" * 8_000_001)
    for id in (49_152, -1, 1.5):
        with pytest.raises(PromptError, match=f"{id} .* 49152 tokens"):
            smol.decode([id])


@pytest.fixture
def save(tmp_path, pieces):
    def save(files):
        for name, content in ({"tokenizer.json": pieces.inner.to_str()} | files).items():
            (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content), "utf-8")
        return tmp_path

    return save


def test_stored_truncation_and_padding_are_ignored(save, pieces):
    inner = type(pieces.inner).from_str(pieces.inner.to_str())
    inner.enable_truncation(4)
    inner.enable_padding(length=64)
    assert len(Tokenizer.from_folder(save({"tokenizer.json": inner.to_str()})).encode("a a a a a a")) == 7


def test_end_tokens_are_united(save, pieces):
    folder = save({"special_tokens_map.json": {"bos_token": "<s>", "eos_token": {"content": "</s>"}}})
    tokenizer = Tokenizer.from_folder(folder, end_ids=[7, 8, 10**6])
    assert tokenizer.end_ids == {2, 7, 8, pieces.inner.token_to_id("<|end|>")}
    assert tokenizer.start_id == 1


def test_tokens_that_only_the_config_lists_are_added(save, pieces):
    listed = {str(pieces.size): {"content": "<eos>", "special": True}}
    tokenizer = Tokenizer.from_folder(save({"tokenizer_config.json": {"added_tokens_decoder": listed}}))
    assert tokenizer.encode("<eos>") == [1, pieces.size]
    assert pieces.size in tokenizer.end_ids


@pytest.mark.parametrize(
    "files",
    [
        {"tokenizer_config.json": {"chat_template": "{{ 'hi' }}"}},
        {"tokenizer_config.json": {"chat_template": "old"}, "chat_template.jinja": "\ufeff{{ 'hi' }}"},
        {"chat_template.json": {"chat_template": "{{ 'hi' }}"}},
        {"tokenizer_config.json": {"chat_template": [{"name": "default", "template": "{{ 'hi' }}"}]}},
    ],
)
def test_each_place_for_a_template(save, files):
    assert Tokenizer.from_folder(save(files)).chat_template == "{{ 'hi' }}"


def test_tools_select_the_tool_template(save):
    named = [
        {"name": "tool_use", "template": "{{ tools[0].function.name }}{{ messages[0].content }}"},
        {"name": "default", "template": "hi{{ messages[0].content }}"},
    ]
    tokenizer = Tokenizer.from_folder(save({"tokenizer_config.json": {"chat_template": named}}))
    assert tokenizer.decode(encode_chat(tokenizer, "a").ids) == "hia"
    assert tokenizer.decode(encode_chat(tokenizer, "a", [{"name": "b"}]).ids) == "ba"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("tokenizer.json", '{"version": "1.0", "mod'),
        ("tokenizer.json", "version https://git-lfs.github.com/spec/v1\n"),
        ("tokenizer_config.json", "{"),
        ("tokenizer_config.json", []),
        ("tokenizer_config.json", {"chat_template": [3]}),
        ("tokenizer_config.json", {"eos_token": {"text": "x"}}),
    ],
)
def test_a_damaged_file_is_named(save, name, content):
    with pytest.raises(CheckpointError, match=name):
        Tokenizer.from_folder(save({name: content}))


def test_a_missing_tokenizer_is_named(tmp_path):
    with pytest.raises(CheckpointError, match=r"no tokenizer\.json"):
        Tokenizer.from_folder(tmp_path)


def test_skipped_ids_count_towards_the_size():
    tokenizer = Tokenizer(tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 7})))
    assert (tokenizer.size, tokenizer.decode([7])) == (8, "b")


def test_a_panic_in_the_library_is_a_prompt_error():
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0, "b": 1}, []))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Split(tokenizers.Regex("(a+)+(?=c)"), "isolated")
    inner.decoder = tokenizers.decoders.Strip("a", 1, 1)
    inner.add_special_tokens(["<end>"])
    tokenizer, text = Tokenizer(inner, chat_template="{{ messages[0].content }}"), "a" * 40 + "bc"
    for call in (
        lambda: tokenizer.encode(text),
        lambda: encode_chat(tokenizer, f"<end>{text}"),
        lambda: tokenizer.decode([0]),
    ):
        with pytest.raises(PromptError, match="The tokenizer cannot"):
            call()
