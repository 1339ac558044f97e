"""nextoken: the fastest way to run a small language model, and the clearest way to see what it does."""

from importlib import import_module
from typing import TYPE_CHECKING

from nextoken.errors import CapacityError, CheckpointError, NextokenError, OptionError, PromptError

if TYPE_CHECKING:
    from nextoken.engine import Piece, Reply
    from nextoken.engine.stream import Stream
    from nextoken.loading import load
    from nextoken.model import Model
    from nextoken.probes import Trace, combine, copy_from, load_trace, load_traces, mean_of, steer, zero_head
    from nextoken.probes.prediction import Candidate, Decision, Prediction

__version__ = "0.1.0"

# Each name is imported when it is first used, so that `nextoken --help` need not load NumPy.
_HOMES = {
    "Candidate": "probes.prediction",
    "Model": "model",
    "Piece": "engine",
    "Prediction": "probes.prediction",
    "Reply": "engine",
    "Stream": "engine.stream",
    "load": "loading",
    "Decision": "probes.prediction",
    **dict.fromkeys(
        ("Trace", "combine", "copy_from", "load_trace", "load_traces", "mean_of", "steer", "zero_head"), "probes"
    ),
}

__all__ = [
    "Candidate",
    "CapacityError",
    "CheckpointError",
    "Decision",
    "Model",
    "NextokenError",
    "OptionError",
    "Piece",
    "Prediction",
    "PromptError",
    "Reply",
    "Stream",
    "Trace",
    "combine",
    "copy_from",
    "load",
    "load_trace",
    "load_traces",
    "mean_of",
    "steer",
    "zero_head",
]

if not TYPE_CHECKING:

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module 'nextoken' has no attribute {name!r}")
        return getattr(import_module(f"nextoken.{_HOMES[name]}"), name)

    def __dir__():
        return __all__
