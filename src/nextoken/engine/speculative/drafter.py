"""The interface of a drafter: a source of draft tokens."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from nextoken.engine.sequence import Sequence
from nextoken.engine.speculative.estimates import Draft


class Room(NamedTuple):
    """What a step can take from one sequence."""

    tokens: int  # its pages have room for so many
    branches: bool  # they may form a tree, and not only a chain
    batch_size: int


class Drafter(ABC):
    weight_bytes = 0

    @abstractmethod
    def propose(self, sequence: Sequence, room: Room, rival: float) -> Draft | None:
        """Tokens to follow the sequence. None if it cannot beat `rival`, the speed-up that earlier drafters promise."""

    def warm(self) -> None:  # noqa: B027
        """Prepare now whatever it would otherwise prepare in the background."""
