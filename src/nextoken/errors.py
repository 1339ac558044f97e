"""What a user got wrong. Each message names the cause and the cure."""


class NextokenError(Exception):
    """The base of every error that a user can mend."""


class OptionError(NextokenError, ValueError):
    """An option is unknown or out of range."""

    def __init__(self, message: str, option: str | None = None) -> None:
        super().__init__(message)
        self.option = option


class PromptError(NextokenError, ValueError):
    """A prompt or a list of messages cannot be run."""


class CheckpointError(NextokenError):
    """A model cannot be found, is damaged, or is of a kind that nextoken does not run."""


class CapacityError(NextokenError):
    """The work does not fit in memory or in a stated limit."""
