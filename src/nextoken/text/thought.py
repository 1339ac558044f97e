"""The reasoning parser: parts the thought that may open a reply from the answer after it, as the text arrives."""

from dataclasses import dataclass
from typing import Literal

LEADS = ("", " ", "\n")  # what a model may write before it opens a thought


@dataclass(frozen=True)
class Thinking:
    """The tags around a thought, and how far the prompt has gone into it."""

    opener: str
    closer: str
    stage: Literal["unopened", "opened", "begun"] = "unopened"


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
        self._stage: str = thinking.stage  # then "closed", and last "answer"

    @property
    def inside(self) -> bool:
        return self._stage in ("opened", "begun")

    def push(self, text: str, final: bool = False) -> tuple[str, str]:
        """More of the answer, and more of the thought. With `final`, nothing is held back."""
        text, thought, self._held = self._held + text, "", ""
        if self._stage == "unopened":
            openers = [lead + self._thinking.opener for lead in LEADS]
            if opener := next(filter(text.startswith, openers), None):
                self._stage, text = "opened", text.removeprefix(opener)
            elif not final and any(opener.startswith(text) for opener in openers):
                self._held, text = text, ""
            else:
                self._stage = "answer"
        if self._stage == "opened" and (text := text.lstrip()):
            self._stage = "begun"
        if self._stage == "begun":
            thought, closed, answer = text.partition(self._thinking.closer)
            if closed:
                self._stage, thought = "closed", thought.rstrip()
            elif not final:
                safe = safe_length(text, self._thinking.closer)
                thought, self._held = text[:safe], text[safe:]
            text = answer
        if self._stage == "closed" and (text := text.lstrip("\n")):
            self._stage = "answer"
        return text, thought
