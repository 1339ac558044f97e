"""The tokenizer and chat template that a GGUF file carries, rebuilt with the tokenizers library."""

import logging
from dataclasses import dataclass
from typing import Any

import tokenizers
from gguf import TokenType
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, processors

from nextoken.families.config import Config
from nextoken.text.files import library_errors
from nextoken.text.tokenizer import Tokenizer

_AT = "tokenizer.ggml."
_SPACE = "▁"
# A file has room for one end token, but chat models also stop at these.
_ENDS = {"<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<end_of_turn>"}
_OWN_ENDS = {"phi3": {"<|end|>"}, "gemma4": {"<eos>", "<turn|>", "<|tool_response>"}}  # by architecture
_TURN_MARKS = {*_ENDS, "<start_of_turn>"}
_END_KEYS = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
MOST_CUTTING = 1 << 27  # the sum of the squares of SentencePiece's pieces' lengths, which finding the merges costs
MOST_MARKED = 1 << 22  # characters in all the special and added tokens, which the library builds an automaton from


@dataclass(frozen=True)
class _Splitting:
    """How a byte-level vocabulary cuts text into words. The file gives only a name for it."""

    patterns: tuple[str, ...]
    composed: bool = False  # text is first put in Unicode's form NFC
    whole_words: bool = False  # a word that is in the vocabulary skips the merges
    starts: bool = False  # a start token is added unless the file says otherwise


