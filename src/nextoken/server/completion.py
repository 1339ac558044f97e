"""An OpenAI request from its body to its response. It knows nothing of HTTP, so batch jobs use it too."""

import json
import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any
from uuid import uuid4

from nextoken.engine import Caller, Engine, Request
from nextoken.errors import NextokenError, OptionError, PromptError
from nextoken.model import Model
from nextoken.server.choices import ChatChoice, Choice, Json, TextChoice
from nextoken.server.fields import ChatFields, Fields, TextFields
from nextoken.server.guard import error_body
from nextoken.server.logprobs import encode

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
MAX_REPLY_TOKENS = 1 << 22  # in all the choices of one response
MAX_SCORES = 2_000_000  # log-probabilities in one response, alternatives and an echoed prompt's included
BURST = 512  # tokens that one call of `chunks` takes from a stream's backlog
CHARACTERS_PER_TOKEN = 32  # a text longer than this for each token of context is refused without being encoded


class UnknownModelError(NextokenError):
    def __init__(self, asked: str, served: str) -> None:
        super().__init__(f"The model {asked!r:.120} is not served here. Use {served!r}, or leave model out.")


def describe(error: BaseException) -> tuple[int, Json]:
    """An error's HTTP status and body."""
    if isinstance(error, UnknownModelError):
        return 404, error_body(404, str(error), "model_not_found", "model")
    if not isinstance(error, NextokenError):
        return 500, error_body(500, f"The server failed with {type(error).__name__}. Its log has the details.")
    message, name = str(error), getattr(error, "option", None)
    if name in Fields.RENAMED and message.startswith(name):
        message, name = message.replace(name, Fields.RENAMED[name], 1), Fields.RENAMED[name]
    too_long = isinstance(error, PromptError) and "the context holds" in message
    return 400, error_body(400, message, "context_length_exceeded" if too_long else None, name)


class Completion:
    """Checked on creation. `seed` stands in for one that the body does not give."""

    def __init__(self, model: Model, name: str, route: str, body: Json, seed: int | None = None) -> None:
        if isinstance(asked := body.get("model"), str) and asked not in ("", name):
            raise UnknownModelError(asked, name)
        fields = ChatFields.check(body) if route == CHAT else TextFields.check(body)
        options = fields.options() | {"seed": seed if fields.seed is None else fields.seed}
        self.stream, self._with_usage = fields.stream, bool(fields.stream_options.include_usage)
        self.choices = (
            _chat(model, fields, options) if isinstance(fields, ChatFields) else _text(model, fields, options)
        )
        self._n = fields.n
        prefix, kind = ("chatcmpl", "chat.completion") if route == CHAT else ("cmpl", "text_completion")
        self.head: Json = {
            "id": f"{prefix}-{uuid4().hex}",
            "object": f"{kind}.chunk" if self.stream and route == CHAT else kind,
            "created": int(time.time()),
            "model": name,
            "seed": self.choices[0].request.sampling.seed,
        }
        self._submitted: list[Choice] = []

    def submit(self, engine: Engine, guarded: bool = False) -> None:
        """`guarded` is for a client, which must not learn from the cache what other clients have sent."""
        caller = Caller() if len(self.choices) > 1 else None
        try:
            for choice in self.choices:
                choice.sequence = engine.submit(replace(choice.request, caller=caller, guarded=guarded))
                self._submitted.append(choice)
        except BaseException:
            self.cancel(engine)
            raise

    def cancel(self, engine: Engine) -> None:
        for choice in self._submitted:
            engine.cancel(choice.sequence)

    @property
    def begun(self) -> bool:
        return any(choice.sequence.pieces for choice in self.choices)

    @property
    def done(self) -> bool:
        """Every choice is, or one has failed."""
        return all(choice.sequence.done for choice in self.choices) or self.error is not None

    @property
    def error(self) -> BaseException | None:
        return next((choice.sequence.error for choice in self.choices if choice.sequence.error), None)

    def body(self) -> Iterator[bytes]:
        """The response's JSON, in parts, so that only one choice is spelled out at a time."""
        yield encode(self.head)[:-1].encode() + b',"choices":['
        for choice in self.choices:
            yield b"," * bool(choice.index) + encode(choice.whole()).encode()
        yield f'],"usage":{encode(self.usage())}}}'.encode()

    def response(self) -> Json:
        response: Json = json.loads(b"".join(self.body()))
        return response

    def chunks(self) -> Iterator[Json]:
        """What is new since the last call, for `encode`. If that is much, the rest stays and `begun` is still true."""
        usage = {"usage": None} if self._with_usage else {}
        for choice in self.choices:
            for delta in choice.deltas(BURST // len(self.choices)):
                yield {**self.head, "choices": [delta], **usage}
        if self._with_usage and self.closed:
            yield self.head | {"choices": [], "usage": self.usage()}

    @property
    def closed(self) -> bool:
        return all(choice.closed for choice in self.choices)

    def usage(self) -> Json:
        """So far. A prompt counts once, however many choices it has."""
        firsts = [choice.sequence for choice in self._submitted[:: self._n]]
        prompt = sum(len(sequence.request.prompt) for sequence in firsts)
        made = sum(len(choice.sequence.tokens) - len(choice.request.prompt) for choice in self._submitted)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": made,
            "total_tokens": prompt + made,
            "prompt_tokens_details": {"cached_tokens": sum(sequence.cached_tokens or 0 for sequence in firsts)},
        }


