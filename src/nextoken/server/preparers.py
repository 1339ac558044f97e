"""The threads that parse, template, tokenize and compile, which would otherwise hold up every stream.

Requests queue in lanes, so that a plain one waits behind no grammar, and behind nothing much longer than itself.
"""

import asyncio
import threading
from bisect import bisect_left
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import Any

from nextoken.chat.grammar.worker import abandoned
from nextoken.model import Model
from nextoken.server.endpoint import Endpoint
from nextoken.server.json_body import parse_json
from nextoken.server.work import Work

LANE_BYTES = (8 << 10, 64 << 10, 512 << 10)  # the largest body in each lane but the last
GRAMMAR_THREADS = 16  # they mostly wait for a worker, and a grammar that is already compiled should find one free


class Preparers:
    def __init__(self, models: Mapping[str, Model]) -> None:
        self._models = models
        self._by_size = [ThreadPoolExecutor(2, "nextoken-prepare") for _ in range(len(LANE_BYTES) + 1)]
        self._grammars = ThreadPoolExecutor(GRAMMAR_THREADS, "nextoken-prepare-grammar")

    def close(self) -> None:
        for lane in (*self._by_size, self._grammars):
            lane.shutdown(cancel_futures=True)

    async def prepare(self, kind: type[Endpoint[Any]], body: bytes) -> tuple[Endpoint[Any], Work]:
        """Cancelling it takes the request out of its queue, or stops its grammar's compile."""

        def unless_constrained() -> tuple[Endpoint[Any], Work | None]:
            names = sorted(self._models, key=lambda name: not kind.suits(self._models[name]))
            endpoint = kind(parse_json(body), *names)
            return endpoint, None if endpoint.constrained else complete(endpoint)

        def complete(endpoint: Endpoint[Work]) -> Work:
            return endpoint.prepare(self._models[endpoint.served])

        run, context, left = asyncio.get_running_loop().run_in_executor, copy_context(), threading.Event()
        context.run(abandoned.set, left)
        try:
            endpoint, made = await run(self._by_size[bisect_left(LANE_BYTES, len(body))], unless_constrained)
            if made is None:
                made = await run(self._grammars, lambda: context.run(complete, endpoint))
            return endpoint, made
        finally:
            left.set()
