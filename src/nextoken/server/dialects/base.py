"""What a dialect must translate."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import ClassVar

from nextoken.model import Model
from nextoken.server.completion import Completion
from nextoken.server.conversation import Conversation
from nextoken.server.endpoint import Endpoint, Json
from nextoken.server.problems import Problem


class Dialect(Endpoint[Completion]):
    """A conversation and its reply, in one API's JSON."""

    RENAMED: ClassVar = {"ignore_end": "ignore_eos", "template_arguments": "chat_template_kwargs"}

    def __init__(self, body: Json, *names: str) -> None:
        super().__init__(body, *names)
        self.conversation = self.read(body)

    @staticmethod
    def suits(model: Model) -> bool:
        return model.task == "generate"

    @property
    def constrained(self) -> bool:
        return self.conversation.constrained

    def prepare(self, model: Model) -> Completion:
        return Completion(model, self.conversation)

    @abstractmethod
    def read(self, body: Json) -> Conversation:
        """A field that would change the result is honoured or refused."""

    @abstractmethod
    def chunks(self, completion: Completion) -> Iterator[Json]:
        """The completion's new events, for a stream."""

    def failure(self, completion: Completion, problem: Problem) -> Iterator[Json]:
        """The last chunks of a stream that fails."""
        yield self.error(problem)

    @staticmethod
    @abstractmethod
    def frame(chunks: list[Json], last: bool) -> bytes:
        """Chunks as server-sent events."""
