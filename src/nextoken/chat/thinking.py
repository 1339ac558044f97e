"""The tags that thinking models put around a thought, and what a chat template does with them."""

import json
from dataclasses import replace

from nextoken.text.thought import LEADS, Thinking

SWITCHES = ("enable_thinking", "thinking")  # the variables by which templates turn it on and off
FIELDS = ("reasoning_content", "reasoning", "thinking")  # the keys under which a message may hold its thought

TAGS = (
    Thinking("<think>", "</think>", answer=("<response>", "</response>")),  # Granite 3.3
    Thinking("<think>", "</think>"),  # Qwen3, SmolLM3, OLMo 3, DeepSeek-R1 and most others
    Thinking("[THINK]", "[/THINK]"),  # Ministral 3
    Thinking("<|channel>thought\n", "<channel|>"),  # Gemma 4
    Thinking("<seed:think>", "</seed:think>"),  # Seed-OSS
)


def thought_tags(template: str) -> Thinking | None:
    """Those that a template mentions. Without any, its model does not think."""
    mentioned = (tags for tags in TAGS if tags.opener in template or tags.closer in template)
    return next((tags for tags in mentioned if "".join(tags.answer or ()) in template), None)


def after_prompt(tags: Thinking | None, prompt: str) -> Thinking | None:
    """Where a reply to this prompt starts. None if it can hold no thought."""
    end = prompt.rstrip()
    if tags is None or end.endswith(tags.closer):
        return None
    return replace(tags, stage="opened") if end.endswith(tags.opener.rstrip()) else tags


def opening(tags: Thinking) -> str:
    """What is still to be written before a thought's first word."""
    return tags.opener.rstrip() + "\n" if tags.stage == "unopened" else ""


def written(tags: Thinking, thought: str) -> str:
    """A whole thought, up to where the answer starts."""
    return f"{opening(tags)}{thought}\n{tags.closer}\n"


def start_rule(thinking: Thinking | None) -> str:
    """The start of a Lark grammar that leaves the thought free, and holds what follows it to the rule `reply`."""
    if thinking is None:
        return "start: reply"
    # A lazy rule wins as soon as it matches, so no rule of the answer sees into the thought.
    openers = " | ".join(json.dumps(lead + thinking.opener) for lead in LEADS)
    return "\n".join(
        [
            "start: (opened thought BREAK?)? reply" if thinking.stage == "unopened" else "start: thought BREAK? reply",
            f"opened[lazy]: {openers}",
            f"thought[lazy]: /(?s:.*)/ {json.dumps(thinking.closer)}",
            r"BREAK: /\n{1,2}/",
        ]
    )
