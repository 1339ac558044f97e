"""Over HTTP, one client's grammar or long request is no trouble to the others."""

import asyncio
import json
import threading

import psutil
import pytest
from support.grammars import SLOW_TO_COMPILE, chain
from support.serving import TEXT, until

import nextoken
from nextoken.chat.grammar import compiler, worker
from nextoken.server import driver, preparers
from nextoken.server.app import create_app

PLAIN = {"prompt": "a", "max_tokens": 1}


def shaped(schema):
    return {"prompt": "a", "response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}}


class Client:
    """One request to an application in this process."""

    def __init__(self, app, body=None):
        self._inbox, self._sent = asyncio.Queue(), asyncio.Queue()
        self._inbox.put_nowait({"type": "http.request", "body": json.dumps(body).encode()})
        method, path = ("POST", TEXT) if body else ("GET", "/health")
        scope = {
            "type": "http",
            "method": method,
            "path": path,
            "query_string": b"",
            "headers": [(b"host", b"localhost")],
        }
        self.task = asyncio.create_task(app(scope, self._inbox.get, self._sent.put))

    async def leave(self):
        self._inbox.put_nowait({"type": "http.disconnect"})
        await self.task

    async def status(self):
        await asyncio.wait_for(self.task, 60)
        return self._sent.get_nowait()["status"]


@pytest.fixture
def model(tiny_folder):
    return nextoken.load(tiny_folder, threads=1)


def test_plain_requests_pass_compiles_and_a_client_that_leaves_stops_its_own(model, monkeypatch):
    monkeypatch.setattr(compiler, "COMPILE_SECONDS", 600)
    app, call, compiling = create_app(model), worker.Worker.call, []

    def noted(self, method, *rest):
        compiling.append(psutil.Process(self._child.pid))
        return call(self, method, *rest)

    async def visit():
        assert await Client(app, shaped(chain(1200))).status() == 200
        monkeypatch.setattr(worker.Worker, "call", noted)
        slow = [Client(app, shaped(SLOW_TO_COMPILE | {"title": str(number)})) for number in range(20)]
        await asyncio.to_thread(until, lambda: len(compiling) == compiler.COMPILES_AT_ONCE)
        assert await Client(app, PLAIN).status() == await Client(app).status() == 200
        assert not any(client.task.done() for client in slow)
        await asyncio.gather(*(client.leave() for client in slow))
        await asyncio.to_thread(until, lambda: not any(process.is_running() for process in compiling))
        assert len(compiling) == compiler.COMPILES_AT_ONCE
        assert await Client(app, PLAIN | {"regex": "a"}).status() == 200

    asyncio.run(visit())


def test_a_short_request_passes_long_ones_and_those_that_leave_are_never_prepared(model, monkeypatch):
    app, parse, release, begun = create_app(model), preparers.parse_json, threading.Event(), []

    def held(body):
        if b'"user"' in body:
            begun.append(body)
            release.wait(60)
        return parse(body)

    async def visit():
        long = [Client(app, PLAIN | {"user": "x" * 100_000}) for _ in range(8)]
        assert await Client(app, PLAIN).status() == 200
        for client in long[2:-1]:
            await client.leave()
        await Client(app).status()
        release.set()
        assert await long[-1].status() == 200
        assert len(begun) == 3

    monkeypatch.setattr(preparers, "parse_json", held)
    asyncio.run(visit())


def test_health_and_replies_say_that_the_engine_has_died(model, monkeypatch):
    app = create_app(model)

    def panic():
        raise BaseException

    async def visit():
        assert await Client(app).status() == 200
        monkeypatch.setattr(model.engine, "step", panic)
        assert [await Client(app, body).status() for body in (PLAIN, None, PLAIN)] == [503] * 3

    asyncio.run(visit())


def test_health_says_that_a_step_is_stuck(model, monkeypatch):
    app, step, inside, release = create_app(model), model.engine.step, threading.Event(), threading.Event()
    monkeypatch.setattr(model.engine, "step", lambda: (inside.set(), release.wait(60), step()))

    async def visit():
        client = Client(app, PLAIN)
        await asyncio.to_thread(inside.wait, 60)
        assert await Client(app).status() == 200
        with monkeypatch.context() as patch:
            patch.setattr(driver, "STUCK_SECONDS", 0)
            assert await Client(app).status() == 503
        release.set()
        assert await client.status() == await Client(app).status() == 200

    asyncio.run(visit())
