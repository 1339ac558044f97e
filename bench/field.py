"""The engines that compete on one model and weight format, with which settings, and where results go."""

import shlex
import sys
import tomllib
from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from bench.engines.llama import Programs, Server
from bench.engines.process import Worker
from bench.samples import DRAFTED, FORMATS, HEADED, OURS, Log, Sample, undrafted
from bench.stats import figure, turns
from bench.subject import Subject, UnavailableError, read_prose

LLAMA, IK, OPENVINO, TRANSFORMERS = PEERS = ("llama.cpp", "ik_llama.cpp", "openvino", "transformers")
PLAIN = "plain"  # the variant of nextoken with speculative decoding off, in rows about its default


@dataclass
class Contender:
    engine: str
    variant: str
    precision: str
    adapter: Any = None  # see bench.engines
    failed: bool = False

    def __str__(self) -> str:
        return " ".join(filter(None, [self.engine, self.precision, self.variant]))


class Field:
    """Starts the engines that a row asks for. Python engines, slow to load, are kept for the next row."""

    def __init__(self, options: Namespace, log: Log, subject: Subject, kind: str, precisions: Sequence[str]) -> None:
        self.options, self.log, self.subject, self.kind, self.precisions = options, log, subject, kind, precisions
        self.row = ""
        self.draft = Subject(options.draft, options.gguf) if options.draft else None
        self.failures: list[str] = []
        self._settings = tomllib.loads(options.settings.read_text(encoding="utf-8"))
        self._workers: dict[str, Worker] = {}
        self._servers: list[Server] = []

    def ours(self, variant: str = "", environment: Mapping[str, str] | None = None, **load: object) -> list[Contender]:
        """nextoken at each precision that is held against this format."""
        suffix = DRAFTED if "draft" in load else ""
        headless = suffix or not load.get("speculate", True)
        precisions = [precision for precision in self.precisions if not (headless and precision.endswith(HEADED))]
        contenders = self.wanted([Contender(OURS, variant, precision + suffix) for precision in precisions])
        for contender in contenders:
            with self.attempt(contender):
                options = self.load_options(contender.precision.removesuffix(DRAFTED)) | load
                contender.adapter = self._worker(sys.executable, "ours:Nextoken", options, environment or {})
        return contenders

    def load_options(self, precision: str) -> dict[str, Any]:
        """The arguments of `nextoken.load`."""
        machine = {"backend": "cpu", "threads": self.options.threads}
        if precision in FORMATS:
            return {"source": str(self.subject.gguf(precision)), **machine}
        head = {"draft": "head"} if precision.endswith(HEADED) else {}
        return {"source": self.subject.source, "precision": undrafted(precision), **machine, **head}

    def peers(self, work: str, paths: Mapping[str, Any] | None = None, context: int = 0) -> list[Contender]:
        """Each peer in each of its variants for this work. Given a `context`, the llama.cpp builds run as servers."""
        contenders = []
        for peer, path in (self.options.peers if paths is None else paths).items():
            for variant, settings in self._settings.get(work, {}).get(peer, {}).items():
                settings = dict(settings)
                if "draft" in settings and not self.draft:
                    continue
                contender = Contender(peer, variant, self.kind + DRAFTED * ("draft" in settings))
                if matches(f"{self.subject.name} {self.kind}", settings.pop("only", ["*"])) and self.wanted(
                    [contender]
                ):
                    contenders.append(contender)
                    with self.attempt(contender):
                        contender.adapter = self._start(peer, path, settings, context)
        return contenders

    def _start(self, peer: str, path: Any, settings: dict[str, Any], context: int) -> Any:
        environment, threads = settings.pop("environment", self._settings.get("environment", {})), self.options.threads
        if peer == TRANSFORMERS:
            options = {"source": self.subject.source, "threads": threads, **settings}
            return self._worker(path, "transformers:Transformers", options, environment)
        gguf = self.subject.gguf(self.kind)
        if peer == OPENVINO:
            options = {"gguf": str(gguf), "threads": threads, **settings}
            return self._worker(path, "openvino:OpenVino", options, environment)
        arguments = shlex.split(settings.get("arguments", ""))
        if "draft" in settings:
            arguments += "--model-draft", str(self.draft.gguf(settings["draft"]))
        programs = Programs(path, gguf, threads, arguments, environment)
        if not context:
            return programs
        self._servers.append(Server(programs, context))
        return self._servers[-1]

    def _worker(self, python: Any, adapter: str, options: dict[str, Any], environment: Mapping[str, str]) -> Worker:
        key = repr((adapter, options, environment))
        if key not in self._workers:
            self._workers[key] = Worker(python, f"bench.engines.{adapter}", options, environment)
        return self._workers[key]

    def wanted(self, contenders: list[Contender]) -> list[Contender]:
        return [c for c in contenders if not matches(f"{self.row} {self.subject.name} {c}", self.options.skip)]

    def ready(self, contenders: list[Contender]) -> list[Contender]:
        """Wait until all have loaded, which they do side by side."""
        for contender in self.turns(contenders, 1):
            with self.attempt(contender):
                contender.adapter.ready()
        return [contender for contender in contenders if not contender.failed]

    def turns(self, contenders: list[Contender], rounds: int) -> Iterator[Contender]:
        return (contender for contender in turns(contenders, rounds) if not contender.failed)

    @contextmanager
    def attempt(self, contender: Contender) -> Iterator[None]:
        """A contender that fails leaves the row; the others go on."""
        try:
            yield
        except (UnavailableError, OSError) as error:
            contender.failed = True
            self.fail(str(contender), error)

    def fail(self, what: str, error: Exception) -> None:
        self.failures.append(f"{self.row} {self.subject.name} {what}")
        print(f"FAILED {self.failures[-1]}: {error}", file=sys.stderr)

    def record(self, contender: Contender, values: Mapping[str, float | None]) -> None:
        taken = {measure: value for measure, value in values.items() if value is not None}
        who = (self.log.run, self.row, self.subject.name, contender.precision, contender.engine, contender.variant)
        for measure, value in taken.items():
            self.log.add(Sample(*who, measure, value))
        figures = ", ".join(f"{measure} {figure(value)}" for measure, value in taken.items())
        print(f"{self.row} {self.subject.name} {contender}: {figures}", file=sys.stderr)

    def prose(self, tokens: int) -> list[int]:
        """The first ids of the running text."""
        ids = self.subject.encode(read_prose(self.options.text, self.options.prompts))
        if len(ids) < tokens:
            raise UnavailableError(f"this row needs {tokens} tokens of text and has {len(ids)}: give a longer --text")
        return ids[:tokens]

    def stop_servers(self) -> None:
        while self._servers:
            self._servers.pop().close()

    def close(self) -> None:
        self.stop_servers()
        while self._workers:
            self._workers.popitem()[1].close()


def matches(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)
