"""What a chat template does with tools, calls, results and thoughts, found by rendering samples."""

import re
from functools import cached_property, lru_cache
from typing import Any

from nextoken.chat.template import render
from nextoken.chat.thinking import FIELDS, SWITCHES, thought_tags
from nextoken.chat.tools.formats import FORMATS, SAMPLE_ID, CallFormat
from nextoken.errors import PromptError
from nextoken.text import Tokenizer

_VALUE = "sample value"
_PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}, "required": ["x"]}
_TOOL = {"type": "function", "function": {"name": "sample", "description": "sample", "parameters": _PARAMETERS}}
_CALL: dict[str, Any] = {
    "id": SAMPLE_ID,
    "type": "function",
    "function": {"name": "sample", "arguments": {"x": _VALUE}},
}
_ASKED = {"role": "user", "content": "hello"}
_CALLED = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_RESULT = {"role": "tool", "content": "done", "tool_call_id": SAMPLE_ID, "name": "sample"}


class Traits:
    """Each is worked out when it is first needed."""

    def __init__(self, template: str, special_tokens: tuple[tuple[str, str], ...]) -> None:
        self.template, self._special_tokens = template, dict(special_tokens)
        self.tags = thought_tags(template)

    @cached_property
    def tools_variable(self) -> str | None:
        """The one from which it reads the tools."""
        without = self._sample([_ASKED], tools=None)
        names = ("tools", "xml_tools", "available_tools")
        return next(
            (name for name in names if self._sample([_ASKED], **{"tools": None, name: [_TOOL]}) != without), None
        )

    @cached_property
    def format(self) -> CallFormat | None:
        """The one that a sample call comes out in or, if the template drops calls, the one that it hints at."""
        called = _squeezed(self._sample([_ASKED, _CALLED], add_generation_prompt=False))
        if _squeezed(_VALUE) not in called:
            return next((each for each in FORMATS if each.hint and each.hint in self.template), None)
        return next((each for each in FORMATS if _squeezed(each.sample(_CALL["function"])) in called), None)

    @cached_property
    def bare_results(self) -> bool:
        """It shows a tool's result just as it would the user's words, so the model cannot tell them apart."""
        result = self._sample([_ASKED, _CALLED, _RESULT])
        return bool(result) and result == self._sample([_ASKED, _CALLED, _RESULT | {"role": "user"}])

    @cached_property
    def thought_field(self) -> str | None:
        """The key of a message under which it finds a thought."""
        return next((key for key in FIELDS if self._shows_thought(key)), None)

    @cached_property
    def always_thinks(self) -> bool:
        """Its model opens a thought, and it has no switch for that."""
        on, off = (self._sample([_ASKED], tools=None, **dict.fromkeys(SWITCHES, value)) for value in (True, False))
        return self.tags is not None and self.tags.opener in self.template and on == off

    def _shows_thought(self, key: str) -> bool:
        turns = [_ASKED, _CALLED | {key: "sample thought"}, _RESULT]
        return "sample thought" in self._sample(turns, **dict.fromkeys(SWITCHES, True))

    def _sample(self, messages: list[Any], **variables: Any) -> str:
        """Empty if the template refuses."""
        given = {"messages": messages, "tools": [_TOOL], "documents": None, "add_generation_prompt": True}
        try:
            return render(self.template, self._special_tokens | given | variables)
        except PromptError:
            return ""


def traits_of(tokenizer: Tokenizer, with_tools: bool) -> Traits:
    template = tokenizer.template(with_tools)
    if template is None:
        raise PromptError(
            "This model has no chat template, so it cannot chat. Use generate to continue a text, "
            "or give a template with chat_template (--chat-template FILE)."
        )
    return _traits(template, tuple(tokenizer.special_tokens.items()))


_traits = lru_cache(maxsize=16)(Traits)


def _squeezed(text: str) -> str:
    """Without the white space and the choice of quotes in which templates of one format differ."""
    return re.sub(r"\s", "", text).replace("'", '"')
