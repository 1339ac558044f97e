"""Runs a conversation in the engine, within a response's limits. It knows no HTTP, so batch jobs use it too."""

import json
from collections.abc import Iterator
from typing import Any

from nextoken.chat.reply import ReplyReader
from nextoken.engine import Request
from nextoken.errors import Code, OptionError, PromptError
from nextoken.model import Model
from nextoken.sampling.settings import NEUTRAL
from nextoken.server.choice import Choice
from nextoken.server.conversation import Conversation
from nextoken.server.events import Event
from nextoken.server.work import Work

MAX_REPLY_TOKENS = 1 << 22  # in all the choices of one response
MAX_SCORES = 2_000_000  # log-probabilities in one response, alternatives and an echoed prompt's included
BURST = 512  # tokens that one call of `events` takes from a stream's backlog
CHARACTERS_PER_TOKEN = 32  # a text longer than this for each token of context is refused without being encoded


class Completion(Work):
    """Checked on creation. `seed` stands in for one that the conversation does not give."""

    def __init__(self, model: Model, asked: Conversation, seed: int | None = None) -> None:
        options = asked.options | {
            "sample": True,
            "fallback": NEUTRAL,
            "seed": seed if asked.options.get("seed") is None else asked.options["seed"],
            "max_tokens": _longest_reply(asked.n, asked.logprobs) if asked.max_tokens is None else asked.max_tokens,
        }
        self.choices = (
            _continuations(model, asked, options) if asked.messages is None else _answers(model, asked, options)
        )
        self.tokenizer, self.stream, self.seed = model.tokenizer, asked.stream, self.choices[0].request.sampling.seed
        super().__init__(model, (choice.request for choice in self.choices))

    def submit(self, guarded: bool = False) -> None:
        super().submit(guarded)
        for choice, sequence in zip(self.choices, self.sequences, strict=True):
            choice.sequence = sequence

    @property
    def closed(self) -> bool:
        return all(choice.closed for choice in self.choices)

    def events(self) -> Iterator[tuple[int, Event]]:
        """What is new in each choice, with its index. If that is much, the rest stays and `begun` is still true."""
        for index, choice in enumerate(self.choices):
            for event in choice.events(BURST // len(self.choices)):
                yield index, event


class TokenCount(Work):
    """The length of a conversation's prompt, which may be past the context."""

    def __init__(self, model: Model, asked: Conversation) -> None:
        super().__init__(model)
        _check_length(model, [asked.messages, asked.template_arguments])
        self.tokens = len(model.request.conversation(asked.messages, **asked.prompt_keywords).ids)


def _answers(model: Model, asked: Conversation, options: dict[str, Any]) -> list[Choice]:
    _check_length(model, [asked.messages, asked.template_arguments])
    chat = model.request.chat(
        asked.messages, parallel_tool_calls=asked.parallel_tool_calls, **asked.prompt_keywords, **options
    )
    chat.request.turn_end = model.request.turn_end
    _check_size(model, asked, [chat.request])
    return [Choice(asked, chat.request, number, chat.reader(number), model.tokenizer, "") for number in range(asked.n)]


def _continuations(model: Model, asked: Conversation, options: dict[str, Any]) -> list[Choice]:
    requests = []
    for prompt in asked.prompts:
        _check_length(model, prompt)
        requests.append(model.request(prompt, **options))
        options["seed"] = requests[0].sampling.seed  # one response reports one seed
    _check_size(model, asked, requests)
    texts = [prompt if isinstance(prompt, str) else _spell(model, prompt) for prompt in asked.prompts]
    return [
        Choice(asked, request, number, ReplyReader(), model.tokenizer, text)
        for request, text in zip(requests, texts, strict=True)
        for number in range(asked.n)
    ]


def _longest_reply(choices: int, top: int | None) -> int:
    return (MAX_REPLY_TOKENS if top is None else MAX_SCORES // (top + 1)) // choices


def _check_size(model: Model, asked: Conversation, requests: list[Request]) -> None:
    """A response is held until it is sent, and a stream too if its client does not read."""
    n, top = asked.n, asked.logprobs
    echoed = n * sum(len(request.prompt) for request in requests) if asked.echo and top is not None else 0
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
            f"The prompt has {length:,} characters and the context holds {model.context} tokens; shorten it.",
            code=Code.CONTEXT_LENGTH_EXCEEDED,
        )
