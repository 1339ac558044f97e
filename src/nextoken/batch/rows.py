"""Input lines to output rows. A row depends on its line and the job's settings alone, not on when or where it ran."""

import json
from collections import deque
from collections.abc import Callable, Generator, Iterable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from nextoken.batch.files import MAX_LINE, Line, row
from nextoken.engine import Reply, Sequence
from nextoken.errors import NextokenError, OptionError
from nextoken.model import Model
from nextoken.server.completion import CHAT, TEXT, Completion, describe
from nextoken.server.fields import parse_json
from nextoken.streaming import AHEAD, Stream

_LOCAL_FILES = ("*.safetensors", "*.gguf", "config.json", "generation_config.json", "tokenizer*", "chat_template*")

Json = dict[str, Any]


@dataclass(frozen=True)
class Job:
    source: str
    load: Json = field(default_factory=dict)  # options of `nextoken.load`
    defaults: Json = field(default_factory=dict)  # options for the short forms
    name: str | None = None  # what `model` says in OpenAI's form

    def settings(self) -> str:
        """All that can change a row. A local model is known by its files' sizes and times."""
        path = Path(self.source).expanduser()
        files = [path] if path.is_file() else sorted(file for pattern in _LOCAL_FILES for file in path.glob(pattern))
        stamps = [(file.name, file.stat().st_size, int(file.stat().st_mtime)) for file in files]
        load = [self.load.get(name) for name in ("precision", "context", "chat_template")]
        given = {name: value for name, value in self.defaults.items() if value not in (None, []) and value is not False}
        return json.dumps([self.name or self.source, stamps or self.source, load, given], sort_keys=True)


@dataclass
class _Pending:
    line: Line
    label: Json  # what tells the user which request it is
    sequences: list[Sequence] = field(default_factory=list)
    result: Callable[[], Json] = dict
    error: NextokenError | None = None


def run(model: Model, job: Job, lines: Iterable[Line]) -> Generator[str, None, None]:
    """A row for each line, in order."""
    lines, queue, queued = iter(lines), deque[_Pending](), 0
    try:
        while True:
            while queued < AHEAD and (line := next(lines, None)):
                queue.append(_start(model, job, line))
                queued += len(queue[-1].sequences) or 1
            if not queue:
                return
            while not all(sequence.done for sequence in queue[0].sequences):
                model.engine.step()
            queued -= len(queue[0].sequences) or 1
            yield _finish(queue.popleft())
    finally:
        for sequence in (sequence for pending in queue for sequence in pending.sequences):
            model.engine.cancel(sequence)


def _start(model: Model, job: Job, line: Line) -> _Pending:
    pending = _Pending(line._replace(text=""), {"id": f"batch_req_{line.number}", "custom_id": None})
    try:
        given = _parse(line.text)
        if not isinstance(label := given.pop("custom_id", given.pop("id", None)), str | int | None):
            raise OptionError("custom_id must be text or a whole number.")
        pending.label["custom_id"] = label
        if "body" in given:
            _start_openai(pending, model, job, given)
        elif ("prompt" in given) != ("messages" in given):
            _start_short(pending, model, job.defaults | given)
        else:
            raise OptionError("A line needs one of prompt, messages, or OpenAI's url and body.")
    except NextokenError as error:
        pending.error = error
    return pending


def _parse(text: str) -> Json:
    if len(text) > MAX_LINE:
        raise OptionError(f"The line is longer than the limit of {MAX_LINE:,} characters. Split it up.")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise OptionError("The line is not UTF-8 text. Save the file as UTF-8.") from None
    return parse_json(text.removeprefix("\ufeff"))  # files joined with cat keep their marks


def _start_openai(pending: _Pending, model: Model, job: Job, given: Json) -> None:
    route, body, number = given.pop("url", None), given.pop("body"), pending.line.number
    if given.pop("method", "POST") != "POST" or route not in (CHAT, TEXT) or not isinstance(body, dict) or given:
        raise OptionError(f"OpenAI's form has custom_id, method (POST), url ({CHAT} or {TEXT}) and a body object.")
    completion = Completion(model, job.name or job.source, route, body, seed=number)
    if completion.stream:
        raise OptionError("stream has no meaning in a batch. Leave it out.", "stream")
    completion.head |= {"id": f"{completion.head['id'].partition('-')[0]}-{number}-{pending.line.key}", "created": 0}
    completion.submit(model.engine)

    def result() -> Json:
        body = completion.response()
        del body["usage"]["prompt_tokens_details"]  # what was cached depends on the rows around it
        return {"response": {"status_code": 200, "request_id": body["id"], "body": body}}

    pending.sequences, pending.result = [choice.sequence for choice in completion.choices], result


def _start_short(pending: _Pending, model: Model, options: Json) -> None:
    if "prompt" in options:
        request, chat = model.request(options.pop("prompt"), **options), None
    else:
        chat = model.request.chat(options.pop("messages"), **options)
        request = chat.request
    if not request.sampling.greedy and options.get("seed") is None:
        request.sampling = replace(request.sampling, seed=pending.line.number)
    stream = Stream(model.engine, request, chat.reader() if chat else None)
    pending.sequences, pending.result = [stream.start()], lambda: _reply_fields(stream.reply)


def _reply_fields(reply: Reply) -> Json:
    names = ("text", "ids", "finish_reason", "stopped_by", "seed", "prompt_tokens")
    return {name: getattr(reply, name) for name in names} | {"tool_calls": list(map(asdict, reply.tool_calls))}


def _finish(pending: _Pending) -> str:
    error = pending.error or next((sequence.error for sequence in pending.sequences if sequence.error), None)
    if error is None:
        return row(pending.line, pending.label | pending.result() | {"error": None})
    if not isinstance(error, NextokenError):  # not the line's fault, so the job stops, and can resume
        raise error
    code = describe(error)[1]["error"]["code"] or "invalid_request"
    problem = {"code": code, "message": f"Line {pending.line.number}: {error}"}
    return row(pending.line, pending.label | {"response": None, "error": problem})
