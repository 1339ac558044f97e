"""A real `nextoken serve` process, and a tiny chat model for it."""

import functools
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families
from support.tiny import write_tiny
from support.tool_templates import TAGGED

import nextoken

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
CONTEXT = 2048
END = 257


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    return _write_model(tmp_path_factory.getbasetemp())


@pytest.fixture(scope="session")
def tiny(tiny_folder):
    return nextoken.load(tiny_folder)


@functools.cache
def _write_model(root):
    """Random weights, one token for each byte, and a template that takes tools."""
    folder = write_tiny(root / "tiny-chat", "llama", max_position_embeddings=CONTEXT)
    (folder / "chat_template.jinja").write_text(TAGGED)
    return folder


def user(text):
    return [{"role": "user", "content": text}]


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.01)
    return result


class Server:
    def __init__(self, port, process=None, log=None, key=None):
        self.port, self.process, self.log = port, process, log
        self.url = f"http://127.0.0.1:{port}/v1"
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}

    def open(self, path, body=None, headers=None, method=None):
        """Send a request, and leave the response unread. A header that is None is left out."""
        connection = HTTPConnection("127.0.0.1", self.port, timeout=120)
        headers = {name: value for name, value in (self._headers | (headers or {})).items() if value is not None}
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request(method or ("GET" if body is None else "POST"), path, data, headers)
        return connection

    def call(self, *arguments, **options):
        """The response, with its `text` read."""
        with closing(self.open(*arguments, **options)) as connection:
            response = connection.getresponse()
            response.text = response.read().decode()
        return response

    def json(self, path, body=None):
        response = self.call(path, body)
        assert response.status == 200, response.text
        return json.loads(response.text)

    def metric(self, name):
        families = text_string_to_metric_families(self.call("/metrics").text)
        return sum(sample.value for family in families for sample in family.samples if sample.name == name)

    def wait_idle(self):
        gauges = ("cache_pages_held", "sequences_running", "sequences_waiting")
        until(lambda: not any(self.metric(f"nextoken_{name}") for name in gauges))


def events(text):
    """The JSON of a finished stream's events."""
    *data, last, rest = text.split("\n\n")
    assert (last, rest) == ("data: [DONE]", "")
    return [json.loads(event.removeprefix("data: ")) for event in data]


@contextmanager
def serve(*arguments, key=None):
    """It has to start, and to end on Ctrl-C without ever having printed a traceback."""
    with tempfile.TemporaryDirectory() as folder, (log := Path(folder, "log")).open("w") as output:
        command = [sys.executable, "-m", "nextoken", "serve", "--port", "0", *map(str, arguments)]
        environment = {name: value for name, value in os.environ.items() if name != "NEXTOKEN_API_KEY"}
        environment |= {"NEXTOKEN_API_KEY": key} if key else {}
        process = subprocess.Popen(command, stdout=output, stderr=output, env=environment)
        try:
            until(lambda: "/v1" in log.read_text() or process.poll() is not None, 180)
            found = re.search(r"127\.0\.0\.1:(\d+)/v1", log.read_text())
            assert found, log.read_text()
            yield Server(int(found[1]), process, log, key)
            process.send_signal(signal.SIGINT if os.name == "posix" else signal.SIGTERM)  # Windows cannot send Ctrl-C
            process.wait(60)
            assert "Traceback" not in log.read_text(), log.read_text()
        finally:
            process.kill()
            process.wait()
