"""Speculative decoding: drafters propose tokens, one step checks them all, and those that the sampler chooses stand.

Reading the weights dominates a step, so checking is cheap. The sampler still chooses every token, so no reply changes.
"""

from nextoken.engine.speculative.drafter import Drafter
from nextoken.engine.speculative.head import DraftHead
from nextoken.engine.speculative.policy import DraftModel, Speculation

__all__ = ["DraftHead", "DraftModel", "Drafter", "Speculation"]
