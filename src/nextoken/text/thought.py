"""The reasoning parser: parts the thought that may open a reply from the answer after it, as the text arrives."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

LEADS = ("", " ", "\n")  # what a model may write before it opens a thought


@dataclass(frozen=True)
class Thinking:
    """The tags around a thought, and how far the prompt has gone into it."""

    opener: str
    closer: str
    stage: Literal["unopened", "opened", "begun"] = "unopened"
    answer: tuple[str, str] | None = None  # tags that may be around the answer in its turn


def safe_length(text: str, tag: str) -> int:
    """How much of a text lies before `tag`, or before what may yet become it. White space there goes with the tag."""
    if (end := text.find(tag)) < 0:
        starts = range(max(len(text) - len(tag) + 1, 0), len(text))
        end = next((start for start in starts if tag.startswith(text[start:])), len(text))
    return len(text[:end].rstrip())


class ThoughtParser:
    """Neither the tags nor the white space that sets them off is in the thought or the answer."""

    def __init__(self, thinking: Thinking) -> None:
        self._thinking, self._held = thinking, ""
        self._stage: str = thinking.stage  # then "closed", and last "answer" or "wrapped"

    @property
    def inside(self) -> bool:
        return self._stage in ("opened", "begun")

    def push(self, text: str, final: bool = False) -> tuple[str, str]:
        """More of the answer, and more of the thought. With `final`, nothing is held back."""
        text, thought, self._held = self._held + text, "", ""
        if self._stage == "unopened":
            text = self._past([lead + self._thinking.opener for lead in LEADS], text, final, "opened")
        if self._stage == "opened" and (text := text.lstrip()):
            self._stage = "begun"
        if self._stage == "begun":
            thought, text = self._before(self._thinking.closer, text, final, "closed")
        if self._stage == "closed":
            text = self._past_repeats(self._thinking.closer, text, final)
        if self._stage == "closed" and text:
            text = self._past(self._thinking.answer[:1] if self._thinking.answer else (), text, final, "wrapped")
        if self._stage == "wrapped" and self._thinking.answer:
            text = "".join(self._before(self._thinking.answer[1], text, final, "answer"))
        return text, thought

    def _past(self, tags: Sequence[str], text: str, final: bool, stage: str) -> str:
        """The text after an opening tag, which starts `stage`. Without one, all the rest is the answer."""
        if tag := next(filter(text.startswith, tags), None):
            self._stage = stage
            return text.removeprefix(tag)
        if not final and any(tag.startswith(text) for tag in tags):
            self._held = text
            return ""
        self._stage = "answer"
        return text

    def _past_repeats(self, tag: str, text: str, final: bool) -> str:
        """SmolLM3 closes its thought twice after a tool's result."""
        while (text := text.lstrip("\n")).startswith(tag):
            text = text.removeprefix(tag)
        if not final and tag.startswith(text):
            self._held = text
            return ""
        return text

    def _before(self, tag: str, text: str, final: bool, stage: str) -> tuple[str, str]:
        """The text before a closing tag, and that after it, which starts `stage`."""
        before, closed, after = text.partition(tag)
        if closed:
            self._stage = stage
            return before.rstrip(), after
        safe = len(text) if final else safe_length(text, tag)
        self._held = text[safe:]
        return text[:safe], ""
