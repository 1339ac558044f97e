"""The errors that a user can mend. Each message names the cause and the cure, and each code tells a program which."""

from collections.abc import Callable
from enum import StrEnum


class Code(StrEnum):
    """What went wrong. Batch rows and HTTP errors carry these values."""

    INVALID_REQUEST = "invalid_request"
    CONTEXT_LENGTH_EXCEEDED = "context_length_exceeded"
    MODEL_NOT_FOUND = "model_not_found"
    GRAMMAR_TOO_COMPLEX = "grammar_too_complex"  # a schema or regex passed its own budget during the reply
    SCHEMA_VIOLATION = "schema_violation"  # a finished value breaks a rule that its grammar could not enforce
    INVALID_CHECKPOINT = "invalid_checkpoint"
    CAPACITY_EXCEEDED = "capacity_exceeded"  # the same request may succeed with more memory or a larger cache


class NextokenError(Exception):
    """The base of every error that a user can mend. `option` is the Python name of the option at fault, if one is."""

    code = Code.INVALID_REQUEST

    def __init__(self, message: str, option: str | None = None, *, code: Code | None = None) -> None:
        super().__init__(message)
        self.option, self.code = option, code or self.code

    def worded(self, spell: Callable[[str], str]) -> str:
        """The message for an interface that has its own names for options, such as --top-k for top_k."""
        first, space, rest = str(self).partition(" ")
        return (spell(first) if first == self.option else first) + space + rest


class OptionError(NextokenError, ValueError):
    """An option is unknown or out of range."""


class PromptError(NextokenError, ValueError):
    """A prompt or a list of messages cannot be run."""


class CheckpointError(NextokenError):
    """A model cannot be found, is damaged, or is of a kind that nextoken does not run."""

    code = Code.INVALID_CHECKPOINT


class CapacityError(NextokenError):
    """The work does not fit in memory or in a stated limit."""

    code = Code.CAPACITY_EXCEEDED
