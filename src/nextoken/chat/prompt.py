"""Messages to token ids, through the chat template. Every way of chatting takes this one path."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import takewhile
from operator import eq
from typing import Any

from nextoken.chat.detection import Traits, traits_of
from nextoken.chat.history import Messages, fit, repaired
from nextoken.chat.messages import check_messages, check_tools, plain
from nextoken.chat.template import render
from nextoken.chat.thinking import SWITCHES, after_prompt, opening, written
from nextoken.errors import NextokenError, OptionError, PromptError
from nextoken.text import Tokenizer
from nextoken.text.thought import Thinking

_CUT = "4860273915706"  # follows a final message's text, to show where the template has put its end
_SYSTEM = "You are a helpful assistant with some tools."


@dataclass(frozen=True)
class ChatPrompt:
    """A conversation's ids, up to where the assistant's reply starts."""

    ids: list[int]
    thinking: Thinking | None  # None: the reply holds no thought
    continues: bool  # the reply goes on with a text that the last message began


def encode_chat(
    tokenizer: Tokenizer,
    messages: Any,
    tools: Any = None,
    tool_choice: Any = None,
    template_arguments: Mapping[str, Any] | None = None,
    thinking: bool | None = None,
    continue_final_message: bool = False,
) -> ChatPrompt:
    arguments = _arguments(template_arguments)
    definitions = [{"type": "function", "function": tool.get("function", tool)} for tool in check_tools(tools) or ()]
    shown = definitions if definitions and tool_choice != "none" else None
    traits = traits_of(tokenizer, with_tools=bool(shown))
    turns, begun, mid_answer = check_messages(messages), "", False
    if arguments.pop("continue_final_message", False) or continue_final_message:
        turns, begun, mid_answer = _to_continue(turns, traits.tags)
        arguments["add_generation_prompt"] = not mid_answer
        thinking = True if begun and thinking is None else thinking
    if thinking is not None:
        arguments |= dict.fromkeys(SWITCHES, thinking)
    defaults = {"add_generation_prompt": True, "documents": None, **tokenizer.special_tokens}

    def rendered(values: dict[str, Any], turns: Messages) -> str:
        return render(traits.template, defaults | _with_tools(values | {"messages": turns}, traits))

    given = arguments | {"messages": turns, "tools": shown}
    repairs = fit(turns, lambda turns: rendered(given, turns), traits, thinking)
    stages: list[Thinking | None] = []

    def prompt(values: tuple[dict[str, Any], str]) -> str:
        """The messages' own text has been made literal by now, so only the tags that are added here become tokens."""
        variables, thought = values
        text = rendered(variables, repaired(variables["messages"], repairs))
        text, stage = (text.rpartition(_CUT)[0], None) if mid_answer else _ending(text, traits, thinking, thought)
        stages.append(stage)
        return text

    ids = tokenizer.encode_rendered(traits.template, [given, begun], prompt)
    return ChatPrompt(ids, stages[0], mid_answer or bool(begun))


def turn_end(tokenizer: Tokenizer) -> tuple[int, ...]:
    """The first tokens that the chat template writes after a reply. They need not include an end token."""
    question = {"role": "user", "content": "Why?"}
    chats = ([question, {"role": "assistant", "content": reply}, question] for reply in ("yes", "no"))
    try:
        first, second = (encode_chat(tokenizer, chat).ids for chat in chats)
    except NextokenError:  # the template takes no such conversation
        return ()
    alike = sum(1 for _ in takewhile(bool, map(eq, reversed(first), reversed(second))))
    return tuple(first[len(first) - alike :][:3])


def _arguments(given: Mapping[str, Any] | None) -> dict[str, Any]:
    given = given or {}
    if not isinstance(given, Mapping) or given.keys() & {"messages", "tools", "self"}:
        reason = "template_arguments must map names other than messages and tools to values."
        raise OptionError(reason, "template_arguments")
    return dict(plain(given, "A template argument"))


def _to_continue(turns: Messages, tags: Thinking | None) -> tuple[Messages, str, bool]:
    """The turns to render, as much as there is of an unfinished thought, and whether the answer has begun."""
    *earlier, last = turns
    if last["role"] != "assistant" or "tool_calls" in last or not earlier:
        reason = "continue_final_message needs the last message to be the assistant's reply, without tool_calls."
        raise OptionError(reason, "continue_final_message")
    text = last["content"]
    if tags and text.lstrip().startswith(tags.opener) and tags.closer not in text:
        return earlier, text.partition(tags.opener)[2].lstrip(), False
    if not text:
        return earlier, last.get("reasoning_content", ""), False
    return [*earlier, last | {"content": text + _CUT}], "", True


def _ending(text: str, traits: Traits, thinking: bool | None, begun: str) -> tuple[str, Thinking | None]:
    """A rendered prompt with the start of a thought, or with an empty one if the template cannot turn thinking off."""
    stage = after_prompt(traits.tags, text)
    if stage is None and begun:
        reason = "The last message is an unfinished thought, but this model does not think, or thinking is off."
        raise OptionError(f"{reason} Remove that message.", "continue_final_message")
    if stage is None:
        return text, None
    if thinking is False and (stage.stage == "opened" or traits.always_thinks):
        return text + written(stage, begun), None
    return (text + opening(stage) + begun, replace(stage, stage="begun")) if begun else (text, stage)


def _with_tools(variables: dict[str, Any], traits: Traits) -> dict[str, Any]:
    """The tools go where the template looks for them, which for some is the system message."""
    tools, turns = variables["tools"], variables["messages"]
    if not tools:
        return variables
    if traits.tools_variable:
        return variables | {traits.tools_variable: tools}
    if not (traits.format and traits.format.listing):
        raise PromptError(
            "This model's chat template does not use tools, so the model would never see them. "
            "Leave tools out, or use a model or a chat_template that supports them."
        )
    first, *rest = turns if turns[0]["role"] == "system" else [{"role": "system", "content": _SYSTEM}, *turns]
    return variables | {"messages": [first | {traits.format.listing: json.dumps(tools, ensure_ascii=False)}, *rest]}
