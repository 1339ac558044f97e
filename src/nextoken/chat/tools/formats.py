"""Tool-call formats: the ways in which models write a call."""

import json
from dataclasses import dataclass


@dataclass(frozen=True)
class CallFormat:
    """A call is `opener {"name": NAME, "<key>": ARGUMENTS} closer`."""

    opener: str
    key: str
    closer: str

    @property
    def tagged(self) -> bool:
        """Tagged calls may follow text and one another. Otherwise a call is the whole reply, its opener optional."""
        return bool(self.closer)

    def head(self, name: str) -> str:
        return f'{{"name": {json.dumps(name, ensure_ascii=False)}, "{self.key}": '


TAGGED = CallFormat("<tool_call>", "arguments", "</tool_call>")
LLAMA = CallFormat("<|python_tag|>", "parameters", "")
MARKUP = (TAGGED.opener, TAGGED.closer, LLAMA.opener)  # text to a grammar, even where they are special tokens
