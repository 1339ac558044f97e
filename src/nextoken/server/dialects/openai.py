"""What OpenAI's chat and text completions share: the envelope around the choices, usage, and errors."""

import time
from abc import abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar
from uuid import uuid4

from nextoken.server.completion import Completion
from nextoken.server.conversation import Conversation
from nextoken.server.dialects.base import Dialect
from nextoken.server.dialects.openai_fields import Fields, schema_of
from nextoken.server.endpoint import Json, encode
from nextoken.server.events import Event, Usage
from nextoken.text import Tokenizer


class OpenAI(Dialect):
    RENAMED: ClassVar = Dialect.RENAMED | {"json_schema": "response_format", "thinking": "reasoning_effort"}
    id_prefix: ClassVar[str]
    body_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, body: Json, *names: str) -> None:
        self.id, self.created = f"{self.id_prefix}-{uuid4().hex}", int(time.time())
        super().__init__(body, *names)

    def body(self, completion: Completion) -> Iterator[bytes]:
        yield encode(self._head(self.body_object, completion))[:-1].encode() + b',"choices":['
        for index, choice in enumerate(completion.choices):
            entries = [self._entry(index, event, completion.tokenizer) for event in choice.events()]
            yield b"," * bool(index) + encode(self._joined(index, list(filter(None, entries)))).encode()
        yield f'],"usage":{encode(_usage(completion.usage()))}}}'.encode()

    def chunks(self, completion: Completion) -> Iterator[Json]:
        head, usage = self._head(self.chunk_object, completion), {"usage": None} if self._with_usage else {}
        for index, event in completion.events():
            if shown := self._entry(index, event, completion.tokenizer):
                yield {**head, "choices": [shown], **usage}
        if self._with_usage and completion.closed:
            yield head | {"choices": [], "usage": _usage(completion.usage())}

    @staticmethod
    def frame(chunks: list[Json], last: bool) -> bytes:
        return ("".join([f"data: {encode(chunk)}\n\n" for chunk in chunks]) + "data: [DONE]\n\n" * last).encode()

    def _conversation(self, fields: Fields, **own: Any) -> Conversation:
        self._with_usage = bool(fields.stream_options.include_usage)
        format = fields.response_format
        options = fields.options(fields.stop, schema_of(format, format.get("json_schema"), "response_format"))
        return Conversation(options=options, n=fields.n, stream=fields.stream, **own)

    def _head(self, kind: str, completion: Completion) -> Json:
        return {"id": self.id, "object": kind, "created": self.created, "model": self.served, "seed": completion.seed}

    @abstractmethod
    def _entry(self, index: int, event: Event, tokenizer: Tokenizer) -> Json | None:
        """An event as an entry of a chunk's `choices`, if it has one."""

    @abstractmethod
    def _joined(self, index: int, entries: list[Json]) -> Json:
        """All of a choice's streamed entries as one, so that the two kinds of response cannot differ."""


def entry(index: int, key: str, value: Any, logprobs: Json | None = None, finish: str | None = None) -> Json:
    return {"index": index, key: value, "logprobs": logprobs, "finish_reason": finish}


def _usage(usage: Usage) -> Json:
    thought = {"completion_tokens_details": {"reasoning_tokens": usage.reasoning}} if usage.reasoning else {}
    return {
        "prompt_tokens": usage.prompt,
        "completion_tokens": usage.generated,
        "total_tokens": usage.prompt + usage.generated,
        "prompt_tokens_details": {"cached_tokens": usage.cached},
        **thought,
    }
