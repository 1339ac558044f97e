"""The tokenizer's files in a checkpoint folder."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import tokenizers

from nextoken.errors import CheckpointError, NextokenError

TOKENIZER, _CONFIG, _MAP = "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"
_TEMPLATES = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}
_OLDER_TEMPLATES = "chat_template.json"
FILES = (TOKENIZER, _CONFIG, _MAP, *_TEMPLATES.values(), _OLDER_TEMPLATES)

LARGEST_FILE = 128 << 20
MOST_TOKENS = 1 << 22
LONGEST_PIECE = 2048  # bytes. The library frees a Unigram vocabulary by recursion, a call for each byte
MOST_GROWTH = 256  # how many times longer the steps of a normalizer or decoder may make a text

_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


@contextmanager
def library_errors(explain: Callable[[BaseException], NextokenError]) -> Iterator[None]:
    """The tokenizers library raises plain `Exception`, or when it panics, a `BaseException` that cannot be imported."""
    try:
        yield
    except BaseException as error:
        failed = isinstance(error, Exception) or type(error).__name__ == "PanicException"
        if isinstance(error, NextokenError) or not failed:
            raise
        raise explain(error) from None


def files_read(folder: Path) -> list[str]:
    """The files that count if they exist: an older place is read only where the newer one says nothing."""
    config = _read_json(folder / _CONFIG)
    superseded = {
        _MAP: "added_tokens_decoder" in config,
        _OLDER_TEMPLATES: config.get("chat_template") or any((folder / name).is_file() for name in _TEMPLATES.values()),
    }
    return [name for name in FILES if not superseded.get(name)]


def read_tokenizer(folder: Path) -> tuple[tokenizers.Tokenizer, dict[str, str | None], dict[str, str]]:
    """The tokenizer, its named special tokens (None where a file says there is none), and its templates by name."""
    path = folder / TOKENIZER
    if not path.is_file():
        raise CheckpointError(
            f"{folder} has no tokenizer.json. Copy it from the model's source, or write it with transformers: "
            "AutoTokenizer.from_pretrained(folder).save_pretrained(folder)."
        )
    with library_errors(lambda error: _damaged(path, error)):
        inner = _load(_read_text(path))

    config = _read_json(folder / _CONFIG)
    if config.get("fast_tokenizer_files"):
        raise CheckpointError(f"{folder / _CONFIG} has fast_tokenizer_files, which nextoken does not implement.")
    older = _read_json(folder / _MAP) if _MAP in files_read(folder) else {}
    with library_errors(lambda error: _damaged(folder / _CONFIG, f"an entry has the wrong form: {error}")):
        named = {
            name: value["content"] if isinstance(value, dict) else value
            for name, value in (config | older).items()
            if name.endswith("_token") and isinstance(value, str | dict | None)
        }
        _add_tokens(inner, config.get("added_tokens_decoder") or {}, named)
        return inner, named, _templates(folder, config)


def _load(text: str) -> tokenizers.Tokenizer:
    """What would end the process inside the library is refused first, and what would fail on any text, after."""
    for pieces in _values(text, "vocab", "["):
        if any(len(piece.encode()) > LONGEST_PIECE for piece, _ in pieces):
            raise ValueError(f"a piece has more than {LONGEST_PIECE:,} bytes, which is the limit")
    for stage in ("normalizer", "pre_tokenizer", "decoder"):
        if any(_growth(step) > MOST_GROWTH for step in _values(text, stage, "{")):
            raise ValueError(f"its {stage} can make a text over {MOST_GROWTH} times as long, which is the limit")
    inner = tokenizers.Tokenizer.from_str(text)
    # Listing the vocabulary is slow, so it is done only if some number has seven digits.
    if re.search(r":\s*\d{7}", text) and max(inner.get_vocab().values(), default=0) >= MOST_TOKENS:
        raise ValueError(f"it has ids past {MOST_TOKENS:,}, which is the limit")
    inner.no_truncation()
    inner.no_padding()
    for trial in ("", "A trial, é 1\n"):
        with suppress(Exception):  # a vocabulary may lack these words. A panic gets through
            inner.decode(inner.encode(trial).ids, skip_special_tokens=False)
    return inner


def _values(text: str, key: str, bracket: str) -> Iterator[Any]:
    """The objects or lists that a JSON text has under `key`, without the cost of parsing a whole vocabulary."""
    for found in re.finditer(rf'"{key}"\s*:\s*(?={re.escape(bracket)})', text):
        yield json.JSONDecoder().raw_decode(text, found.end())[0]


def _growth(step: dict[str, Any]) -> int:
    """How many times longer a step can make a text by what it writes into it. Steps in sequence multiply."""
    written = step.get("content") or step.get("prepend") or ""
    growth = 2 if step.get("type") == "ByteLevel" else max(len(written), 1)
    for part in step.get("normalizers") or step.get("pretokenizers") or step.get("decoders") or ():
        growth = min(growth * _growth(part), MOST_GROWTH + 1)
    return growth


def _add_tokens(inner: tokenizers.Tokenizer, listed: dict[str, Any], named: dict[str, str | None]) -> None:
    """Add the tokens that only the config lists, and make sure that the named ones are special."""
    known = {token.content: token for token in inner.get_added_tokens_decoder().values()}
    new = []
    for _, entry in sorted(listed.items(), key=lambda item: int(item[0])):
        if entry["content"] not in known:
            token = tokenizers.AddedToken(entry["content"], **{flag: entry[flag] for flag in _FLAGS if flag in entry})
            known[token.content] = token
            new.append(token)
    if new:
        inner.add_tokens(new)  # in one call, since each call builds the matcher anew
    present = [text for text in dict.fromkeys(named.values()) if text and inner.token_to_id(text) is not None]
    if plain := [known.get(text, text) for text in present if not (text in known and known[text].special)]:
        inner.add_special_tokens(plain)


def _templates(folder: Path, config: dict[str, Any]) -> dict[str, str]:
    if found := {name: _read_text(folder / file) for name, file in _TEMPLATES.items() if (folder / file).is_file()}:
        return found
    stored = config.get("chat_template") or _read_json(folder / _OLDER_TEMPLATES).get("chat_template") or {}
    if isinstance(stored, list):
        stored = {entry["name"]: entry["template"] for entry in stored}
    templates = {"default": stored} if isinstance(stored, str) else dict(stored)
    if not all(isinstance(text, str) for text in templates.values()):
        raise TypeError("a chat template is not text")
    return templates


def _read_text(path: Path) -> str:
    try:
        if path.stat().st_size > LARGEST_FILE:
            raise _damaged(path, f"it has more than {LARGEST_FILE:,} bytes, which is the limit")
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise _damaged(path, error) from None
    if text.startswith("version https://git-lfs"):
        raise CheckpointError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its folder.")
    return text


def _read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(_read_text(path)) if path.is_file() else {}
    except (ValueError, RecursionError) as error:
        raise _damaged(path, error) from None
    if not isinstance(value, dict):
        raise _damaged(path, "it holds no JSON object")
    return value


def _damaged(path: Path, cause: object) -> CheckpointError:
    return CheckpointError(f"{path} cannot be read ({cause!s:.200}). Download or copy it again.")
