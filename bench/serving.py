"""Time `nextoken serve` beside llama-server, through the same OpenAI route and the same client.

The parts stream and tool_loop need no llama-server. They measure each of the chat APIs.
"""

import argparse
import json
import os
import socket
import statistics
import sys
import time
import tomllib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from http.client import HTTPConnection, HTTPResponse
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

from bench.__main__ import existing, positive, programs
from bench.dialects import CHAT, DIALECTS, TOOL_QUESTIONS, Dialect, Json, Usage
from bench.engines.llama import LOOPBACK
from bench.engines.process import Child
from bench.samples import PEER_FORMAT
from bench.stats import figure, interleave, markdown_table, turns
from bench.subject import Subject, UnavailableError, read_tasks

SLOT = 2048  # tokens of context for each client
STREAM_TOKENS = 128
LLAMA_ARGUMENTS = "-fa on -lm none --cache-ram 0"
LLAMA_CACHES = {"split": "--no-kv-unified", "unified": "--kv-unified"}  # with many slots, the faster one counts
TOOL_MODEL = "ibm-granite/granite-4.0-350m"
WARM_UP = "Count from one to thirty."


class Timing(NamedTuple):
    first: float  # seconds from the request to the first text
    prompt_tokens: int
    new_tokens: int


class Server(Child):
    """Started afresh for each part, so that no prompt is in its cache."""

    def __init__(self, command: Sequence[object], environment: dict[str, str]) -> None:
        with socket.create_server((LOOPBACK, 0)) as probe:
            self.port = probe.getsockname()[1]
        super().__init__([*command, "--host", LOOPBACK, "--port", self.port], environment, piped=False)

    def ready(self) -> None:
        with self.awake():
            while True:
                try:
                    self.chat(WARM_UP, 24)
                    break
                except ConnectionError:
                    if self.process.poll() is not None:
                        raise
                    time.sleep(0.05)

    def chat(self, prompt: str, tokens: int, dialect: Dialect = CHAT) -> Timing:
        """One greedy reply, streamed, with no penalty. It may end before `tokens`."""
        body = dialect.body([{"role": "user", "content": prompt}], tokens) | {"stream": True}
        started, first, counts = time.perf_counter(), None, {}
        with self._post(dialect, body) as response:
            for line in response:
                if line.startswith(b"data: {"):
                    event = json.loads(line[6:])
                    counts = event.get("response", event).get("usage") or counts
                    if first is None and dialect.has_text(event):
                        first = time.perf_counter()
        usage = dialect.usage(counts)
        return Timing((first or time.perf_counter()) - started, usage.prompt, usage.new)

    def tool_loop(self, dialect: Dialect) -> Iterator[Usage]:
        """Of each request that an agent makes to answer the questions. It shares no cache with other dialects."""
        history: list[Json] = []
        for question in TOOL_QUESTIONS:
            history.append({"role": "user", "content": question})
            for _ in range(4):
                body = dialect.body(history, STREAM_TOKENS) | {"tools": dialect.tools, "cache_salt": dialect.route}
                with self._post(dialect, body) as response:
                    reply = json.load(response)
                yield dialect.usage(reply["usage"])
                said, results = dialect.answer(reply)
                history += said + results
                if not results:
                    break

    @contextmanager
    def _post(self, dialect: Dialect, body: Json) -> Iterator[HTTPResponse]:
        with closing(HTTPConnection(LOOPBACK, self.port)) as connection:
            data = json.dumps(body | {"temperature": 0})
            connection.request("POST", dialect.route, data, {"Content-Type": "application/json"})
            response = connection.getresponse()
            if response.status != 200:
                raise ConnectionError(f"the server answered {response.status}: {response.read()!r}")
            yield response


