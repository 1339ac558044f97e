"""Anthropic's Messages API."""

from collections.abc import Iterator
from typing import ClassVar

from pydantic_core import from_json

from nextoken.model import Model
from nextoken.server.completion import Completion, TokenCount
from nextoken.server.conversation import Conversation
from nextoken.server.dialects.anthropic_fields import MessagesFields
from nextoken.server.dialects.blocks import Block, BlockDialect
from nextoken.server.endpoint import Endpoint, Json, encode
from nextoken.server.events import Usage
from nextoken.server.problems import Problem

SIGNATURE = "unsigned"  # clients only send a thought back if it has one

_ERROR_TYPES = {404: "not_found_error", 413: "request_too_large", 500: "api_error", 503: "overloaded_error"}
_STOP_REASONS = {"max_tokens": "max_tokens", "context": "model_context_window_exceeded", "stop string": "stop_sequence"}
_DELTAS = {
    "thought": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class Messages(BlockDialect):
    route = "/v1/messages"
    RENAMED: ClassVar = BlockDialect.RENAMED | {"json_schema": "output_config.format", "stop": "stop_sequences"}

    def read(self, body: Json) -> Conversation:
        fields = MessagesFields.check(body)
        self._shows_thought = fields.thinking.display != "omitted"
        return fields.read()

    @classmethod
    def error(cls, problem: Problem) -> Json:
        error = super().error(problem)["error"]  # the other statuses have the types that OpenAI gives them
        kind = _ERROR_TYPES.get(problem.status, error["type"])
        return {"type": "error", "error": {"type": kind, "message": error["message"]}}

    def _whole(self, completion: Completion) -> Json:
        return {
            "id": f"msg_{self._id}",
            "type": "message",
            "role": "assistant",
            "model": self.served,
            "content": [self._content(block) for block in self._blocks],
            **self._stop(),
            "usage": _usage(completion.usage()),
            "seed": completion.seed,
        }

    def _begin(self, completion: Completion) -> Iterator[Json]:
        usage = _usage(completion.usage()._replace(generated=0, reasoning=0))  # some clients add the last event's to it
        yield {"type": "message_start", "message": self._whole(completion) | {"usage": usage}}

    def _open(self, block: Block) -> Iterator[Json]:
        content = self._content(block) | ({"signature": ""} if block.kind == "thought" else {})
        yield {"type": "content_block_start", "index": block.index, "content_block": content}

    def _extend(self, block: Block, text: str) -> Iterator[Json]:
        if block.kind != "thought" or self._shows_thought:
            yield _delta(block, *_DELTAS[block.kind], text)

    def _close(self, block: Block) -> Iterator[Json]:
        if block.kind == "thought":
            yield _delta(block, "signature_delta", "signature", SIGNATURE)
        yield {"type": "content_block_stop", "index": block.index}

    def _end(self, completion: Completion) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": self._stop(), "usage": _usage(completion.usage())}
        yield {"type": "message_stop"}

    def _content(self, block: Block) -> Json:
        if block.kind == "text":
            return {"type": "text", "text": block.text}
        if block.kind == "thought":
            return {"type": "thinking", "thinking": block.text * self._shows_thought, "signature": SIGNATURE}
        arguments = from_json(block.text or "{}", allow_partial=True)  # of a cut call, what its clients would keep
        return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}

    def _stop(self) -> Json:
        if not (finish := self._finish):
            return {"stop_reason": None, "stop_sequence": None}
        if finish.reason == "tool_calls":
            return {"stop_reason": "tool_use", "stop_sequence": None}
        return {"stop_reason": _STOP_REASONS.get(finish.stopped_by, "end_turn"), "stop_sequence": finish.stop_string}


class CountTokens(Endpoint[TokenCount]):
    route = f"{Messages.route}/count_tokens"
    suits = staticmethod(Messages.suits)

    def __init__(self, body: Json, *names: str) -> None:
        super().__init__(body, *names)
        self._conversation = MessagesFields.check(body).read()

    def prepare(self, model: Model) -> TokenCount:
        return TokenCount(model, self._conversation)

    def body(self, counted: TokenCount) -> Iterator[bytes]:
        yield encode({"input_tokens": counted.tokens}).encode()

    @classmethod
    def error(cls, problem: Problem) -> Json:
        return Messages.error(problem)


def _delta(block: Block, kind: str, key: str, text: str) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, key: text}}


def _usage(usage: Usage) -> Json:
    """The kinds of input add up to the prompt."""
    return {
        "input_tokens": usage.prompt - usage.cached,
        "cache_read_input_tokens": usage.cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.generated,
        "output_tokens_details": {"thinking_tokens": usage.reasoning},
    }
