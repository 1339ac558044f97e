"""The engine owns sequences: their cache pages, the order in which they run, and speculation."""

from nextoken.engine.engine import Engine
from nextoken.engine.sequence import Piece, Reply, Request, Sequence

__all__ = ["Engine", "Piece", "Reply", "Request", "Sequence"]
