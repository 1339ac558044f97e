"""What opening a checkpoint gives."""

from dataclasses import dataclass

from nextoken.architecture import Architecture
from nextoken.plan import Plan
from nextoken.text.tokenizer import Tokenizer
from nextoken.weights import Weights


@dataclass(frozen=True)
class Checkpoint:
    """A model whose headers have been checked, and whose weights have yet to be read."""

    name: str
    architecture: Architecture
    plan: Plan
    weights: Weights
    tokenizer: Tokenizer
