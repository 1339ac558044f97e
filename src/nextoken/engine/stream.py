"""Requests, run: as a stream of pieces, to the end, or many at once."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from itertools import islice
from typing import Self

from nextoken.chat.reply import Part, ReplyReader
from nextoken.engine import Caller, Engine, Piece, Reply, Request, Sequence
from nextoken.engine.scheduler import MAX_RUNNING
from nextoken.errors import NextokenError

AHEAD = 8 * MAX_RUNNING  # sequences queued, so that one long reply does not leave the batch empty


class Stream(Iterator[Piece]):
    """A reply as it is made. Work starts when the first piece is asked for, and stops if the stream is dropped."""

    def __init__(self, engine: Engine, request: Request, reader: ReplyReader | None = None) -> None:
        """A chat reply has a `reader`, which takes tool calls out of the text."""
        self._engine, self._request, self._reader = engine, request, reader
        self._sequence: Sequence | None = None
        self._pieces: Generator[Piece, None, None] | None = None
        self._closed = False

    def start(self) -> Sequence:
        """Queue the work now, so that it shares the steps of other streams."""
        if self._sequence is None:
            self._sequence = self._engine.submit(self._request)
        return self._sequence

    def __next__(self) -> Piece:
        if self._closed:
            raise StopIteration
        if self._pieces is None:
            pieces = self._engine.pieces(self.start())
            self._pieces = _text_only(pieces, self._reader) if self._reader else pieces
        return next(self._pieces)

    @property
    def reply(self) -> Reply:
        """The whole reply. Asking for it runs the stream to its end."""
        deque(self, maxlen=0)
        reply, reader = _reply(self._sequence), self._reader
        return replace(reply, text=reader.text, tool_calls=reader.tool_calls) if reader else reply

    def close(self) -> None:
        self._closed = True
        if self._pieces:
            self._pieces.close()
        if self._sequence:
            self._engine.cancel(self._sequence)

    def __del__(self) -> None:
        self.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _text_only(pieces: Generator[Piece, None, None], reader: ReplyReader) -> Generator[Piece, None, None]:
    with closing(pieces):
        for piece in pieces:
            yield Piece(_text(reader.push(piece.text)), piece.token, piece.reasoning)
    if rest := _text(reader.finish()):
        yield Piece(rest, None)


def _text(parts: list[Part]) -> str:
    return "".join(part for part in parts if isinstance(part, str))


def replies(engine: Engine, requests: Iterable[Request]) -> Iterator[Reply]:
    """In order, and computed in shared steps."""
    caller, queued = Caller(), deque[Sequence]()
    requests = (replace(request, caller=caller) for request in requests)
    try:
        while True:
            queued.extend(map(engine.submit, islice(requests, AHEAD - len(queued))))
            if not queued:
                return
            deque(engine.pieces(queued[0]), maxlen=0)
            yield _reply(queued.popleft())
    finally:
        for sequence in queued:
            engine.cancel(sequence)
            if sequence.error:
                sequence.take_error()


def _reply(sequence: Sequence | None) -> Reply:
    if sequence is None or sequence.reply is None:
        raise (sequence and sequence.error) or NextokenError("The stream was closed before its reply was complete.")
    return sequence.reply
