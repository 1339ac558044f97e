"""What a dialect must translate."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator
from operator import call
from typing import Any, ClassVar

from nextoken.server.completion import Completion
from nextoken.server.conversation import Conversation
from nextoken.server.problems import Problem, unknown_model

Json = dict[str, Any]

# A token's alternatives take a hundred times more memory as dictionaries than packed. So a dialect's JSON may hold a
# function in place of a value, and the encoder calls them one at a time.
encode = json.JSONEncoder(separators=(",", ":"), check_circular=False, default=call).encode


class Dialect(ABC):
    """One request and its response, in one API's JSON. `served` is the model's name."""

    route: ClassVar[str]

    def __init__(self, body: Json, served: str) -> None:
        if isinstance(asked := body.get("model"), str) and asked not in ("", served):
            raise unknown_model(asked, served)
        self.served = served
        self.conversation = self.read(body)

    @abstractmethod
    def read(self, body: Json) -> Conversation:
        """A field that would change the result is honoured or refused."""

    @abstractmethod
    def body(self, completion: Completion) -> Iterator[bytes]:
        """The response to a completion that is done, in parts, so that only one choice is spelled out at a time."""

    @abstractmethod
    def chunks(self, completion: Completion) -> Iterator[Json]:
        """The completion's new events, for a stream."""

    @staticmethod
    @abstractmethod
    def frame(chunks: list[Json], last: bool) -> bytes:
        """Chunks as server-sent events."""

    @staticmethod
    @abstractmethod
    def error(problem: Problem) -> Json:
        """As a response's body, or a stream's last chunk."""
