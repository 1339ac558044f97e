"""A request: checked work for the engine."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import count

from nextoken.arrays import Floats
from nextoken.graph.backward_ops import Metric
from nextoken.graph.patches import PatchFunction
from nextoken.sampling import Constraint, Sampler, Sampling
from nextoken.text.thought import Thinking

_turns = count()


class Caller:
    """Whoever asked for some replies at once. Together they get one share of the engine."""

    def __init__(self) -> None:
        self.take_turn()

    def take_turn(self) -> None:
        """Go behind the others that are waiting."""
        self.turn = next(_turns)


@dataclass
class Request:
    """Checked work for the engine. Observers run inside a step, and must copy any logits that they keep."""

    prompt: list[int]
    sampling: Sampling
    max_tokens: int
    stop: tuple[str, ...] = ()
    continues: bool = True  # the reply's text joins the prompt's; a chat reply stands alone
    thinking: Thinking | None = None  # how the reply may start with a thought, which is kept out of its text
    choice: int = 0  # which of several replies to one prompt this is
    constraint: Constraint | None = None
    check: Callable[[str, bool], None] | None = None  # (text, whether it is whole): may fail a finished reply
    ignore_end: bool = False  # an end token is a token like any other
    cache: bool = True  # False: every step recomputes all positions
    cache_salt: str | None = None  # only requests with the same one share prefixes
    guarded: bool = False  # its sender must not learn what others have sent: see `privacy.py`
    turn_end: tuple[int, ...] = ()  # in a guarded chat, what its template writes after a reply
    caller: Caller | None = None  # None: it is the only request of its caller
    pair_start: int = 0  # where the second text of a cross-encoder's pair starts; 0 if there is none
    leading: bool = False  # for an encoder: `on_logits` gets as many rows, but of the first tokens, such as [CLS]
    taps: tuple[str, ...] = ()
    taps_from: int = 0  # earlier positions run untapped, or come from the prefix cache; not with a Python patch
    metric: Metric | None = None  # what tapped gradients are of; its tokens go with the logits from `logits_from` on
    patches: Mapping[str, PatchFunction] = field(default_factory=dict)
    patches_from: int = 0  # the patches change nothing before this position, so the prefix cache may supply those
    start_at: str | None = None  # a value that its built-in patch gives whole: nothing before it is computed
    stop_at: str | None = None  # a value that `on_logits` gets in place of the logits; `max_tokens` must be 0
    logits_from: int = 0  # `on_logits` gets the prompt's logits from this position on
    on_logits: Callable[[int, Floats], None] | None = None  # (first position, [positions, vocabulary])
    on_taps: Callable[[int, dict[str, Floats]], None] | None = None  # (first position, values)
    on_choice: Callable[[Sampler, Floats, int], None] | None = None  # (sampler, logits, token), before it is appended

    @property
    def public(self) -> bool:
        """Whether it leaves in the cache just what a plain run would, so that other requests may reuse that."""
        return self.cache and not self.patches and not self.stop_at

    def reach(self, context: int) -> int:
        """The most tokens that its sequence can come to hold."""
        return min(context, len(self.prompt) + self.max_tokens)
