"""A reply on the terminal: the answer on stdout as it arrives, and its thought and speed on stderr."""

import sys
import time
from collections.abc import Iterator
from dataclasses import asdict

from nextoken.cli.rendering.terminal import note, print_json, write
from nextoken.engine import Piece, Reply
from nextoken.engine.stream import Stream

_CUT_SHORT = {"max_tokens": "cut at --max-tokens", "context": "cut: the context is full"}


def show_reply(stream: Stream, json: bool, prefill: str | None = None) -> Reply:
    """Run a stream to its end. If it is interrupted, its work stops. `prefill` is how its answer began."""
    started, first = time.perf_counter(), None
    if prefill and not json:
        write(prefill)
    with stream:
        try:
            for piece in stream if json else _thought_shown(stream):
                first = first or time.perf_counter()
                if piece.text and not json:
                    write(piece.text)
        except KeyboardInterrupt:
            if sys.stdout.isatty():
                write("\n")
            raise
        reply, ended = stream.reply, time.perf_counter()
    if json:
        print_json(asdict(reply))
    else:
        write("\n")
    note(_summary(reply, (first or ended) - started, ended - (first or ended)))
    return reply


def _thought_shown(pieces: Iterator[Piece]) -> Iterator[Piece]:
    """Marked off by words too, since a log has no colours."""
    thinking = False
    try:
        for piece in pieces:
            if piece.reasoning:
                note(piece.reasoning if thinking else f"[thinking]\n{piece.reasoning}", end="")
                thinking = True
            if piece.text and thinking:
                note("\n[answer]")
                thinking = False
            yield piece
    finally:
        if thinking:
            note("")


def _summary(reply: Reply, waiting: float, writing: float) -> str:
    cached = f" ({reply.cached_tokens} cached)" if reply.cached_tokens else ""
    count = len(reply.ids)
    parts = [
        f"prompt: {reply.prompt_tokens} token{'s' * (reply.prompt_tokens != 1)}{cached} in {waiting * 1000:.0f} ms",
        f"reply: {count} token{'s' * (count != 1)}" + (f" at {(count - 1) / writing:.0f}/s" if count > 1 else ""),
        f"{reply.reasoning_tokens} of them thinking" if reply.reasoning_tokens else "",
        "" if reply.seed is None else f"seed {reply.seed}",
        _CUT_SHORT.get(reply.stopped_by, ""),
    ]
    return f"[{'; '.join(filter(None, parts))}]"
