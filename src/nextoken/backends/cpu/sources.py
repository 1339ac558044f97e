"""Digests of nextoken's own source, for the disk cache's keys. A file counts unless it is ruled out here."""

from functools import cache
from pathlib import Path

import llvmlite
import xxhash

PACKAGE = Path(__file__).parents[2]
# These use a back end and cannot be imported by one. Leaving them out spares reading them at every start.
CALLERS = (
    "batch", "chat", "cli", "distillation", "engine", "explorer", "loading", "model", "probes", "retrieval", "server",
    "speed",
)  # fmt: skip
READERS = ("checkpoint", "families", "text")  # what these read goes into packed weights, but into no kernel


@cache
def source_digest(*ignored: str) -> str:
    """Changes with the compiler, and with any module outside `CALLERS` and `ignored`."""
    parts = sorted(part for part in PACKAGE.iterdir() if part.stem not in (*CALLERS, *ignored))
    return xxhash.xxh3_64_hexdigest(b"".join(map(_digest, parts))) + str(llvmlite.__version__)


@cache
def _digest(part: Path) -> bytes:
    files = [part] if part.suffix == ".py" else sorted(part.rglob("*.py"))
    return xxhash.xxh3_64_digest(b"".join(file.read_bytes() for file in files)) if files else b""
