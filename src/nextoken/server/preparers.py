"""The threads that parse, template, tokenize and compile, which would otherwise hold up every stream.

Requests queue in lanes, so that a plain one waits behind no grammar, and behind nothing much longer than itself.
"""

import asyncio
import threading
from bisect import bisect_left
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context

from nextoken.chat.grammar.worker import abandoned
from nextoken.model import Model
from nextoken.server.completion import Completion
from nextoken.server.dialects.base import Dialect
from nextoken.server.json_body import parse_json

LANE_BYTES = (8 << 10, 64 << 10, 512 << 10)  # the largest body in each lane but the last
GRAMMAR_THREADS = 16  # they mostly wait for a worker, and a grammar that is already compiled should find one free


class Preparers:
    def __init__(self, model: Model, name: str) -> None:
        self._model, self._name = model, name
        self._by_size = [ThreadPoolExecutor(2, "nextoken-prepare") for _ in range(len(LANE_BYTES) + 1)]
        self._grammars = ThreadPoolExecutor(GRAMMAR_THREADS, "nextoken-prepare-grammar")

    def close(self) -> None:
        for lane in (*self._by_size, self._grammars):
            lane.shutdown(cancel_futures=True)

    async def prepare(self, kind: type[Dialect], body: bytes) -> tuple[Dialect, Completion]:
        """Cancelling it takes the request out of its queue, or stops its grammar's compile."""

        def unless_constrained() -> tuple[Dialect, Completion | None]:
            dialect = kind(parse_json(body), self._name)
            return dialect, None if dialect.conversation.constrained else complete(dialect)

        def complete(dialect: Dialect) -> Completion:
            return Completion(self._model, dialect.conversation)

        run, context, left = asyncio.get_running_loop().run_in_executor, copy_context(), threading.Event()
        context.run(abandoned.set, left)
        try:
            dialect, made = await run(self._by_size[bisect_left(LANE_BYTES, len(body))], unless_constrained)
            if made is None:
                made = await run(self._grammars, lambda: context.run(complete, dialect))
            return dialect, made
        finally:
            left.set()