def _chat(model: Model, fields: ChatFields, options: Json) -> list[Choice]:
    if fields.top_logprobs and not fields.logprobs:
        raise OptionError("top_logprobs needs logprobs to be true.", "top_logprobs")
    limits = {fields.max_tokens, fields.max_completion_tokens} - {None}
    if len(limits) > 1:
        raise OptionError("max_tokens and max_completion_tokens differ. Give one of them.", "max_tokens")
    top = fields.top_logprobs if fields.logprobs else None
    asked = limits.pop() if limits else None
    _check_length(model, [fields.messages, fields.chat_template_kwargs])
    chat = model.request.chat(
        fields.messages,
        fields.chat_template_kwargs,
        tools=fields.tools,
        tool_choice=fields.tool_choice,
        parallel_tool_calls=fields.parallel_tool_calls,
        max_tokens=_longest_reply(fields.n, top) if asked is None else asked,
        **options,
    )
    chat.request.turn_end = model.request.turn_end
    _check_size(model, [chat.request], fields.n, top, echo=False)
    choices = [ChatChoice(number, chat.request, number, top, model.tokenizer) for number in range(fields.n)]
    for choice in choices:
        choice.calls = chat.reader(choice.index)
    return list(choices)


def _text(model: Model, fields: TextFields, options: Json) -> list[Choice]:
    prompts, requests = fields.prompts(), []
    for prompt in prompts:
        _check_length(model, prompt)
        requests.append(
            model.request(prompt, max_tokens=16 if fields.max_tokens is None else fields.max_tokens, **options)
        )
        options["seed"] = requests[0].sampling.seed  # one response reports one seed
    _check_size(model, requests, fields.n, fields.logprobs, fields.echo)
    texts = [prompt if isinstance(prompt, str) else _spell(model, prompt) for prompt in prompts]
    pairs = product(zip(requests, texts, strict=True), range(fields.n))
    return [
        TextChoice(index, request, number, fields.logprobs, model.tokenizer, text, fields.echo)
        for index, ((request, text), number) in enumerate(pairs)
    ]


def _longest_reply(choices: int, top: int | None) -> int:
    return (MAX_REPLY_TOKENS if top is None else MAX_SCORES // (top + 1)) // choices


def _check_size(model: Model, requests: list[Request], n: int, top: int | None, echo: bool) -> None:
    """A response is held until it is sent, and a stream too if its client does not read."""
    echoed = n * sum(len(request.prompt) for request in requests) if echo and top is not None else 0
    tokens = echoed + n * sum(request.reach(model.context) - len(request.prompt) for request in requests)
    if tokens > (most := _longest_reply(1, top)):
        scored = "" if top is None else f" with {top + 1} log-probabilities each"
        raise OptionError(
            f"The response could hold {tokens:,} tokens{scored}, and the limit is {most:,}. "
            "Lower max_tokens, n or the number of alternatives, or split the request up.",
            "echo" if echoed > most else "max_tokens",
        )


def _spell(model: Model, ids: list[int]) -> str:
    return model.decode(id for id in ids if id < model.tokenizer.size)


def _check_length(model: Model, prompt: Any) -> None:
    """Encoding megabytes takes seconds."""
    try:
        length = len(prompt if isinstance(prompt, str) else json.dumps(prompt, ensure_ascii=False))
    except RecursionError:
        raise PromptError("The prompt is nested too deeply. Flatten it.") from None
    if length > max(CHARACTERS_PER_TOKEN * model.context, 200_000):
        raise PromptError(
            f"The prompt has {length:,} characters and the context holds {model.context} tokens; shorten it."
        )