class Bench:
    def __init__(self, options: argparse.Namespace, stack: ExitStack) -> None:
        self._options, self._stack = options, stack
        self._subject = Subject(options.model, options.gguf)
        rounds = zip_longest(*read_tasks(options.prompts).values())  # any leading part is a fair mix of the tasks
        self._prompts = [prompt for prompts in rounds for prompt in prompts if prompt]

    def throughput(self) -> list[list[str]]:
        """Each client sends its next prompt as soon as it has a reply. Prefill is in the time."""
        options, made, total = self._options, {}, {}
        peers = {f"llama-server, {name}": self._llama(options.clients, name) for name in options.caches}
        for name, server in ({"nextoken": self._ours()} | peers).items():
            with server.awake(), ThreadPoolExecutor(options.clients) as clients:
                started = time.perf_counter()
                prompts = self._prompts[: options.requests]
                timings = list(clients.map(server.chat, prompts, [options.tokens] * len(prompts)))
                seconds = time.perf_counter() - started
            read, written = (sum(column) for column in list(zip(*timings, strict=True))[1:])
            made[name], total[name] = written / seconds, (read + written) / seconds
            print(f"{name}: {read} prompt and {written} reply tokens in {seconds:.1f} s", file=sys.stderr)
        return [
            _row(f"{options.clients} clients: reply tokens/s", made),
            _row(f"{options.clients} clients: prompt and reply tokens/s", total),
        ]

    def first_token(self) -> list[list[str]]:
        servers = {"nextoken": self._ours(), "llama-server": self._llama(1, "split")}
        waits: dict[str, list[float]] = {name: [] for name in servers}
        for name in turns(list(servers), self._options.first_requests):
            with servers[name].awake():
                waits[name].append(1e3 * servers[name].chat(self._prompts[len(waits[name])], 4).first)
        return [
            _row(f"1 client: first token, {average.__name__} ms", {name: average(ms) for name, ms in waits.items()})
            for average in (statistics.median, statistics.mean)
        ]

    def stream(self) -> list[list[str]]:
        """From the request to the last token, over HTTP and in this process. Both see the same prompts in turn."""
        import nextoken

        options, server = self._options, self._ours()
        model = nextoken.load(self._subject.source, options.precision, threads=options.threads)
        model.warm()
        model.chat(WARM_UP, max_tokens=24)
        prompts = [prompt for prompt in self._prompts if len(prompt) < 400][:3]

        def rate(count: Callable[[str], int]) -> float:
            started = time.perf_counter()
            return sum(map(count, prompts)) / (time.perf_counter() - started)

        def over_http(dialect: Dialect) -> float:
            with server.awake():
                return rate(lambda prompt: server.chat(prompt, STREAM_TOKENS, dialect).new_tokens)

        def in_python(prompt: str) -> int:
            pieces = model.stream_chat(prompt, max_tokens=STREAM_TOKENS, repetition_penalty=1)
            return sum(piece.token is not None for piece in pieces)

        ways = {name: partial(over_http, dialect) for name, dialect in DIALECTS.items()}
        rates = interleave({**ways, "Python": lambda: rate(in_python)}, options.rounds)
        python = rates.pop("Python")
        return [
            [f"1 stream, {name}: tokens/s", str(ours), f"{python} (Python API)", f"{ours.median / python.median:.3f}"]
            for name, ours in rates.items()
        ]

    def tool_loop(self) -> list[list[str]]:
        """What an agent's later requests find in the cache, beside all that the request before each read and wrote."""
        server, rows = self._ours(Subject(self._options.tool_model, []).source), []
        for name, dialect in DIALECTS.items():
            with server.awake():
                usages = list(server.tool_loop(dialect))
            reused, computed = (
                sum(turn.cached for turn in usages[1:]),
                sum(turn.prompt + turn.new for turn in usages[:-1]),
            )
            measure = f"tool loop of {len(usages)} requests, {name}: tokens reused"
            rows.append([measure, str(reused), f"{computed} (already computed)", f"{reused / computed:.3f}"])
        return rows

    def _llama(self, slots: int, cache: str) -> Server:
        options = self._options
        if options.llama is None:
            raise UnavailableError("this part needs --llama")
        kind = PEER_FORMAT[options.precision]
        command = [options.llama / "llama-server", "-m", self._subject.gguf(kind), "-t", options.threads]
        command += ["-np", slots, "-c", slots * SLOT, LLAMA_CACHES[cache], *options.llama_arguments.split()]
        environment = tomllib.loads(Path(__file__).with_name("peers.toml").read_text())["environment"]
        return self._start(command, environment)

    def _ours(self, source: str | None = None) -> Server:
        options = self._options
        command = [sys.executable, "-m", "nextoken", "serve", "-m", source or self._subject.source]
        return self._start([*command, "--precision", options.precision, "--threads", options.threads], {})

    def _start(self, command: list[object], environment: dict[str, str]) -> Server:
        server = self._stack.enter_context(closing(Server(command, environment)))
        server.ready()
        return server


def _row(measure: str, values: dict[str, float]) -> list[str]:
    ours, *others = values.values()
    other = max(others)  # only rates have several
    return [measure, figure(ours), figure(other), f"{ours / other:.2f}"]


def main() -> None:
    parts = ["throughput", "first_token", "stream", "tool_loop"]
    parser = argparse.ArgumentParser(
        "python -m bench.serving", description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--parts", nargs="+", choices=parts, default=parts, help="what to time")
    add("--prompts", type=existing, required=True, help="JSON Lines with the keys task and prompt")
    add("--model", default="360M", help="a hub id, a folder or a SmolLM2-Instruct size")
    add("--precision", choices=PEER_FORMAT, default="q8", help="llama-server runs the matching GGUF type")
    add("--threads", type=positive, default=os.cpu_count(), help="for each server")
    add("--llama", type=programs, metavar="BIN", help="llama.cpp's bin folder")
    add("--llama-arguments", default=LLAMA_ARGUMENTS, help="besides the model, threads and slots")
    add("--gguf", type=existing, nargs="+", default=[], metavar="FOLDER", help="where the GGUF files are")
    add("--clients", type=positive, default=16, help="throughput: at once, and llama-server's slots")
    add("--requests", type=positive, default=32, help="throughput: prompts")
    add("--tokens", type=positive, default=64, help="throughput: the longest reply")
    add("--caches", nargs="+", choices=LLAMA_CACHES, default=list(LLAMA_CACHES), help="throughput: llama-server's")
    add("--first-requests", type=positive, default=18, help="first_token: prompts")
    add("--rounds", type=positive, default=5, help="stream: turns for each way")
    add("--tool-model", default=TOOL_MODEL, help="tool_loop: a model that calls tools")
    options = parser.parse_args()
    rows = []
    try:
        for part in options.parts:
            with ExitStack() as stack:
                rows += getattr(Bench(options, stack), part)()
    except UnavailableError as error:
        parser.error(str(error))
    print(markdown_table(["", "nextoken serve", "llama-server", "ratio"], rows))


if __name__ == "__main__":
    main()
