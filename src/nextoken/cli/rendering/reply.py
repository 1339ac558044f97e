"""A reply on the terminal: the text on stdout as it arrives, then its speed on stderr."""

import sys
import time
from dataclasses import asdict

from nextoken.cli.rendering.terminal import note, print_json, write
from nextoken.engine import Reply
from nextoken.engine.stream import Stream

_CUT_SHORT = {"max_tokens": "cut at --max-tokens", "context": "cut: the context is full"}


def show_reply(stream: Stream, json: bool) -> Reply:
    """Run a stream to its end. If it is interrupted, its work stops."""
    started, first = time.perf_counter(), None
    with stream:
        try:
            for piece in stream:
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


def _summary(reply: Reply, waiting: float, writing: float) -> str:
    cached = f" ({reply.cached_tokens} cached)" if reply.cached_tokens else ""
    count = len(reply.ids)
    parts = [
        f"prompt: {reply.prompt_tokens} token{'s' * (reply.prompt_tokens != 1)}{cached} in {waiting * 1000:.0f} ms",
        f"reply: {count} token{'s' * (count != 1)}" + (f" at {(count - 1) / writing:.0f}/s" if count > 1 else ""),
        "" if reply.seed is None else f"seed {reply.seed}",
        _CUT_SHORT.get(reply.stopped_by, ""),
    ]
    return f"[{'; '.join(filter(None, parts))}]"
