"""One of a response's `choices`: a sequence, read as streamed deltas or as a whole."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator
from copy import copy
from dataclasses import replace
from typing import Any

from nextoken.arrays import Floats
from nextoken.chat.calls import CallPart
from nextoken.chat.reply import ReplyReader
from nextoken.engine import Reply, Request, Sequence
from nextoken.sampling import Sampler
from nextoken.server.logprobs import Score, TextForm, chat_form, score
from nextoken.text import Tokenizer

Json = dict[str, Any]


class Choice(ABC):
    """`top` is how many alternatives go with each log-probability; None asks for no log-probabilities."""

    sequence: Sequence

    def __init__(self, index: int, request: Request, number: int, top: int | None, tokenizer: Tokenizer) -> None:
        self.index, self._top, self._tokenizer = index, top, tokenizer
        self.request = replace(request, choice=number, constraint=copy(request.constraint))
        self.closed = False  # its last delta has been read
        self._opened = False
        scores = self._scores = deque[Score]()  # the engine's thread adds each before the token's piece

        def keep(_: Sampler, logits: Floats, token: int) -> None:
            scores.append(score(logits, token, top or 0, tokenizer.size))

        if top is not None:
            self.request.on_choice = keep

    def deltas(self, most: int | None = None) -> Iterator[Json]:
        """What is new since the last call: one for each token that shows, out of the next `most`."""
        reply, pieces = self.sequence.reply, self.sequence.pieces  # the reply first: it comes after the last piece
        if self.closed or not (pieces or reply):
            return
        if not self._opened:
            self._opened = True
            yield from self._opening()
        for _ in range(min(len(pieces), most or len(pieces))):
            piece = pieces.popleft()
            scored = self._top is not None and piece.token is not None
            yield from self._delta(piece.text, [self._scores.popleft()] if scored else [])
        if reply and not pieces:
            self.closed = True
            yield from self._closing(reply)

    def _entry(self, key: str, value: Any, logprobs: Json | None = None, finish: str | None = None) -> Json:
        return {"index": self.index, key: value, "logprobs": logprobs, "finish_reason": finish}

    @abstractmethod
    def whole(self) -> Json:
        """Once the sequence is done: its deltas, joined."""

    @abstractmethod
    def _opening(self) -> Iterator[Json]: ...

    @abstractmethod
    def _delta(self, text: str, scores: list[Score]) -> Iterator[Json]: ...

    @abstractmethod
    def _closing(self, reply: Reply) -> Iterator[Json]: ...


class ChatChoice(Choice):
    calls: ReplyReader | None = None

    def whole(self) -> Json:
        entries = list(self.deltas())
        text = "".join(entry["delta"].get("content", "") for entry in entries)
        calls: list[Json] = []
        for part in (part for entry in entries for part in entry["delta"].get("tool_calls", ())):
            if "id" in part:
                calls.append({key: value for key, value in part.items() if key != "index"})
            else:
                calls[-1]["function"]["arguments"] += part["function"]["arguments"]
        message: Json = {"role": "assistant", "content": text, "refusal": None}
        if calls:
            message |= {"content": text or None, "tool_calls": calls}
        content = [item for entry in entries if entry["logprobs"] for item in entry["logprobs"]["content"]]
        logprobs = None if self._top is None else {"content": content, "refusal": None}
        return self._entry("message", message, logprobs, entries[-1]["finish_reason"])

    def _opening(self) -> Iterator[Json]:
        yield self._entry("delta", {"role": "assistant", "content": ""})

    def _delta(self, text: str, scores: list[Score]) -> Iterator[Json]:
        logprobs = chat_form(scores, self._tokenizer) if scores else None
        for part in self.calls.push(text) if self.calls else filter(None, [text]):
            delta = {"content": part} if isinstance(part, str) else {"tool_calls": [self._call(part)]}
            yield self._entry("delta", delta, logprobs)
            logprobs = None
        if logprobs:
            yield self._entry("delta", {}, logprobs)

    def _closing(self, reply: Reply) -> Iterator[Json]:
        finish: str = reply.finish_reason
        if self.calls:
            for rest in self.calls.finish():
                yield self._entry("delta", {"content": rest})
            if finish == "stop" and self.calls.called:
                finish = "tool_calls"
        yield self._entry("delta", {}, finish=finish)

    def _call(self, part: CallPart) -> Json:
        assert self.calls
        if part.name is None:
            return {"index": part.number, "function": {"arguments": part.arguments}}
        function = {"name": part.name, "arguments": part.arguments}
        return {"index": part.number, "id": part.id, "type": "function", "function": function}


class TextChoice(Choice):
    def __init__(
        self, index: int, request: Request, number: int, top: int | None, tokenizer: Tokenizer, text: str, echo: bool
    ) -> None:
        """`text` is the prompt's."""
        super().__init__(index, request, number, top, tokenizer)
        self._echo = text if echo else None
        self._form = TextForm(tokenizer, len(text))
        prompt = request.prompt
        scores = self._prompt_scores = [Score(prompt[0], None)]

        def keep(start: int, rows: Floats) -> None:
            following = zip(rows, prompt[start + 1 : start + 1 + len(rows)], strict=False)
            scores.extend(score(row, token, top or 0, tokenizer.size) for row, token in following)

        if echo and top is not None:
            self.request.on_logits = keep
            spelled = b"".join(map(tokenizer.token_bytes, prompt)).decode(errors="replace")
            self._form = TextForm(tokenizer, len(text) - len(spelled))  # a start token is not in the text

    def whole(self) -> Json:
        entries = list(self.deltas())
        logprobs = None if self._top is None else self._form([])
        for entry in entries:
            for key, values in (entry["logprobs"] or {}).items():
                assert logprobs
                logprobs[key] += values
        return self._entry("text", "".join(entry["text"] for entry in entries), logprobs, entries[-1]["finish_reason"])

    def _opening(self) -> Iterator[Json]:
        if self._echo is not None:
            yield from self._delta(self._echo, [] if self._top is None else self._prompt_scores)

    def _delta(self, text: str, scores: list[Score]) -> Iterator[Json]:
        if text or scores:
            yield self._entry("text", text, self._form(scores) if scores else None)

    def _closing(self, reply: Reply) -> Iterator[Json]:
        # Harnesses ask for one token after an echoed prompt and drop the last entry, so an end token needs one too.
        end = list(self._scores) if self._echo is not None else []
        yield self._entry("text", "", self._form(end) if end else None, reply.finish_reason)
