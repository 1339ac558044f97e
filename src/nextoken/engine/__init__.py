"""The engine owns sequences: their cache pages, the order in which they run, and speculative decoding."""

from nextoken.engine.engine import Engine
from nextoken.engine.request import Caller, Request
from nextoken.engine.sequence import Piece, Reply, Sequence

__all__ = ["Caller", "Engine", "Piece", "Reply", "Request", "Sequence"]
