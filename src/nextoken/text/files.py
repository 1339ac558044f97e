"""The tokenizer's files in a checkpoint folder."""

import json
from pathlib import Path
from typing import Any

import tokenizers

from nextoken.errors import CheckpointError

_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def read_tokenizer(folder: Path) -> tuple[tokenizers.Tokenizer, dict[str, str | None], dict[str, str]]:
    """The tokenizer, its named special tokens (None where a file says there is none), and its templates by name."""
    path = folder / "tokenizer.json"
    if not path.is_file():
        raise CheckpointError(
            f"{folder} has no tokenizer.json. Copy it from the model's source, or write it with transformers: "
            "AutoTokenizer.from_pretrained(folder).save_pretrained(folder)."
        )
    try:
        inner = tokenizers.Tokenizer.from_str(_read_text(path))
    except CheckpointError:
        raise
    except Exception as error:  # the library raises nothing narrower
        raise _damaged(path, error) from None

    config_path = folder / "tokenizer_config.json"
    config = _read_json(config_path)
    # The map is the older place for the names: it counts only beside a config that does not list its added tokens.
    older = {} if "added_tokens_decoder" in config else _read_json(folder / "special_tokens_map.json")
    try:
        named = {
            name: value["content"] if isinstance(value, dict) else value
            for name, value in (config | older).items()
            if name.endswith("_token") and isinstance(value, str | dict | None)
        }
        _add_tokens(inner, config.get("added_tokens_decoder") or {}, named)
        return inner, named, _templates(folder, config)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise _damaged(config_path, f"an entry has the wrong form: {error}") from None


def _add_tokens(inner: tokenizers.Tokenizer, listed: dict[str, Any], named: dict[str, str | None]) -> None:
    """Add the tokens that only the config lists, and make sure that the named ones are special."""
    known = {token.content: token for token in inner.get_added_tokens_decoder().values()}
    for _, entry in sorted(listed.items(), key=lambda item: int(item[0])):
        if entry["content"] not in known:
            token = tokenizers.AddedToken(entry["content"], **{flag: entry[flag] for flag in _FLAGS if flag in entry})
            known[token.content] = token
            inner.add_tokens([token])
    for text in filter(None, named.values()):
        if inner.token_to_id(text) is not None and not (text in known and known[text].special):
            inner.add_special_tokens([known.get(text, text)])


def _templates(folder: Path, config: dict[str, Any]) -> dict[str, str]:
    files = {"default": folder / "chat_template.jinja", "tool_use": folder / "additional_chat_templates/tool_use.jinja"}
    if found := {name: _read_text(path) for name, path in files.items() if path.is_file()}:
        return found
    stored = config.get("chat_template") or _read_json(folder / "chat_template.json").get("chat_template") or {}
    if isinstance(stored, list):
        stored = {entry["name"]: entry["template"] for entry in stored}
    templates = {"default": stored} if isinstance(stored, str) else dict(stored)
    if not all(isinstance(text, str) for text in templates.values()):
        raise TypeError("a chat template is not text")
    return templates


def _read_text(path: Path) -> str:
    try:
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
    return CheckpointError(f"{path} cannot be read ({cause}). Download or copy it again.")
