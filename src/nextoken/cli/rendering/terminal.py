"""Output. Results go to stdout and all else to stderr, and no text from a model or a file can drive the terminal."""

import json
import math
import os
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TextIO

if TYPE_CHECKING:
    from collections.abc import Callable

    from rich.console import RenderableType
    from rich.table import Table

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # all but tab and line feed
_STYLES = {"dim": "2", "red": "31"}
QUIET_SECONDS = 2  # work that is over by then leaves no line in a log


def harmless(text: str) -> str:
    """Text with its control characters written out, as in \\x1b."""
    return _CONTROLS.sub(lambda match: repr(match[0])[1:-1], text)


def quoted(token: str) -> str:
    """A token on one line, with its spaces and invisible characters plain to see."""
    return '"' + "".join(character if character.isprintable() else repr(character)[1:-1] for character in token) + '"'


def write(text: str) -> None:
    """Show a piece of a result at once."""
    sys.stdout.write(harmless(text))
    sys.stdout.flush()


def note(message: str, style: str = "dim", end: str = "\n") -> None:
    """Say something that is not the result."""
    message = harmless(message)
    if sys.stderr.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM", "dumb") != "dumb":
        message = f"\x1b[{_STYLES[style]}m{message}\x1b[0m"
    print(message, end=end, file=sys.stderr, flush=True)


def print_json(value: Any) -> None:
    """One object on one line. Arrays become lists, and numbers that JSON lacks (infinity, NaN) become null."""
    print(json.dumps(_jsonable(value)), flush=True)


def _jsonable(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, dict):
        return {key: _jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_jsonable(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def table(*headings: str, left: tuple[str, ...] = ("token", "")) -> "Table":
    """An empty table whose columns, but for those in `left`, are numbers."""
    from rich.table import Column, Table

    columns = [Column(name, justify="left" if name in left else "right", overflow="fold") for name in headings]
    return Table(*columns, box=None, pad_edge=False, show_header=any(headings))


def bar(share: float, width: int = 24, stream: TextIO | None = None) -> str:
    """A bar for a share from 0 to 1, in characters that `stream` (stdout) can show."""
    whole, eighths = divmod(round(min(1, max(0, share)) * width * 8), 8)
    if "utf" not in ((stream or sys.stdout).encoding or "").lower():
        return "#" * whole
    return "█" * whole + " ▏▎▍▌▋▊▉"[eighths].strip()


def show(renderable: "RenderableType") -> None:
    """Print a table. Square brackets and colons in it are text, not markup."""
    from rich.console import Console

    width = None if sys.stdout.isatty() else 200
    Console(markup=False, emoji=False, highlight=False, width=width).print(renderable)


@contextmanager
def progress() -> Iterator["Callable[[str, int, int], None]"]:
    """A `report(label, done, total)` that keeps one line up to date on a terminal, and clears it afterwards.

    In a log, each label is written once. It is drawn by hand, since importing rich would delay the first token.
    """
    live, last = sys.stderr.isatty(), ""
    started = time.monotonic()

    def redraw(line: str) -> None:
        nonlocal last
        if line != last:
            print(f"\r{' ' * len(last)}\r{line}", end="", file=sys.stderr, flush=True)
            last = line

    def report(label: str, done: int, total: int) -> None:
        nonlocal last
        if live:
            amount = f"{done / total:4.0%} {bar(done / total, 20, sys.stderr)}" if total else "..."
            redraw(f"{harmless(label)[:48]} {amount}")
        elif label != last and time.monotonic() - started >= QUIET_SECONDS:
            note(f"{label} ...")
            last = label

    try:
        yield report
    finally:
        if live:
            redraw("")
