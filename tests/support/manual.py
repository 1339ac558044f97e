"""The manual's pages, and the fenced blocks in them."""

import re
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]

_FENCE = re.compile(
    r"^(?:<!-- (?:not run: (?P<excuse>\S[^\n]*)|file: (?P<file>\S+)) -->\n)?```(?P<language>\w*)\n(?P<code>.*?)^```$"
    r"(?:\n\n```text\n(?P<output>.*?)^```$)?",
    re.MULTILINE | re.DOTALL,
)


class Block(NamedTuple):
    line: int  # of the opening fence
    language: str
    code: str
    output: str | None  # a `text` block right after it
    excuse: str | None  # from <!-- not run: REASON -->
    file: str | None  # from <!-- file: NAME -->


def name_of(path):
    return path.relative_to(ROOT).as_posix()


def blocks_of(page):
    text = page.read_text("utf-8")
    return [Block(text.count("\n", 0, match.start("code")), **match.groupdict()) for match in _FENCE.finditer(text)]


def prose_of(page):
    return _FENCE.sub("", page.read_text("utf-8"))
