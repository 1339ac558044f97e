"""Requests, run: as a stream of pieces, to the end, or many at once."""

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Self

from nextoken.engine import Engine, Piece, Reply, Request, Sequence
from nextoken.engine.scheduler import MAX_RUNNING
from nextoken.errors import NextokenError


class Stream(Iterator[Piece]):
    """A reply as it is made. Work starts when the first piece is asked for, and stops if the stream is dropped."""

    def __init__(self, engine: Engine, request: Request) -> None:
        self._engine, self._request = engine, request
        self._sequence: Sequence | None = None

    def __next__(self) -> Piece:
        if self._sequence is None:
            self._sequence = self._engine.submit(self._request)
            self._pieces = self._engine.pieces(self._sequence)
        return next(self._pieces)

    @property
    def reply(self) -> Reply:
        """The whole reply. Asking for it runs the stream to its end."""
        deque(self, maxlen=0)
        return _reply(self._sequence)

    def close(self) -> None:
        if self._sequence:
            self._pieces.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def replies(engine: Engine, requests: Iterable[Request]) -> Iterator[Reply]:
    """In order. Enough requests are queued ahead that one long reply does not leave the batch empty."""
    requests, queued = iter(requests), deque[Sequence]()
    try:
        while True:
            queued.extend(map(engine.submit, islice(requests, 8 * MAX_RUNNING - len(queued))))
            if not queued:
                return
            deque(engine.pieces(queued[0]), maxlen=0)
            yield _reply(queued.popleft())
    finally:
        for sequence in queued:
            engine.cancel(sequence)


def _reply(sequence: Sequence | None) -> Reply:
    if sequence is None or sequence.reply is None:
        raise (sequence and sequence.error) or NextokenError("The stream was closed before its reply was complete.")
    return sequence.reply
