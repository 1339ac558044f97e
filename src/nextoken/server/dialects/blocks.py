"""What Responses and Messages share: a reply is a list of blocks, and a stream opens, extends and closes each."""

from abc import abstractmethod
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal
from uuid import uuid4

from nextoken.chat.reply import Part, Thought
from nextoken.server.completion import Completion
from nextoken.server.dialects.base import Dialect
from nextoken.server.endpoint import Json, encode
from nextoken.server.events import Finish, Start


@dataclass
class Block:
    kind: Literal["thought", "text", "call"]
    index: int
    call_id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)  # a call's are the JSON of its arguments
    cut: bool = False  # the reply ran out of tokens in it

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockDialect(Dialect):
    def __init__(self, body: Json, *names: str) -> None:
        self._id, self._blocks = uuid4().hex, list[Block]()
        self._finish: Finish | None = None
        super().__init__(body, *names)

    def body(self, completion: Completion) -> Iterator[bytes]:
        """It is what the stream adds up to, so the two cannot differ."""
        while not completion.closed:
            deque(self.chunks(completion), maxlen=0)
        yield encode(self._whole(completion)).encode()

    def chunks(self, completion: Completion) -> Iterator[Json]:
        for _, event in completion.events():
            if isinstance(event, Start):
                yield from self._begin(completion)
            elif isinstance(event, Finish):
                self._finish = event
                for block in self._blocks[-1:]:
                    block.cut = event.reason == "length"
                    yield from self._close(block)
                yield from self._end(completion)
            else:
                yield from self._add(event.part)

    @staticmethod
    def frame(chunks: list[Json], last: bool) -> bytes:
        return "".join([f"event: {chunk['type']}\ndata: {encode(chunk)}\n\n" for chunk in chunks]).encode()

    def _add(self, part: Part) -> Iterator[Json]:
        blocks = self._blocks
        if isinstance(part, str):
            text, block = part, Block("text", len(blocks))
        elif isinstance(part, Thought):
            text, block = part.text, Block("thought", len(blocks))
        else:
            text, block = part.arguments, Block("call", len(blocks), part.id, part.name or "")
        if not blocks or (blocks[-1].kind, blocks[-1].call_id) != (block.kind, block.call_id):
            if blocks:
                yield from self._close(blocks[-1])
            blocks.append(block)
            yield from self._open(block)
        if text:
            blocks[-1].pieces.append(text)
            yield from self._extend(blocks[-1], text)

    @abstractmethod
    def _whole(self, completion: Completion) -> Json:
        """The response so far."""

    @abstractmethod
    def _begin(self, completion: Completion) -> Iterator[Json]: ...

    @abstractmethod
    def _open(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def _extend(self, block: Block, text: str) -> Iterator[Json]: ...

    @abstractmethod
    def _close(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def _end(self, completion: Completion) -> Iterator[Json]: ...
