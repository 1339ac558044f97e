"""The routes, without a browser: who may call, and what a bad question gets."""

import json
from contextlib import closing
from http.client import HTTPConnection
from urllib.parse import urlsplit

import pytest
from support.cli import run_cli

from nextoken.explorer.app import ROUTES
from nextoken.explorer.export import files

SAMPLING = {"sample": True, "temperature": 1, "top_k": 0, "top_p": 1, "seed": 1, "repetition_penalty": 1}
PASS = {"prompt": [0, 1], "reply": [], "off": []}
STEP = PASS | {"sampling": SAMPLING}
SETTINGS = {"sampling": SAMPLING, "off": []}
HAND = {"vector": [0] * 4, "matrix": [[0] * 8] * 4}
RUN = {"text": "a", "chat": False, "nodes": [], "at": -1, "settings": SETTINGS, "hand": HAND}


def call(url, path, body=None, **headers):
    with closing(HTTPConnection(urlsplit(url).netloc, timeout=90)) as connection:
        data = None if body is None else json.dumps(body)
        connection.request("POST" if data else "GET", path, data, {"Content-Type": "application/json"} | headers)
        response = connection.getresponse()
        return response.status, response.read().decode()


@pytest.mark.parametrize("header", [{"Host": "example.com"}, {"Origin": "https://example.com"}])
def test_a_foreign_host_or_origin_is_refused_on_every_route(toy_url, header):
    assert {call(toy_url, f"/api/{name}", {}, **header)[0] for name in ROUTES} == {403}
    assert {call(toy_url, path, **header)[0] for path in ("/", "/main.js")} == {403}


def test_only_the_pages_own_files_are_served_and_they_are_small(toy_url):
    assert {call(toy_url, path)[0] for path in ("/docs", "/openapi.json", "/../app.py")} == {404}
    assert sum(len(call(toy_url, f"/{name}")[1].encode()) for name in files()) < 300_000


@pytest.mark.parametrize(
    ("route", "body", "message"),
    [
        ("step", STEP | {"prompt": [7]}, "outside the vocabulary"),
        ("step", STEP | {"prompt": [0] * 2049}, "prompt"),
        ("step", STEP | {"prompt": [0] * 2048, "reply": [0]}, "context"),
        ("step", STEP | {"also": 7}, "outside the vocabulary"),
        ("step", STEP | {"off": [[0, 1]]}, "head"),
        ("step", PASS | {"sampling": SAMPLING | {"temperature": float("nan")}}, "temperature"),
        ("attention", PASS | {"layer": 3, "heads": [0], "start": 0}, "blocks.3"),
        ("attention", PASS | {"layer": 0, "heads": [1], "start": 0}, "head"),
        ("attention", PASS | {"layer": 0, "heads": [0], "start": 2}, "start"),
        ("token", {"id": 0, "position": 2048}, "position"),
        ("hand", HAND | {"vector": [float("inf")] * 4, "sampling": SAMPLING}, "vector"),
        ("export", RUN | {"nodes": [{"parent": 0, "id": 0, "settings": SETTINGS}]}, "parent"),
        ("export", RUN | {"at": 0}, "0 nodes"),
        ("export", RUN | {"text": "dog"}, "nothing to save"),
    ],
)
def test_a_bad_question_is_told_what_is_wrong(toy_url, route, body, message):
    status, text = call(toy_url, f"/api/{route}", body)
    assert status == 400
    assert message in json.loads(text)["error"]["message"]


def test_beyond_loopback_it_needs_a_key(capsys, monkeypatch):
    monkeypatch.delenv("NEXTOKEN_API_KEY", raising=False)
    monkeypatch.setattr("nextoken.server.listen.bind", lambda *_: pytest.fail("it tried to listen"))
    run = run_cli(capsys, "explore", "-m", "toy", "--host", "0.0.0.0")
    assert run.status == 1
    assert "needs a key" in run.err
