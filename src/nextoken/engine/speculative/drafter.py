"""The interface of a drafter: a source of draft tokens."""

from abc import ABC, abstractmethod

from nextoken.engine.sequence import Sequence
from nextoken.engine.speculative.estimates import Draft


class Drafter(ABC):
    weight_bytes = 0

    @abstractmethod
    def propose(self, sequence: Sequence, limit: int, batch_size: int, rival: float) -> Draft | None:
        """At most `limit` tokens to follow the sequence, whose pages have room for them.

        None if it does not expect to beat `rival`, the speed-up that earlier drafters promise.
        """

    def warm(self) -> None:  # noqa: B027
        """Prepare now whatever it would otherwise prepare in the background."""
