"""What a dialect must translate."""

from abc import abstractmethod
from collections.abc import Iterator

from nextoken.model import Model
from nextoken.server.completion import Completion
from nextoken.server.conversation import Conversation
from nextoken.server.endpoint import Endpoint, Json


class Dialect(Endpoint[Completion]):
    """A conversation and its reply, in one API's JSON."""

    def __init__(self, body: Json, *names: str) -> None:
        super().__init__(body, *names)
        self.conversation = self.read(body)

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

    @staticmethod
    @abstractmethod
    def frame(chunks: list[Json], last: bool) -> bytes:
        """Chunks as server-sent events."""
