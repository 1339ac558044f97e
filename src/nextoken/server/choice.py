"""One of a response's choices: a sequence in the engine, read as events."""

from collections import deque
from collections.abc import Iterator
from copy import copy
from dataclasses import replace

from nextoken.arrays import Floats
from nextoken.chat.reply import Part, ReplyReader
from nextoken.engine import Request, Sequence
from nextoken.sampling import Sampler
from nextoken.server.conversation import Conversation
from nextoken.server.events import Delta, Event, Finish, Start
from nextoken.server.logprobs import Score, score
from nextoken.text import Tokenizer


class Choice:
    sequence: Sequence

    def __init__(
        self, asked: Conversation, request: Request, number: int, reader: ReplyReader, tokenizer: Tokenizer, text: str
    ) -> None:
        """Reply `number` to `request`. `text` is its prompt's, or empty in a chat."""
        self.request = replace(request, choice=number, constraint=copy(request.constraint))
        self.closed = False  # its last event has been read
        self._reader, self._scored, self._opened = reader, asked.logprobs is not None, False
        self._echo, self._offset = text if asked.echo else "", len(text)
        prompt, top, size = request.prompt, asked.logprobs or 0, tokenizer.size
        scores = self._scores = deque[Score]()  # the engine's thread adds each before the token's piece
        echoed = self._echo_scores = list[Score]()

        def score_token(_: Sampler, logits: Floats, token: int) -> None:
            scores.append(score(logits, token, top, size))

        def score_prompt(start: int, rows: Floats) -> None:
            following = zip(rows, prompt[start + 1 : start + 1 + len(rows)], strict=False)
            echoed.extend(score(row, token, top, size) for row, token in following)

        if self._scored:
            self.request.on_choice = score_token
        if self._scored and asked.echo:
            self.request.on_logits = score_prompt
            echoed.append(Score(prompt[0], None))
            spelled = b"".join(map(tokenizer.token_bytes, prompt)).decode(errors="replace")
            self._offset -= len(spelled)  # a start token is not in the text

    def events(self, most: int | None = None) -> Iterator[Event]:
        """What is new since the last call, out of the next `most` tokens."""
        reply, pieces = self.sequence.reply, self.sequence.pieces  # the reply first: it comes after the last piece
        if self.closed or not (pieces or reply):
            return
        if not self._opened:
            self._opened = True
            yield Start(self._offset)
            if self._echo or self._echo_scores:
                yield Delta(self._echo, self._echo_scores)
        for _ in range(min(len(pieces), most or len(pieces))):
            piece = pieces.popleft()
            scores = [self._scores.popleft()] if self._scored and piece.token is not None else []
            yield from _deltas(self._reader.push(piece.text, piece.reasoning), scores)
        if reply and not pieces:
            self.closed = True
            yield from _deltas(self._reader.finish(), [])
            called = reply.finish_reason == "stop" and self._reader.called
            reason = "tool_calls" if called else reply.finish_reason
            yield Finish(reason, list(self._scores), reply.stopped_by, reply.stop_string)


def _deltas(parts: list[Part], scores: list[Score]) -> Iterator[Delta]:
    """A token's log-probability goes with its first part."""
    for part in parts:
        yield Delta(part, scores)
        scores = []
    if scores:
        yield Delta("", scores)
