"""The options that give a command its text, and put it through the chat template."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from nextoken.cli.options.flags import option, parse_pairs
from nextoken.cli.options.reading import read_text
from nextoken.errors import OptionError, PromptError
from nextoken.model import Model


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
        option("Text", "A template variable, such as enable_thinking=false. Repeatable.", metavar="NAME=VALUE"),
    ] = None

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

    def messages(self, *texts: str) -> list[dict[str, str]]:
        """The system message, if there is one, and then the user's and the assistant's texts in turn."""
        system = [] if self.system is None else [{"role": "system", "content": self.system}]
        return system + [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(texts)]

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
        if not self.chat and (self.system is not None or self.template_arg):
            raise OptionError("--system and --template-arg are for the chat template. Add --chat.")

    def prompt(self, model: Model, text: str) -> str | list[int]:
        """What to hand the model, given the text that `read` returned."""
        return model.chat_prompt(self.messages(text), **self.template_arguments()) if self.chat else text
