"""The options that commands share, declared once.

A command takes a whole group as one parameter, such as `model: ModelOptions`; `groups.py` spreads it into flags.
"""

import json
import os
import re
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from nextoken.cli.reading import read_text
from nextoken.cli.rendering.terminal import progress
from nextoken.errors import NextokenError, OptionError, PromptError

if TYPE_CHECKING:
    from nextoken.model import Model

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]


def option(panel: str, help: str, *names: str, metavar: str | None = None) -> Any:
    return typer.Option(*names, help=help, rich_help_panel=panel, metavar=metavar, show_default=False)


def size_option(panel: str | None, help: str) -> Any:
    """A number of bytes, which may have a unit."""
    return typer.Option(help=help, rich_help_panel=panel, metavar="SIZE", parser=_size, show_default=False)


def _size(text: str) -> int:
    from nextoken.system.memory import byte_count  # not needed for --help

    try:
        return byte_count("It", text)
    except OptionError as error:
        raise typer.BadParameter(str(error)) from None


@dataclass(frozen=True)
class ModelOptions:
    """Which model to load, and how to run it."""

    model: Annotated[
        str,
        option(
            "Model",
            f"A hub id, a folder, a .gguf file or toy (random weights). Default: {DEFAULT_MODEL}.",
            "-m",
            "--model",
            metavar="NAME",
        ),
    ] = DEFAULT_MODEL
    precision: Annotated[str | None, option("Model", "exact (the default), bf16, q8 or q4.", metavar="NAME")] = None
    backend: Annotated[str, option("Model", "auto (the default), cpu, cuda or reference.", metavar="NAME")] = "auto"
    threads: Annotated[int | None, option("Model", "CPU threads. Default: one for each usable core.")] = None
    context: Annotated[int | None, option("Model", "Lower the limit on prompt plus reply, in tokens.")] = None
    cache_bytes: Annotated[int | None, size_option("Model", "Cap the KV and prefix cache, as in 1GB.")] = None
    no_speculate: Annotated[bool, option("Model", "Never draft tokens ahead.", "--no-speculate")] = False
    chat_template: Annotated[
        Path | None, option("Model", "A Jinja file to use as the chat template.", metavar="FILE")
    ] = None

    def keywords(self, **more: Any) -> dict[str, Any]:
        """As `nextoken.load` takes them, after the model's name."""
        options = asdict(self) | more
        del options["model"]
        options["speculate"] = not options.pop("no_speculate")
        options["chat_template"] = self.chat_template and read_text(self.chat_template)
        return options

    def load(self, **more: Any) -> "Model":
        from nextoken.model import load

        with progress() as report:
            return load(self.model, progress=report, **self.keywords(**more))


@dataclass(frozen=True)
class SamplingOptions:
    """How each token is chosen."""

    sample: Annotated[
        bool, option("Choosing", "Draw tokens at random. Any of the next five implies it.", "--sample")
    ] = False
    temperature: Annotated[float | None, option("Choosing", "0 takes the likeliest token. Default: 0.8.")] = None
    top_k: Annotated[int | None, option("Choosing", "Keep this many tokens; 0 keeps all. Default: 50.")] = None
    top_p: Annotated[float | None, option("Choosing", "Keep this much probability. Default: 0.95.")] = None
    min_p: Annotated[float | None, option("Choosing", "Drop tokens under this share of the best. Default: 0.")] = None
    seed: Annotated[int | None, option("Choosing", "Repeat a draw. Default: a fresh seed.")] = None
    repetition_penalty: Annotated[float | None, option("Choosing", "Default: 1.1 for chat models, else 1.")] = None
    presence_penalty: Annotated[float | None, option("Choosing", "Taken off each token already generated.")] = None
    frequency_penalty: Annotated[float | None, option("Choosing", "The same, for each time it was.")] = None
    logit_bias: Annotated[list[str] | None, option("Choosing", "Add to a logit. Repeatable.", metavar="ID=BIAS")] = None

    def keywords(self) -> dict[str, Any]:
        """The options that were given, checked now so that a slip does not wait for the model to load."""
        from nextoken.sampling import Sampling

        given = asdict(self) | {
            "sample": self.sample or None,
            "logit_bias": parse_pairs(self.logit_bias, "logit_bias") or None,
        }
        given = {name: value for name, value in given.items() if value is not None}
        Sampling.resolve(1.0, **given)
        return given


@dataclass(frozen=True)
class StoppingOptions:
    """Where a reply ends."""

    max_tokens: Annotated[int | None, option("Stopping", "The longest reply. Default: 2048.")] = None
    stop: Annotated[
        list[str] | None, option("Stopping", r"End before this text; \n is a line feed. Repeatable.", metavar="TEXT")
    ] = None
    ignore_end: Annotated[bool, option("Stopping", "Go on past end tokens.", "--ignore-end")] = False

    def keywords(self) -> dict[str, Any]:
        escapes = {"n": "\n", "r": "\r", "t": "\t", "\\": "\\"}
        stop = [re.sub(r"\\([nrt\\])", lambda match: escapes[match[1]], text) for text in self.stop or ()]
        return asdict(self) | {"stop": stop}


@dataclass(frozen=True)
class ShapeOptions:
    """The form that a reply must have."""

    json_schema: Annotated[
        Path | None, option("Shape", "Make the reply JSON that fits this schema.", metavar="FILE")
    ] = None
    regex: Annotated[str | None, option("Shape", "Make the whole reply match this.", metavar="PATTERN")] = None

    def keywords(self) -> dict[str, Any]:
        try:
            schema = self.json_schema and json.loads(read_text(self.json_schema))
        except (json.JSONDecodeError, RecursionError) as error:
            raise OptionError(f"{self.json_schema} is not JSON: {error}.", "json_schema") from None
        if self.json_schema and not isinstance(schema, dict):
            raise OptionError(f"{self.json_schema} must hold a JSON schema, which is an object.", "json_schema")
        return {"json_schema": schema, "regex": self.regex}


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

    def prompt(self, model: "Model", text: str) -> str | list[int]:
        """What to hand the model, given the text that `read` returned."""
        return model.chat_prompt(self.messages(text), **self.template_arguments()) if self.chat else text


def parse_pairs(items: list[str] | None, name: str) -> dict[str, Any]:
    """NAME=VALUE items. A value is JSON where it can be, and else text."""
    pairs = {}
    for item in items or ():
        key, equals, value = item.partition("=")
        if not (key and equals):
            raise OptionError(f"{name} takes NAME=VALUE, not {item!r}.", name)
        try:
            pairs[key] = json.loads({"True": "true", "False": "false", "-inf": "-Infinity"}.get(value, value))
        except (ValueError, RecursionError):
            pairs[key] = value
    return pairs


def in_flags(error: NextokenError) -> str:
    """An error's message, with a leading option spelled as its flag: top_k as --top-k."""
    message, name = str(error), getattr(error, "option", None)
    if name and message.startswith(f"{name} "):
        return f"--{name.replace('_', '-')}{message.removeprefix(name)}"
    return message
