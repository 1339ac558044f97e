"""Grammars, compiled by llguidance. Before each choice, a grammar rules out the tokens that would break it."""

import json
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import llguidance
import numpy as np
from llguidance import LLMatcher

from nextoken.arrays import Floats
from nextoken.errors import CapacityError, OptionError
from nextoken.structured.calls import MARKUP
from nextoken.text import Tokenizer
from nextoken.text.messages import check_text, plain

MAX_SCHEMA_LENGTH = 200_000
MAX_REGEX_LENGTH = 20_000

# One line, spaced as `json.dumps` does. Left free, a small model can write white space until it runs out of tokens.
LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}

# For each byte of a mask, the most that its eight logits may be.
_CEILINGS = np.where(np.arange(256)[:, None] >> np.arange(8) & 1, np.inf, -np.inf).astype(np.float32)
_SPECIAL = b"\xff"  # llguidance's mark on a token that is not text


def json_rule(schema: Any, option: str, lenient: bool = False) -> str:
    """A schema as the body of a Lark rule. With `lenient`, keywords that cannot be enforced are passed over."""
    if hasattr(schema, "model_json_schema"):
        schema = schema.model_json_schema()
    if not isinstance(schema, Mapping):
        raise OptionError(f"{option} must be a JSON schema, as a dict, not {type(schema).__name__}.", option)
    text = json.dumps(plain(schema, option) | {"x-guidance": LAYOUT | {"lenient": lenient}}, ensure_ascii=False)
    if len(text) > MAX_SCHEMA_LENGTH:
        raise OptionError(f"{option} has {len(text):,} characters. The limit is {MAX_SCHEMA_LENGTH:,}.", option)
    return f"%json {text}"


def regex_rule(regex: Any) -> str:
    if len(check_text(regex, "regex")) > MAX_REGEX_LENGTH:
        raise OptionError(f"regex has {len(regex):,} characters. The limit is {MAX_REGEX_LENGTH:,}.", "regex")
    return f"/{llguidance.regex_to_lark(regex)}/" if regex else '""'


class Grammar:
    """One reply's place in a grammar: a `sampling.Constraint`."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher

    def __copy__(self) -> "Grammar":
        return Grammar(self._matcher.deep_copy())

    @property
    def finished(self) -> bool:
        return self._matcher.is_stopped()

    def mask(self, logits: Floats) -> None:
        allowed = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        np.minimum(logits, _CEILINGS.take(allowed, axis=0).ravel()[: len(logits)], out=logits)

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise CapacityError(f"The grammar cannot go on: {_reason(self._matcher)}. Simplify the schema or regex.")


class Compiler:
    """Compiles Lark grammars for one vocabulary, and remembers the latest."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        vocabulary = _Vocabulary(tokenizer)
        self._tokenizer = llguidance.LLTokenizer(llguidance.TokenizerWrapper(vocabulary), eos_token=vocabulary.ends)
        self._compiled = lru_cache(maxsize=16)(self._compile)

    def __call__(self, lark: str, option: str) -> Grammar:
        return Grammar(self._compiled(lark, option).deep_copy())

    def _compile(self, lark: str, option: str) -> LLMatcher:
        limits = llguidance.LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._tokenizer, lark, log_level=0, limits=limits)
        if not matcher.is_error():
            matcher.compute_bitmask()  # some faults only show at the first token
        if matcher.is_error():
            raise OptionError(f"{option} cannot be used: {_reason(matcher)}.", option)
        return matcher


class _Vocabulary:
    """A tokenizer as llguidance asks for it. The bytes are the ones that a reply's text is made of."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._inner = tokenizer.inner
        added = self._inner.get_added_tokens_decoder()
        special = {id for id, token in added.items() if token.special and token.content not in MARKUP}
        special |= tokenizer.end_ids
        spellings = enumerate(map(tokenizer.token_bytes, range(tokenizer.size)))
        self.tokens = [_SPECIAL + data if id in special or not data else data for id, data in spellings]
        self.ends = sorted(tokenizer.end_ids) or [len(self.tokens)]
        if not tokenizer.end_ids:  # llguidance needs one; this one is past the logits, so it is never chosen
            self.tokens.append(_SPECIAL + b"<end>")
        self.tokens += sorted({bytes([byte]) for byte in range(255)} - set(self.tokens))  # so are bytes that it lacks
        self.eos_token_id = self.ends[0]
        self._ids = {data: id for id, data in enumerate(self.tokens)}
        self._longest = max(map(len, self.tokens))

    def __call__(self, data: bytes) -> list[int]:
        """The tokens for text that the grammar dictates: the tokenizer's own, if they spell it exactly."""
        text = data.decode(errors="replace")
        for lead in ("", "\x02"):  # some tokenizers put a space before a text, but not before its second character
            try:
                skip, ids = (self._inner.encode(part, add_special_tokens=False).ids for part in (lead, lead + text))
            except Exception:  # the library raises nothing narrower
                break
            if b"".join(self.tokens[id] for id in ids[len(skip) :]) == data:
                return list(ids[len(skip) :])
        return self._longest_first(data)

    def _longest_first(self, data: bytes) -> list[int]:
        ids, start = [], 0
        while start < len(data):
            starts = (data[start : start + size] for size in range(self._longest, 0, -1))
            if (found := next((piece for piece in starts if piece in self._ids), None)) is None:
                break
            ids.append(self._ids[found])
            start += len(found)
        return ids


def _reason(matcher: LLMatcher) -> str:
    """llguidance's message, without its listing of a grammar that the user did not write."""
    if matcher.get_error().startswith("NoExtensionBias"):
        return "no text that this model can write matches it"
    lines = (line.strip() for line in matcher.get_error().splitlines())
    told = " ".join(
        line for line in lines if line and " | " not in f" {line} "[:12] and not line.startswith(("^", "<"))
    )
    return (told.partition("): ")[2] if told.startswith("at ") else told)[:400].rstrip(".")
