"""The program of a grammar worker: llguidance's matchers, answering calls on standard input.

It runs as a script and imports little of nextoken, so that it starts quickly. `worker.py` is the other end.
"""

import os
import pickle
import re
import sys
import threading
import time
from contextlib import suppress
from functools import lru_cache
from typing import IO, Any

import llguidance
import psutil
import tokenizers

from nextoken.chat.grammar.schema.distinct import DistinctMatcher, Spellings
from nextoken.chat.grammar.schema.document import Document, SchemaError
from nextoken.chat.grammar.schema.lark import to_lark

STACK_BYTES, STACK_FRAMES = 128 << 20, 100_000  # compiling recurses for each `$ref` of a chain
MAX_DICTATED_BYTES = 50_000  # they are all tokenized again for each token


def send(pipe: IO[bytes], value: Any) -> None:
    data = pickle.dumps(value)
    rest = memoryview(len(data).to_bytes(8) + data)
    while rest:
        rest = rest[pipe.write(rest) :]


def receive(pipe: IO[bytes]) -> Any:
    return pickle.loads(_read(pipe, int.from_bytes(_read(pipe, 8))))


def _read(pipe: IO[bytes], size: int) -> bytearray:
    data = bytearray()
    while len(data) < size:
        if not (part := pipe.read(min(size - len(data), 1 << 16))):
            raise EOFError
        data += part
    return data


class Matchers:
    """Compiled grammars and replies' places in them, each under a key that the caller chooses."""

    def __init__(self, tokenizer_json: str, tokens: list[bytes], ends: list[int]) -> None:
        vocabulary = _Vocabulary(tokenizers.Tokenizer.from_str(tokenizer_json), tokens, ends[0])
        self._tokenizer = llguidance.LLTokenizer(llguidance.TokenizerWrapper(vocabulary), eos_token=ends)
        self._spellings = Spellings(tokens)
        self.held: dict[int, DistinctMatcher] = {}

    def compile(self, key: int, lark: str) -> str:
        """Why the grammar cannot be used, or nothing."""
        try:
            lark = re.sub("(?m)^%schema (.*)", lambda line: to_lark(_document(line[1])), lark)
        except SchemaError as error:
            return str(error)
        except (TypeError, ValueError, AttributeError, LookupError) as error:  # its draft lets unknown keywords be
            return f"a keyword has a value of the wrong kind ({error!s:.200})"
        limits = llguidance.LLParserLimits(verbose_errors=False)
        matcher = llguidance.LLMatcher(self._tokenizer, lark, log_level=0, limits=limits)
        self.held[key] = DistinctMatcher(matcher, self._spellings)
        if len(matcher.compute_ff_bytes()) > MAX_DICTATED_BYTES:
            return f"it dictates more than the limit of {MAX_DICTATED_BYTES:,} bytes in a row"
        if not matcher.is_error():
            matcher.compute_bitmask()  # some faults only show at the first token
        return _reason(matcher)

    def advance(self, key: int, compiled: int, tokens: list[int]) -> tuple[bool, bytes, str]:
        """After these tokens: whether the text is complete, the next token's mask, and why there is none, if so."""
        if key not in self.held:
            self.held[key] = DistinctMatcher(self.held[compiled].matcher.deep_copy(), self._spellings)
        place = self.held[key]
        for token in tokens:
            place.consume(token)
        matcher = place.matcher
        finished = matcher.is_stopped() and not matcher.is_error()
        return finished, place.mask(), _reason(matcher)

    def validate(self, schema: str, text: str) -> str:
        """How a JSON text breaks a schema, or nothing."""
        return _document(schema).violation(text)


_document = lru_cache(256)(Document)


class _Vocabulary:
    """A tokenizer as llguidance asks for it."""

    bos_token_id = None

    def __init__(self, inner: tokenizers.Tokenizer, tokens: list[bytes], end: int) -> None:
        self._inner, self.tokens, self.eos_token_id = inner, tokens, end
        self._ids = {data: id for id, data in enumerate(tokens)}
        self._longest = max(map(len, tokens))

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


def _reason(matcher: llguidance.LLMatcher) -> str:
    """llguidance's message, without its listing of a grammar that the user did not write."""
    if not matcher.is_error():
        return ""
    if matcher.get_error().startswith("NoExtensionBias"):
        return "no text that this model can write matches it"
    if matcher.get_error().startswith("panic"):
        return "llguidance fails on it with an internal error"
    lines = (line.strip() for line in matcher.get_error().splitlines())
    told = " ".join(
        line for line in lines if line and " | " not in f" {line} "[:12] and not line.startswith(("^", "<"))
    )
    reason = (told.partition("): ")[2] if told.startswith("at ") else told)[:400].rstrip(".")
    return reason or "llguidance gives no reason"


def _serve() -> None:
    """Each answer comes with the processor time that it took."""
    try:
        calls, answers = sys.stdin.buffer, open(sys.stdout.fileno(), "wb", buffering=0)  # noqa: SIM115
        matchers = Matchers(*receive(calls))
        send(answers, os.getpid())
        while True:
            method, arguments, dropped = receive(calls)
            for key in dropped:
                matchers.held.pop(key, None)
            began = time.process_time()
            answer = getattr(matchers, method)(*arguments)
            send(answers, (answer, time.process_time() - began))
    finally:
        os._exit(0)


def _main(parent: psutil.Process) -> None:
    with suppress(ImportError):  # Windows has no core files
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    sys.setrecursionlimit(STACK_FRAMES)
    threading.stack_size(STACK_BYTES)
    threading.Thread(target=_serve, daemon=True).start()
    with suppress(psutil.Error):  # a parent that is killed during a call can no longer stop it
        while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
            time.sleep(1)
    os._exit(0)


if __name__ == "__main__":
    _main(psutil.Process(int(sys.argv[1])))
