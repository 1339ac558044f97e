"""Requests, run: as a stream of pieces, to the end, or many at once."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from itertools import islice
from typing import Self

from nextoken.chat.calls import CallReader
from nextoken.engine import Caller, Engine, Piece, Reply, Request, Sequence
from nextoken.engine.scheduler import MAX_RUNNING
from nextoken.errors import NextokenError

AHEAD = 8 * MAX_RUNNING  # sequences queued, so that one long reply does not leave the batch empty


class Stream(Iterator[Piece]):
    """A reply as it is made. Work starts when the first piece is asked for, and stops if the stream is dropped."""

    def __init__(self, engine: Engine, request: Request, calls: CallReader | None = None) -> None:
        """With `calls`, tool calls are taken out of the text and put in the reply's `tool_calls`."""
        self._engine, self._request, self._calls = engine, request, calls
        self._shown: list[str] = []
        self._sequence: Sequence | None = None
        self._closed = False

    def start(self) -> Sequence:
        """Queue the work now, so that it shares the steps of other streams."""
        if self._sequence is None:
            self._sequence = self._engine.submit(self._request)
            self._pieces = self._engine.pieces(self._sequence)
            if self._calls:
                self._pieces = _without_calls(self._pieces, self._calls, self._shown)
        return self._sequence

    def __next__(self) -> Piece:
        if self._closed:
            raise StopIteration
        if self._sequence is None:
            self.start()
        return next(self._pieces)

    @property
    def reply(self) -> Reply:
        """The whole reply. Asking for it runs the stream to its end."""
        deque(self, maxlen=0)
        reply = _reply(self._sequence)
        return replace(reply, text="".join(self._shown), tool_calls=self._calls.calls) if self._calls else reply

    def close(self) -> None:
        self._closed = True
        if self._sequence:
            self._pieces.close()
            self._engine.cancel(self._sequence)

    def __del__(self) -> None:
        self.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _without_calls(
    pieces: Generator[Piece, None, None], calls: CallReader, shown: list[str]
) -> Generator[Piece, None, None]:
    with closing(pieces):
        for piece in pieces:
            shown.append("".join(part for part in calls.push(piece.text) if isinstance(part, str)))
            yield Piece(shown[-1], piece.token)
    if rest := calls.finish():
        shown.append(rest)
        yield Piece(rest, None)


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
