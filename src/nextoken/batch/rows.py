"""Input lines to output rows. A row depends on its line and the job's settings alone, not on when or where it ran."""

import json
from collections import deque
from collections.abc import Callable, Generator, Iterable
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from nextoken.batch.job import Job, Json
from nextoken.batch.lines import Line, parse
from nextoken.batch.output import row
from nextoken.engine import Reply, Sequence
from nextoken.engine.stream import AHEAD, Stream
from nextoken.errors import Code, NextokenError, OptionError
from nextoken.model import Model
from nextoken.server.completion import Completion
from nextoken.server.dialects.openai_chat import ChatCompletions
from nextoken.server.dialects.openai_text import TextCompletions
from nextoken.server.embeddings import Embeddings, Encoded, Rerank
from nextoken.server.endpoint import Endpoint
from nextoken.server.fields import Fields
from nextoken.server.work import Work

CAPACITY, INTERNAL = Code.CAPACITY_EXCEEDED, "internal_error"  # the codes of errors that are not the line's fault
_ROUTES = ChatCompletions, TextCompletions, Embeddings, Rerank


class _Embed(Fields):
    input: Any
    truncate: bool
    prompt_name: str | None = None


class _Rerank(Fields):
    query: str
    documents: list[str]
    truncate: bool


@dataclass
class _Pending:
    number: int
    key: str
    custom_id: str | int | None = None
    sequences: list[Sequence] = field(default_factory=list)
    result: Callable[[], Json] = dict
    error: Exception | None = None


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
            yield _finish(job, queue.popleft())
    finally:
        for sequence in (sequence for pending in queue for sequence in pending.sequences):
            model.engine.cancel(sequence)


def _start(model: Model, job: Job, line: Line) -> _Pending:
    pending = _Pending(line.number, job.key(line.text))
    try:
        custom_id, given = parse(line.text)
        if line.repeats:  # its row goes without the id, so that looking the id up finds the first line's answer
            raise OptionError(f"Line {line.repeats} has the custom_id {custom_id!r:.80} too. Give each line its own.")
        pending.custom_id = custom_id
        if "body" in given:
            _start_openai(pending, model, job, given)
        elif ("prompt" in given) != ("messages" in given):
            _start_short(pending, model, job.defaults | given)
        elif ("input" in given) != ("query" in given):
            _start_retrieval(pending, model, {"truncate": job.truncate} | given)
        else:
            raise OptionError("A line needs one of prompt, messages, input, query, or OpenAI's url and body.")
    except Exception as error:  # whatever one line does, the others go on
        pending.error = error
    return pending


def _start_openai(pending: _Pending, model: Model, job: Job, given: Json) -> None:
    route, body, number = given.pop("url", None), given.pop("body"), pending.number
    kind = next((kind for kind in _ROUTES if kind.route == route), None)
    if given.pop("method", "POST") != "POST" or kind is None or not isinstance(body, dict) or given:
        routes = ", ".join(kind.route for kind in _ROUTES)
        raise OptionError(f"OpenAI's form has custom_id, method (POST), url (one of {routes}) and a body object.")
    endpoint: Endpoint[Any] = kind(body, job.name or job.source)
    if isinstance(endpoint, ChatCompletions | TextCompletions):
        work: Work = Completion(model, endpoint.conversation, seed=number)
        endpoint.id, endpoint.created = f"{endpoint.id_prefix}-{number}-{pending.key}", 0
    else:
        work = endpoint.prepare(model)
    if work.stream:
        raise OptionError("stream has no meaning in a batch. Leave it out.", "stream")
    work.submit()

    def result() -> Json:
        body = json.loads(b"".join(endpoint.body(work)))
        body["usage"].pop("prompt_tokens_details", None)  # what was cached depends on the rows around it
        return {"response": {"status_code": 200, "request_id": body.get("id", f"{number}-{pending.key}"), "body": body}}

    pending.sequences, pending.result = work.sequences, result


def _start_short(pending: _Pending, model: Model, options: Json) -> None:
    if "prompt" in options:
        request, chat = model.request(options.pop("prompt"), **options), None
    else:
        chat = model.request.chat(options.pop("messages"), **options)
        request = chat.request
    if not request.sampling.greedy and options.get("seed") is None:
        request.sampling = replace(request.sampling, seed=pending.number)
    stream = Stream(model.engine, request, chat.reader() if chat else None)
    pending.sequences, pending.result = [stream.start()], lambda: _reply_fields(stream.reply)


def _start_retrieval(pending: _Pending, model: Model, given: Json) -> None:
    if embeds := "input" in given:
        text = _Embed.check(given)
        encoding = model.encoder("embed").embed([text.input], text.truncate, text.prompt_name)
    else:
        pairs = _Rerank.check(given)
        encoding = model.encoder("rerank").rerank(pairs.query, pairs.documents, pairs.truncate)
    (work := Encoded(model, encoding)).submit()

    def result() -> Json:
        numbers = {"embedding" if embeds else "scores": work.results.ravel().tolist()}
        return numbers | {"prompt_tokens": work.usage().prompt}

    pending.sequences, pending.result = work.sequences, result


def _reply_fields(reply: Reply) -> Json:
    names = ("text", "reasoning", "ids", "finish_reason", "stopped_by", "seed", "prompt_tokens")
    return {name: getattr(reply, name) for name in names} | {"tool_calls": list(map(asdict, reply.tool_calls))}


def _finish(job: Job, pending: _Pending) -> str:
    try:
        for failure in filter(None, [pending.error, *(sequence.error for sequence in pending.sequences)]):
            raise failure
        result = pending.result() | {"error": None}
    except Exception as error:
        result = {"response": None, "error": _problem(pending.number, error)}
    label = {"id": f"batch_req_{pending.number}", "custom_id": pending.custom_id}
    return row(pending.number, pending.key, {"fingerprint": job.fingerprint} | label | result)


def _problem(number: int, error: Exception) -> Json:
    if isinstance(error, NextokenError):
        return {"code": error.code, "message": f"Line {number}: {error}"}
    code = CAPACITY if isinstance(error, MemoryError) else INTERNAL
    return {"code": code, "message": f"Line {number}: It failed with {type(error).__name__}: {error}"}
