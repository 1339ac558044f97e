"""The threads that parse, template, tokenize and compile, which would otherwise hold up every stream.

Requests queue in lanes, so that a plain one waits behind no grammar, and behind nothing much longer than itself.
"""

import asyncio
import threading
from bisect import bisect_left
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context

from nextoken.chat.grammar.worker import abandoned
from nextoken.server.choices import Json
from nextoken.server.completion import Completion
from nextoken.server.fields import parse_json

LANE_BYTES = (8 << 10, 64 << 10, 512 << 10)  # the largest body in each lane but the last
GRAMMAR_THREADS = 16  # they mostly wait for a worker, and a grammar that is already compiled should find one free


class Preparers:
    def __init__(self) -> None:
        self._by_size = [ThreadPoolExecutor(2, "nextoken-prepare") for _ in range(len(LANE_BYTES) + 1)]
        self._grammars = ThreadPoolExecutor(GRAMMAR_THREADS, "nextoken-prepare-grammar")

    def close(self) -> None:
        for lane in (*self._by_size, self._grammars):
            lane.shutdown(cancel_futures=True)

    async def prepare(self, body: bytes, make: Callable[[Json], Completion]) -> Completion:
        """Cancelling it takes the request out of its queue, or stops its grammar's compile."""

        def unless_constrained() -> Completion | Json:
            fields = parse_json(body)
            return fields if _constrained(fields) else make(fields)

        run, context, left = asyncio.get_running_loop().run_in_executor, copy_context(), threading.Event()
        context.run(abandoned.set, left)
        try:
            made = await run(self._by_size[bisect_left(LANE_BYTES, len(body))], unless_constrained)
            return made if isinstance(made, Completion) else await run(self._grammars, context.run, make, made)
        finally:
            left.set()


def _constrained(fields: Json) -> bool:
    shaped = fields.get("response_format") not in (None, {"type": "text"})
    return shaped or fields.get("regex") is not None or bool(fields.get("tools"))
