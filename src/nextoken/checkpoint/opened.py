"""`Checkpoint`: an opened model's architecture, plan, weights and tokenizer, and its identity."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from nextoken.architecture import Architecture
from nextoken.checkpoint import digests
from nextoken.checkpoint.pooling import Pooling
from nextoken.errors import OptionError
from nextoken.graph.plan import Plan
from nextoken.graph.weights import Weights
from nextoken.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Checkpoint:
    """A model whose headers have been checked, and whose weights have yet to be read."""

    name: str
    architecture: Architecture
    plan: Plan
    weights: Weights
    tokenizer: Tokenizer
    pooling: Pooling | None = None  # of a model that embeds or reranks
    sampling: Mapping[str, float] = field(default_factory=dict, kw_only=True)  # the settings that its makers recommend

    @cached_property
    def identity(self) -> str:
        """16 hex digits that follow the weights, the architecture and the tokenizer, and not where they are kept."""
        pooling = [self.pooling] if self.pooling else []
        return digests.digest(self.network_identity, digests.of_tokenizer(self.tokenizer), *pooling)

    @cached_property
    def network_identity(self) -> str:
        """As `identity`, less the tokenizer: all that lies between ids and logits."""
        return digests.digest(self.weights.digest, self.architecture)


def check_context(model: Architecture, context: int | None) -> None:
    if context and context > (own := model.context):
        raise OptionError(f"context is {context}, but this model's own is {own}; it can only be lowered.", "context")
