"""A request over HTTP: admit it, wait for the engine, send the answer, and stop if the client goes away."""

import asyncio
import logging
from collections.abc import Mapping
from time import perf_counter
from traceback import format_tb
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from nextoken.model import Model
from nextoken.server.completion import Completion
from nextoken.server.dialects.base import Dialect
from nextoken.server.driver import Driver, EngineDownError, Ticket
from nextoken.server.endpoint import Endpoint, Json, encode
from nextoken.server.metrics import Metrics
from nextoken.server.preparers import Preparers
from nextoken.server.problems import ENGINE_DOWN, Problem, describe
from nextoken.server.sharing import share_threads
from nextoken.server.work import Work

MAX_QUEUE = 512
CLIENT_LEFT = 499  # only for the metrics

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class QueueFullError(Exception):
    pass


class Exchanges:
    """The ASGI application behind the route of every endpoint."""

    def __init__(self, models: Mapping[str, Model], max_queue: int) -> None:
        share_threads(list(models.values()))
        self._max_queue, self.metrics = max_queue, Metrics(models)
        self._driver = Driver(model.engine for model in models.values())
        self._preparers = Preparers(models)
        self._requests = self._further = 0  # accepted and not yet sent; and their choices after the first

    @property
    def healthy(self) -> bool:
        return self._driver.alive

    def close(self) -> None:
        self._driver.close()
        self._preparers.close()

    async def answer(self, kind: type[Endpoint[Any]], scope: Scope, receive: Receive, send: Send) -> None:
        arrived, further = perf_counter(), 0
        self._requests += 1
        try:
            if self._requests > self._max_queue:
                raise QueueFullError
            body = await Request(scope, receive).body()
            endpoint, work = await self._prepare(kind, body, receive)
            further = len(work.requests[1:])
            self._further += further
            if further and self._further > max(self._max_queue, further):  # alone, it always fits
                raise QueueFullError
            status = await self._run(endpoint, self._driver.start(work), arrived, scope, receive, send)
        except ClientDisconnect:
            status = CLIENT_LEFT
        except QueueFullError:
            status, message = 429, f"The queue is full, at {self._max_queue} replies. Try again shortly."
            await _refusal(kind, Problem(status, message, "queue_full"), {"retry-after": "1"})(scope, receive, send)
        except (Exception, asyncio.CancelledError) as error:
            status = (problem := _report(error)).status
            await _refusal(kind, problem)(scope, receive, send)
        finally:
            self._requests -= 1
            self._further -= further
        self.metrics.requests.labels(kind.route, status).inc()

    async def _prepare(self, kind: type[Endpoint[Any]], body: bytes, receive: Receive) -> tuple[Endpoint[Any], Work]:
        making = asyncio.create_task(self._preparers.prepare(kind, body))
        leaving = asyncio.create_task(_disconnect(receive))
        try:
            await asyncio.wait((making, leaving), return_when=asyncio.FIRST_COMPLETED)
            if not making.done():
                raise ClientDisconnect
            return making.result()
        finally:
            making.cancel()
            leaving.cancel()

    async def _run(
        self, endpoint: Endpoint[Any], ticket: Ticket, arrived: float, scope: Scope, receive: Receive, send: Send
    ) -> int:
        async def watch() -> None:
            await _disconnect(receive)
            ticket.work.cancel()
            ticket.news.set()

        watcher, work = asyncio.create_task(watch()), ticket.work
        try:
            await ticket.news.wait()  # the status line waits too, so that a reply that fails at once can say so
            if watcher.done():
                return CLIENT_LEFT
            if work.error:
                raise work.error
            if isinstance(endpoint, Dialect) and isinstance(work, Completion) and work.stream:
                return await _stream(endpoint, work, ticket.news, watcher, send)
            usage, parts = work.usage(), endpoint.body(work)
            large = usage.prompt + usage.generated > 2048
            body = await asyncio.to_thread(b"".join, parts) if large else b"".join(parts)
            await Response(body, media_type="application/json")(scope, receive, send)
            return 200
        finally:
            watcher.cancel()
            self._driver.end(ticket)
            self.metrics.record(endpoint.served, ticket, arrived, perf_counter())


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def _stream(
    dialect: Dialect, completion: Completion, news: asyncio.Event, watcher: "asyncio.Task[None]", send: Send
) -> int:
    status = 200
    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
    while not watcher.done():
        chunks: list[Json] = []
        try:
            await news.wait()
            news.clear()  # before reading, so that nothing that comes after is missed
            chunks += dialect.chunks(completion)
            if completion.error and not completion.begun:
                raise completion.error
        except (Exception, asyncio.CancelledError) as error:
            status = (problem := _report(error)).status
            chunks += dialect.failure(completion, problem)
        if completion.closed or status != 200:
            await send({"type": "http.response.body", "body": dialect.frame(chunks, last=True)})
            return status
        if chunks:
            await send({"type": "http.response.body", "body": dialect.frame(chunks, last=False), "more_body": True})
        if completion.begun:  # a backlog leaves in parts, and other clients are served between them
            news.set()
            await asyncio.sleep(0)
    return CLIENT_LEFT


def _refusal(kind: type[Endpoint[Any]], problem: Problem, headers: dict[str, str] | None = None) -> Response:
    return Response(encode(kind.error(problem)), problem.status, headers, "application/json")


def _report(error: BaseException) -> Problem:
    if isinstance(error, asyncio.CancelledError):
        return Problem(503, "The server is stopping. Send the request again.")
    if isinstance(error, EngineDownError):
        return ENGINE_DOWN
    problem = describe(error)
    if problem.status == 500:  # without the error's message, which could quote a prompt
        trace = "".join(format_tb(error.__traceback__))
        logging.getLogger("nextoken").error("A request failed with %s:\n%s", type(error).__name__, trace)
    return problem
