"""The streaming detokenizer: a reply's text token by token, in whole characters, and nothing of a stop string."""

import codecs
from bisect import bisect_left
from collections.abc import Sequence

from nextoken.errors import OptionError
from nextoken.text.thought import Thinking, ThoughtParser
from nextoken.text.tokenizer import Tokenizer

MAX_STOPS = 64
MAX_STOP_LENGTH = 1024

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


def check_stops(stop: str | Sequence[str] | None) -> tuple[str, ...]:
    """The `stop` option as a tuple of strings."""
    stops = () if stop is None else tuple(stop) if isinstance(stop, list | tuple | set) else (stop,)
    if len(stops) > MAX_STOPS:
        raise OptionError(f"stop has {len(stops)} strings. The limit is {MAX_STOPS}.", "stop")
    for text in stops:
        if not isinstance(text, str) or not text:
            raise OptionError(f"stop takes text that is not empty, or a list of such texts, not {text!r}.", "stop")
        if len(text) > MAX_STOP_LENGTH:
            raise OptionError(f"A stop string has {len(text)} characters. The limit is {MAX_STOP_LENGTH}.", "stop")
    return tuple(map(str, stops))


class TextStream:
    """Turns generated tokens into pieces of text that never need taking back.

    With `continues`, the text joins the prompt exactly. Without it, the text stands alone, as a chat reply does, and
    lacks the space that some tokenizers put before a first word. With `thinking`, a thought is kept apart from the
    text, and stop strings count only after it.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt_ids: Sequence[int],
        stop: Sequence[str] = (),
        continues: bool = True,
        thinking: Thinking | None = None,
    ) -> None:
        self.stopped: str | None = None  # the stop string that has ended the text
        self.reasoning_tokens = self._pushed = 0
        self._thought = thinking and ThoughtParser(thinking)
        self._tokenizer = tokenizer
        self._stops = sorted(check_stops(stop))
        self._held = ""  # the start of what may become a stop string
        self._utf8 = _Utf8Decoder("replace")  # holds the bytes of an unfinished character
        tail = list(prompt_ids[-3:])
        self._opening = not continues or tail in ([], [tokenizer.start_id])
        if not self._opening:  # a prompt given as ids may end inside a character
            self._utf8.decode(b"".join(map(tokenizer.token_bytes, tail)))

    def push(self, token: int) -> tuple[str, str]:
        """The text and the thought that this token makes safe to show. They may be empty."""
        if self.stopped:
            return "", ""
        data = self._tokenizer.token_bytes(token, first=self._opening)
        self._opening = False
        text, thought = self._utf8.decode(data), ""
        if self._thought:
            inside = self._thought.inside
            text, thought = self._thought.push(text)
            self._pushed += 1
            if inside or thought or self._thought.inside:
                self.reasoning_tokens = self._pushed
        return self._release(text) if self._stops else text, thought

    def finish(self) -> tuple[str, str]:
        """What was still held back when the reply ended. An unfinished character becomes U+FFFD."""
        if self.stopped:
            return "", ""
        text, thought = self._utf8.decode(b"", final=True), ""
        if self._thought:
            text, thought = self._thought.push(text, final=True)
        text = self._release(text)
        text, self._held = text + self._held, ""
        return text, thought

    def _release(self, piece: str) -> str:
        text = self._held + piece
        # The stop string that is complete first wins, so the result does not depend on where tokens happen to end.
        found = [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]
        if found:
            end, start = min(found)
            self.stopped, self._held = text[start:end], ""
            return text[:start]
        safe = next((start for start in range(len(text)) if self._opens_stop(text[start:])), len(text))
        self._held = text[safe:]
        return text[:safe]

    def _opens_stop(self, text: str) -> bool:
        place = bisect_left(self._stops, text)
        return place < len(self._stops) and self._stops[place].startswith(text)