def _words(digits: str, letter: str = r"\p{L}") -> str:
    return (
        rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?[{letter}]+|{digits}"
        rf"| ?[^\s{letter}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


def _cased_words(digits: str, suffix: str = "") -> str:
    """A capital after a small letter starts a new word."""
    lead = r"[^\r\n\p{L}\p{N}]?"
    upper, lower = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
    return (
        rf"{lead}{upper}*{lower}+{suffix}|{lead}{upper}+{lower}*{suffix}|{digits}"
        r"| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3 = _words(r"\p{N}{1,3}")
_NAMES = {
    "default": _Splitting((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9][0-9][0-9]")),
    "gpt-2 phi-2 gigachat a.x-4.0 mellum exaone4 mpt olmo jais trillion granite-docling": _Splitting((_GPT2,)),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": _Splitting((r"\p{N}", _GPT2)),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2": _Splitting((_LLAMA3,), whole_words=True, starts=True),
    "smaug-bpe dbrx": _Splitting((_LLAMA3,)),
    "qwen2 deepseek-r1-qwen": _Splitting((_words(r"\p{N}"),), composed=True),
    "stablelm2 megrez kormo hunyuan solar-open domyn-edge": _Splitting((_words(r"\p{N}"),)),
    "qwen35": _Splitting((_words(r"\p{N}", r"\p{L}\p{M}"),), composed=True),
    "tekken pixtral": _Splitting((_cased_words(r"\p{N}"),), whole_words=True, starts=True),
    "gpt-4o llama4 kanana2 talkie": _Splitting((_cased_words(r"\p{N}{1,3}", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"),)),
}
_SPLITTINGS = {name: splitting for names, splitting in _NAMES.items() for name in names.split()}


def read_tokenizer(metadata: Config) -> Tokenizer:
    build = metadata.choice(f"{_AT}model", {"gpt2": _byte_level, "llama": _sentencepiece, "gemma4": _merged_pieces})
    architecture = str(metadata.values.get("general.architecture"))
    ends = _ENDS | _OWN_ENDS.get(architecture, set())
    metadata.refuse(f"{_AT}suppress_tokens")
    if build is _sentencepiece:
        metadata = metadata.over({f"{_AT}bos_token_id": 1, f"{_AT}eos_token_id": 2})
    tokens = _array(metadata, "tokens", str)
    kinds = _array(metadata, "token_type", int, len(tokens))
    named = {
        name: metadata.count(f"{_AT}{name}_token_id", least=0, most=len(tokens) - 1)
        for name in ("bos", *_END_KEYS)
        if metadata.has(f"{_AT}{name}_token_id")
    }
    size = len(tokens)
    while size and kinds[size - 1] == TokenType.UNUSED and size - 1 not in named.values():
        size -= 1  # padding for the embedding's spare rows
    ids = _numbered(tokens[:size])
    special, plain = (TokenType.CONTROL.value, TokenType.UNKNOWN.value), TokenType.USER_DEFINED.value
    marked = {id for id in range(size) if kinds[id] in (*special, plain)} | set(named.values())
    if sum(len(tokens[id]) for id in marked) > MOST_MARKED:
        raise metadata.error(f"its special tokens have more than {MOST_MARKED:,} characters, which is the limit")

    def added_token(id: int) -> AddedToken:
        """Phi-3's marks take in the spaces that follow them."""
        text = tokens[id]
        strips = architecture == "phi3" and build is _sentencepiece and text not in ("<unk>", "<s>", "<|endoftext|>")
        return AddedToken(text, normalized=False, rstrip=strips, special=kinds[id] != plain or text in _TURN_MARKS)

    with library_errors(
        lambda error: metadata.error(f"its tokenizer is damaged ({error!s:.200}). Download or convert it again")
    ):
        inner, starts = build(metadata, ids, kinds)
        inner.add_tokens([added_token(id) for id in sorted(marked)])
        asked = {"bos": metadata.flag(f"{_AT}add_bos_token", starts), "eos": metadata.flag(f"{_AT}add_eos_token")}
        if added := [name for name in asked if asked[name] and name in named]:
            form = [piece for piece in ("bos", "$A", "eos") if piece in (*added, "$A")]
            marks = [{"id": name, "ids": [named[name]], "tokens": [tokens[named[name]]]} for name in added]
            inner.post_processor = processors.TemplateProcessing(form, [*form, "$B"], marks)
    return Tokenizer(
        inner,
        start_id=named.get("bos"),
        end_ids=[id for name, id in named.items() if name != "bos"] + [id for id in marked if tokens[id] in ends],
        chat_template=_text(metadata, "tokenizer.chat_template"),
        tool_template=_text(metadata, "tokenizer.chat_template.tool_use"),
        special_tokens={f"{name}_token": tokens[id] for name, id in named.items()},
    )


def _byte_level(metadata: Config, ids: dict[str, int], kinds: list[int]) -> tuple[tokenizers.Tokenizer, bool]:
    if not metadata.values.get(f"{_AT}pre"):
        logging.getLogger("nextoken").warning(
            "%s does not name its pre-tokenizer, so text is cut as llama.cpp would guess, which can make replies "
            "worse. Convert the model again.",
            metadata.origin,
        )
        metadata = metadata.changed(**{f"{_AT}pre": "default"})
    splitting = metadata.choice(f"{_AT}pre", _SPLITTINGS)
    metadata.choice(f"{_AT}metaspace.prepend_scheme", {"never": None}, "never")
    inner = tokenizers.Tokenizer(models.BPE(ids, _merges(metadata), ignore_merges=splitting.whole_words))
    if metadata.flag(f"{_AT}normalizer.nfc", splitting.composed):
        inner.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    inner.pre_tokenizer = pre_tokenizers.Sequence([*splits, as_bytes])
    inner.decoder = decoders.ByteLevel()
    return inner, splitting.starts


def _sentencepiece(metadata: Config, ids: dict[str, int], kinds: list[int]) -> tuple[tokenizers.Tokenizer, bool]:
    """SentencePiece keeps no merges: it joins whichever two neighbours make the piece with the best score."""
    scores, normal = _array(metadata, "scores", float, len(kinds)), TokenType.NORMAL.value
    pieces = sorted((piece for piece, id in ids.items() if kinds[id] == normal), key=lambda piece: -scores[ids[piece]])
    if sum(len(piece) ** 2 for piece in pieces) > MOST_CUTTING:
        raise metadata.error(f"{_AT}tokens has pieces far longer than SentencePiece makes. Convert it again")
    known = set(pieces)
    merges = [
        (left, right)
        for piece in pieces
        for cut in range(len(piece) - 1, 0, -1)
        if (left := piece[:cut]) in known and (right := piece[cut:]) in known
    ]
    return _over_characters(metadata, ids, kinds, merges), True


def _merged_pieces(metadata: Config, ids: dict[str, int], kinds: list[int]) -> tuple[tokenizers.Tokenizer, bool]:
    """SentencePiece's pieces, with a list of merges."""
    return _over_characters(metadata.over({f"{_AT}add_space_prefix": False}), ids, kinds, _merges(metadata)), True


def _merges(metadata: Config) -> list[Any]:
    return [tuple(merge.split(" ")) for merge in _array(metadata, "merges", str)]


def _over_characters(
    metadata: Config, ids: dict[str, int], kinds: list[int], merges: list[Any]
) -> tokenizers.Tokenizer:
    """A character that is no piece falls back on its bytes."""
    unknown = next((piece for piece, id in ids.items() if kinds[id] == TokenType.UNKNOWN), None)
    inner = tokenizers.Tokenizer(models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    spacing: list[Any] = [normalizers.Replace(" ", _SPACE)]
    spelling: list[Any] = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if metadata.flag(f"{_AT}add_space_prefix", True):
        spacing.append(normalizers.Prepend(_SPACE))
        spelling.append(decoders.Strip(" ", left=1))
    inner.normalizer, inner.decoder = normalizers.Sequence(spacing), decoders.Sequence(spelling)
    return inner


def _numbered(tokens: list[str]) -> dict[str, int]:
    """Each token's id. A repeated token gets another spelling, so that no id is lost."""
    ids = dict(zip(tokens, range(len(tokens)), strict=True))
    if len(ids) < len(tokens):
        ids = {}
        for id, token in enumerate(tokens):
            ids[f"<repeated {id}>" if token in ids else token] = id
    return ids


def _array(metadata: Config, key: str, kind: type, length: int | None = None) -> list[Any]:
    values = metadata.values.get(_AT + key)
    if not isinstance(values, list) or (values and type(values[0]) is not kind) or length not in (None, len(values)):
        raise metadata.error(f"{_AT}{key} is missing, or is not a list that fits the vocabulary. Convert it again")
    return values


def _text(metadata: Config, key: str) -> str | None:
    value = metadata.values.get(key)
    if not isinstance(value, str | None):
        raise metadata.error(f"{key} must be text")
    return value
