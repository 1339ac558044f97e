"""OpenAI's Responses API. It is stateless: each request holds the whole conversation."""

import time
from collections.abc import Iterator
from itertools import count
from typing import Any, ClassVar

from nextoken.server.completion import Completion
from nextoken.server.conversation import Conversation
from nextoken.server.dialects.blocks import Block, BlockDialect
from nextoken.server.dialects.responses_fields import Mode, ResponsesFields
from nextoken.server.endpoint import Json
from nextoken.server.events import Usage
from nextoken.server.problems import Problem

_ID_PREFIXES = {"thought": "rs", "text": "msg", "call": "fc"}
_EVENT_NAMES = {"thought": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}


class Responses(BlockDialect):
    route = "/v1/responses"
    RENAMED: ClassVar = BlockDialect.RENAMED | {
        "json_schema": "text.format",
        "max_tokens": "max_output_tokens",
        "thinking": "reasoning.effort",
    }

    def read(self, body: Json) -> Conversation:
        fields = ResponsesFields.check(body)
        repeated = {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "reasoning", "text"}
        self._repeated = fields.model_dump(include={*repeated, "tools", "tool_choice"})
        if isinstance(fields.tool_choice, Mode):
            self._repeated["tool_choice"] = fields.tool_choice.type
        self._created, self._numbers = int(time.time()), count()
        return fields.read()

    def failure(self, completion: Completion, problem: Problem) -> Iterator[Json]:
        """The error is in its event twice: where the API puts it, and where OpenAI's clients look for it."""
        error = self.error(problem)["error"]
        yield error | {"type": "error", "sequence_number": next(self._numbers), "error": error}
        for block in self._blocks[-1:]:
            block.cut = True
        failed = {"status": "failed", "error": {"code": "server_error", "message": error["message"]}}
        yield self._event("failed", response=self._whole(completion) | failed)

    def _whole(self, completion: Completion) -> Json:
        sampling, finish = completion.requests[0].sampling, self._finish
        cut = finish is not None and finish.reason == "length"
        return {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": self._created,
            "model": self.served,
            "status": _status(cut) if finish else "in_progress",
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "output": [self._item(block) for block in self._blocks],
            "usage": _usage(completion.usage()) if finish else None,
            **self._repeated,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "seed": completion.seed,
            "store": False,
        }

    def _begin(self, completion: Completion) -> Iterator[Json]:
        for name in ("created", "in_progress"):
            yield self._event(name, response=self._whole(completion))

    def _open(self, block: Block) -> Iterator[Json]:
        empty: Json = {} if block.kind == "call" else {"content": []}
        item = self._item(block) | {"status": "in_progress"} | empty
        yield self._event("output_item.added", output_index=block.index, item=item)
        if block.kind != "call":
            yield self._inside(block, "content_part.added", part=_part(block))

    def _extend(self, block: Block, text: str) -> Iterator[Json]:
        yield self._inside(block, f"{_EVENT_NAMES[block.kind]}.delta", delta=text, **_no_logprobs(block))

    def _close(self, block: Block) -> Iterator[Json]:
        done = f"{_EVENT_NAMES[block.kind]}.done"
        if block.kind == "call":
            yield self._inside(block, done, name=block.name, arguments=block.text)
        else:
            yield self._inside(block, done, text=block.text, **_no_logprobs(block))
            yield self._inside(block, "content_part.done", part=_part(block))
        yield self._event("output_item.done", output_index=block.index, item=self._item(block))

    def _end(self, completion: Completion) -> Iterator[Json]:
        response = self._whole(completion)
        yield self._event(response["status"], response=response)

    def _event(self, name: str, /, **fields: Any) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}

    def _inside(self, block: Block, name: str, /, **fields: Any) -> Json:
        if block.kind != "call":
            fields["content_index"] = 0
        return self._event(name, item_id=self._item_id(block), output_index=block.index, **fields)

    def _item_id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self._id}{block.index}"

    def _item(self, block: Block) -> Json:
        item: Json = {"id": self._item_id(block), "status": _status(block.cut)}
        if block.kind == "call":
            return item | {
                "type": "function_call",
                "call_id": block.call_id,
                "name": block.name,
                "arguments": block.text,
            }
        own = {"type": "message", "role": "assistant"} if block.kind == "text" else {"type": "reasoning", "summary": []}
        return {**item, **own, "content": [_part(block)]}


def _part(block: Block) -> Json:
    part: Json = {"type": _EVENT_NAMES[block.kind], "text": block.text}
    return part | {"annotations": [], "logprobs": []} if block.kind == "text" else part


def _no_logprobs(block: Block) -> Json:
    return {"logprobs": []} if block.kind == "text" else {}


def _status(cut: bool) -> str:
    return "incomplete" if cut else "completed"


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt,
        "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
        "output_tokens": usage.generated,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning},
        "total_tokens": usage.prompt + usage.generated,
    }
