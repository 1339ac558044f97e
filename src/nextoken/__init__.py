"""nextoken: the fastest way to run a small language model, and the clearest way to see what it does."""

from nextoken.errors import CapacityError, CheckpointError, NextokenError, OptionError, PromptError

__all__ = ["CapacityError", "CheckpointError", "NextokenError", "OptionError", "PromptError"]
