"""The options that give a command its text, and put it through the chat template."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from nextoken.cli.options.flags import option, parse_pairs
from nextoken.cli.options.reading import read_text
from nextoken.errors import OptionError, PromptError
from nextoken.model import Model

Message = dict[str, Any]


@dataclass(frozen=True)
class MessageOptions:
    """A text, and what goes with it through the chat template."""

    text: Annotated[str | None, typer.Argument(help="The text, or - for standard input.", show_default=False)] = None
    file: Annotated[Path | None, option("Text", "Read the text from a UTF-8 file.", "-f", "--file", metavar="FILE")] = (
        None
    )
    system: Annotated[str | None, option("Text", "A system message for the chat template.", metavar="TEXT")] = None
    template_arg: Annotated[
        list[str] | None,
        option("Text", "A variable of the chat template. Repeatable.", metavar="NAME=VALUE"),
    ] = None
    thinking: Annotated[
        bool | None, option("Text", "Think before answering. Default: as the model does.", "--thinking/--no-thinking")
    ] = None
    prefill: Annotated[str | None, option("Text", "Start the answer with this text.", metavar="TEXT")] = None

    def read(self) -> str:
        """The text. Call this before loading a model, so that a wrong path fails at once."""
        if self.text is not None and self.file is not None:
            raise PromptError("There is both a text and --file. Give one of them.")
        if self.text not in (None, "-"):
            return self.text
        asked = self.text is not None or self.file is not None
        text = read_text(self.file) if asked or not os.isatty(0) else ""
        if not (text or asked):
            raise PromptError("There is no text. Give it as an argument, with --file, or on standard input.")
        return text.removesuffix("\n")  # editors and echo add it, and it would change the next token

    def messages(self, text: str, earlier: Sequence[Message] = ()) -> list[Message]:
        """The system message, if there is one, the earlier turns, the user's text, and any start of the answer."""
        system = [] if self.system is None else [{"role": "system", "content": self.system}]
        prefill = [{"role": "assistant", "content": self.prefill}] if self.prefill else []
        return [*system, *earlier, {"role": "user", "content": text}, *prefill]

    def keywords(self) -> dict[str, Any]:
        """For `chat` and `chat_prompt`."""
        return {"thinking": self.thinking, "continue_final_message": bool(self.prefill)}

    def template_arguments(self) -> dict[str, Any]:
        arguments = parse_pairs(self.template_arg, "template_arg")
        for name in arguments.keys() & {"messages", "self"}:
            raise OptionError(f"template_arg cannot set {name}. Give the message as the text.", "template_arg")
        return arguments


@dataclass(frozen=True)
class TextOptions(MessageOptions):
    """A prompt: a raw text, or with --chat, a user's message."""

    chat: Annotated[bool, option("Text", "Put the text through the chat template.", "--chat")] = False

    def __post_init__(self) -> None:
        if not self.chat and (
            self.system is not None or self.template_arg or self.thinking is not None or self.prefill
        ):
            raise OptionError(
                "--system, --template-arg, --thinking and --prefill are for the chat template. Add --chat."
            )

    def prompt(self, model: Model, text: str) -> str | list[int]:
        """What to hand the model, given the text that `read` returned."""
        if not self.chat:
            return text
        return model.chat_prompt(self.messages(text), **self.keywords() | self.template_arguments())
