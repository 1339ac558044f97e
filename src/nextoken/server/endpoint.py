"""What a POST route must translate: its body to work for a model, and that work, once done, to a response."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator
from operator import call
from typing import Any, ClassVar, Generic, TypeVar

from nextoken.model import Model
from nextoken.server.problems import Problem, error_body, unknown_model
from nextoken.server.work import Work

Json = dict[str, Any]
W = TypeVar("W", bound=Work)

# A token's alternatives take a hundred times more memory as dictionaries than packed. So a response's JSON may hold a
# function in place of a value, and the encoder calls them one at a time.
encode = json.JSONEncoder(separators=(",", ":"), check_circular=False, default=call).encode


class Endpoint(ABC, Generic[W]):
    """One request and its response. `served` is the one of `names` that it asks for, or else the first."""

    route: ClassVar[str]
    RENAMED: ClassVar[dict[str, str]] = {}  # its fields, by their names in the Python API

    def __init__(self, body: Json, *names: str) -> None:
        asked = body.get("model")
        self.served = asked if isinstance(asked, str) and asked else names[0]
        if self.served not in names:
            raise unknown_model(self.served, names)

    @staticmethod
    def suits(model: Model) -> bool:
        """A request that names no model gets the first that suits its route."""
        return True

    @property
    def constrained(self) -> bool:
        """Preparing it may need a grammar compiled."""
        return False

    @abstractmethod
    def prepare(self, model: Model) -> W:
        """Runs on a thread of its own, and must not step the engine."""

    @abstractmethod
    def body(self, work: W, /) -> Iterator[bytes]:
        """The response to work that is done. It comes in parts, so that little of it is spelled out at a time."""

    @classmethod
    def error(cls, problem: Problem) -> Json:
        """As a response's body."""
        status, message, code, name = problem
        if name in cls.RENAMED:
            own = cls.RENAMED[name]
            message, name = own + message[len(name) :] if message.startswith(name) else message, own
        return error_body(status, message, code, name)
