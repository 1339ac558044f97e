"""OpenAI's Completions API, which continues a text."""

import codecs
from functools import partial

from nextoken.server.conversation import Conversation
from nextoken.server.dialects.fields import limit
from nextoken.server.dialects.openai import OpenAI, entry
from nextoken.server.dialects.openai_fields import TextFields
from nextoken.server.endpoint import Json
from nextoken.server.events import Event, Finish, Start
from nextoken.server.logprobs import Score
from nextoken.text import Tokenizer


class TextCompletions(OpenAI):
    route = "/v1/completions"
    id_prefix, body_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, body: Json, *names: str) -> None:
        super().__init__(body, *names)
        self._logprobs: dict[int, _Logprobs] = {}  # for each choice that has started

    def read(self, body: Json) -> Conversation:
        fields = TextFields.check(body)
        return self._conversation(
            fields,
            prompts=tuple(fields.prompts()),
            echo=fields.echo,
            max_tokens=16 if fields.max_tokens is None else limit(fields.max_tokens),
            logprobs=fields.logprobs,
        )

    def _entry(self, index: int, event: Event, tokenizer: Tokenizer) -> Json | None:
        if isinstance(event, Start):
            self._logprobs[index] = _Logprobs(tokenizer, event.offset)
            return None
        form, scores = self._logprobs[index], event.scores
        if isinstance(event, Finish):
            # Harnesses ask for one token after an echoed prompt and drop the last entry, so an end token needs one too.
            return entry(index, "text", "", form(scores) if scores and self.conversation.echo else None, event.reason)
        return entry(index, "text", event.part, form(scores) if scores else None)

    def _joined(self, index: int, entries: list[Json]) -> Json:
        logprobs = None if self.conversation.logprobs is None else self._logprobs[index]([])
        for one in entries:
            for key, values in (one["logprobs"] or {}).items():
                assert logprobs
                logprobs[key] += values
        return entry(index, "text", "".join(one["text"] for one in entries), logprobs, entries[-1]["finish_reason"])


class _Logprobs:
    """Four lists side by side. It remembers how far into the text it is."""

    def __init__(self, tokenizer: Tokenizer, offset: int) -> None:
        self._tokenizer, self._offset = tokenizer, offset
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")

    def __call__(self, scores: list[Score]) -> Json:
        text = self._tokenizer.token_text
        return {
            "tokens": [text(token) for token, _, _ in scores],
            "token_logprobs": [logprob for _, logprob, _ in scores],
            "top_logprobs": [None if scored.logprob is None else partial(self._top, scored) for scored in scores],
            "text_offset": [self._pass(token) for token, _, _ in scores],
        }

    def _top(self, scored: Score) -> dict[str, float | None]:
        return {self._tokenizer.token_text(id): value for id, value in (*scored.top, (scored.token, scored.logprob))}

    def _pass(self, token: int) -> int:
        start = self._offset
        self._offset += len(self._utf8.decode(self._tokenizer.token_bytes(token)))
        return max(start, 0)
