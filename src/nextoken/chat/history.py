"""Fits a conversation to a chat template, so that every message reaches the prompt.

Templates drop or refuse much that clients send: a second system message, past tool calls, two user turns in a row. So
each text and call gets a label, and a trial rendering shows which labels come out. If some do not, the conversation is
rewritten, with as few of the repairs here as it takes.
"""

import re
from collections.abc import Callable, Sequence
from hashlib import blake2b
from typing import Any

from nextoken.chat.detection import Traits
from nextoken.chat.thinking import written
from nextoken.chat.tools.formats import HERMES
from nextoken.errors import PromptError

Messages = list[dict[str, Any]]
Repair = Callable[[Messages], Messages]

_LABEL = "7305918264"  # digits, which no filter changes


def fit(messages: Messages, render: Callable[[Messages], str], traits: Traits, thinking: bool | None) -> list[Repair]:
    """The repairs with which `render` shows all of the messages."""
    always = [thoughts_in_place(traits, thinking)]
    if any(message["role"] == "tool" for message in messages) and traits.bare_results:
        always.append(results_as_text)
    labelled, places = _labelled(messages)
    labelled = repaired(labelled, always)

    def fault(repairs: Sequence[Repair]) -> PromptError | None:
        try:
            return _loss(render(repaired(labelled, repairs)), places, messages)
        except PromptError as error:
            return error

    if not (first := fault([])):
        return always
    repairs: list[Repair] = []
    for repair in (one_system, system_as_user, short_ids, calls_as_text(traits), all_as_text(traits), alternating):
        before = repaired(labelled, repairs)
        if repair(before) == before:
            continue
        repairs.append(repair)
        if not fault(repairs):
            for spare in reversed(repairs[:-1]):
                if not fault(fewer := [other for other in repairs if other is not spare]):
                    repairs = fewer
            return always + repairs
    raise first


def repaired(messages: Messages, repairs: Sequence[Repair]) -> Messages:
    for repair in repairs:
        messages = repair(messages)
    return messages


def _labelled(messages: Messages) -> tuple[Messages, list[int]]:
    """A copy with a label in each text and call, and the message that each label is in."""
    places: list[int] = []

    def label(place: int) -> str:
        places.append(place)
        return f"{_LABEL}{len(places) - 1:07}"

    def call(given: dict[str, Any], place: int) -> dict[str, Any]:
        return given | {"function": given["function"] | {"arguments": {"label": label(place)}}}

    copy = [dict(message) for message in messages]
    for place, message in enumerate(copy):
        if message["content"]:
            message["content"] += label(place)
        if "tool_calls" in message:
            message["tool_calls"] = [call(given, place) for given in message["tool_calls"]]
    return copy, places


def _loss(prompt: str, places: list[int], messages: Messages) -> PromptError | None:
    """A message that is missing, or a turn of the assistant's that comes after the results of its own calls."""
    found = {int(match[1]): match.start() for match in re.finditer(rf"{_LABEL}(\d{{7}})", prompt)}
    for number, place in enumerate(places):
        if number not in found:
            return PromptError(
                f"The chat template leaves out messages[{place}], whose role is {messages[place]['role']}, so the "
                "model would never see it. Remove that message, or use another chat_template."
            )
    turn = 0  # where the last label of the assistant's latest turn is
    for number, place in enumerate(places):
        if messages[place]["role"] == "assistant":
            turn = max(turn, found[number])
        elif messages[place]["role"] == "tool" and found[number] < turn:
            return PromptError(f"The chat template puts messages[{place}] out of order. Use another chat_template.")
    return None


def thoughts_in_place(traits: Traits, thinking: bool | None) -> Repair:
    """Each thought goes where the template reads it, which may then prune it.

    If it reads none, only a last message keeps its thought, before its answer. Shown its earlier thoughts, SmolLM3
    repeats its tool calls in place of answering.
    """

    def change(message: dict[str, Any], last: bool) -> dict[str, Any]:
        if thought := message.get("reasoning_content"):
            if traits.thought_field:
                return message | {traits.thought_field: thought}
            if last and traits.tags and thinking is not False:
                return message | {"content": written(traits.tags, thought) + message["content"]}
        return message

    return lambda messages: [change(message, message is messages[-1]) for message in messages]


def one_system(messages: Messages) -> Messages:
    """Every system message joins the first, at the start."""
    system = [message for message in messages if message["role"] == "system"]
    return _merged(system, "\n\n") + [message for message in messages if message["role"] != "system"]


def short_ids(messages: Messages) -> Messages:
    """Mistral's templates insist on call ids of nine letters and digits."""

    def short(holder: dict[str, Any], key: str) -> dict[str, Any]:
        return holder | {key: blake2b(str(holder.get(key)).encode()).hexdigest()[:9]}

    def change(message: dict[str, Any]) -> dict[str, Any]:
        if "tool_calls" in message:
            return message | {"tool_calls": [short(call, "id") for call in message["tool_calls"]]}
        return short(message, "tool_call_id") if message["role"] == "tool" else message

    return list(map(change, messages))


def calls_as_text(traits: Traits) -> Repair:
    """Calls go into their message's text, as the model would have written them."""

    def change(message: dict[str, Any]) -> dict[str, Any]:
        message = dict(message)
        if calls := message.pop("tool_calls", None):
            gap = "\n" if message["content"][-1:].strip() else ""
            message["content"] += gap + (traits.format or HERMES).write([call["function"] for call in calls])
        return message

    return lambda messages: list(map(change, messages))


def results_as_text(messages: Messages) -> Messages:
    """Each run of tool results becomes a user's turn, with every result in tags."""
    tagged = [
        message | {"content": f"<tool_response>\n{message['content']}\n</tool_response>"}
        if message["role"] == "tool"
        else message
        for message in messages
    ]
    return _as_user(_merged(tagged, "\n", ("tool",)), "tool")


def all_as_text(traits: Traits) -> Repair:
    """Calls too, since a template that writes them may expect their results to follow."""
    return lambda messages: results_as_text(calls_as_text(traits)(messages))


def system_as_user(messages: Messages) -> Messages:
    """The system messages open the user's first turn."""
    messages = one_system(messages)
    if messages[0]["role"] != "system":
        return messages
    return _merged(_as_user(messages[:2], "system"), "\n\n", ("user",)) + messages[2:]


def alternating(messages: Messages) -> Messages:
    """Turns with nothing in them go, and neighbours with one role join."""
    said = [
        message
        for message in messages
        if message["role"] != "assistant" or message["content"] or "tool_calls" in message
    ]
    return _merged(said, "\n\n", ("user", "assistant"))


def _as_user(messages: Messages, role: str) -> Messages:
    return [{"role": "user", "content": one["content"]} if one["role"] == role else one for one in messages]


def _merged(messages: Messages, gap: str, roles: tuple[str, ...] = ("system",)) -> Messages:
    runs: list[Messages] = []
    for message in messages:
        last = runs[-1][-1] if runs else None
        if last and last["role"] == message["role"] in roles and "tool_calls" not in last:
            runs[-1].append(message)
        else:
            runs.append([message])
    return [
        {key: value for one in run for key, value in one.items()}
        | {"content": gap.join(one["content"] for one in run if one["content"])}
        for run in runs
    ]
