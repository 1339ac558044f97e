"""From logits to a token: bias and penalties, then argmax, or temperature → top-k → top-p → min-p → draw."""

from nextoken.sampling.sampler import Choice, Constraint, Cut, Sampler
from nextoken.sampling.settings import Sampling
from nextoken.sampling.stages import log_softmax, softmax

__all__ = ["Choice", "Constraint", "Cut", "Sampler", "Sampling", "log_softmax", "softmax"]
