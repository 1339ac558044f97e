"""What one request has an engine do. It knows no HTTP."""

from collections.abc import Iterable
from dataclasses import replace

from nextoken.engine import Caller, Request, Sequence
from nextoken.model import Model
from nextoken.server.events import Usage


class Work:
    """Some requests to one model, which together get one share of its engine. With none, it is done at once."""

    stream = False  # its response is sent as it is made

    def __init__(self, model: Model, requests: Iterable[Request] = ()) -> None:
        self.model, self.requests = model, list(requests)
        self.sequences: list[Sequence] = []  # of the requests, once they are submitted

    def submit(self, guarded: bool = False) -> None:
        """`guarded` is for a client, which must not learn from the cache what other clients have sent."""
        caller = Caller() if len(self.requests) > 1 else None
        try:
            for request in self.requests:
                self.sequences.append(self._enqueue(replace(request, caller=caller, guarded=guarded)))
        except BaseException:
            self.cancel()
            raise

    def _enqueue(self, request: Request) -> Sequence:
        return self.model.engine.submit(request)

    def cancel(self) -> None:
        for sequence in self.sequences:
            self.model.engine.cancel(sequence)

    @property
    def begun(self) -> bool:
        """There are tokens that have not been read."""
        return any(sequence.pieces for sequence in self.sequences)

    @property
    def done(self) -> bool:
        """Every sequence is, or one has failed."""
        return all(sequence.done for sequence in self.sequences) or self.error is not None

    @property
    def error(self) -> BaseException | None:
        return next((sequence.error for sequence in self.sequences if sequence.error), None)

    def usage(self) -> Usage:
        """So far."""
        firsts = [sequence for sequence in self.sequences if not sequence.request.choice]
        return Usage(
            prompt=sum(len(sequence.request.prompt) for sequence in firsts),
            cached=sum(sequence.cached_tokens or 0 for sequence in firsts),
            generated=sum(len(sequence.tokens) - len(sequence.request.prompt) for sequence in self.sequences),
            reasoning=sum(sequence.reasoning_tokens for sequence in self.sequences),
        )
