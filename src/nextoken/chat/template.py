"""Chat templates: the Jinja dialect that checkpoints ship, rendered as transformers renders it."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser

from nextoken.chat.sandbox import Sandbox, budget
from nextoken.errors import NextokenError, OptionError, PromptError

MAX_TEMPLATE_LENGTH = 200_000


def check_template(source: object) -> None:
    """The `chat_template` option must be a template that compiles."""
    if not isinstance(source, str) or not re.search(r"\{[{%]", source):
        raise OptionError(f"chat_template must be the text of a Jinja template, not {source!r:.80}.", "chat_template")
    try:
        _compile(source)
    except PromptError as error:
        raise OptionError(str(error), "chat_template") from None


def render(source: str, variables: Mapping[str, Any]) -> str:
    """The text that a template makes of `messages`, `tools` and its other variables."""
    template = _compile(source)
    with _explained(), budget(variables):
        return template.render(variables)


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except NextokenError:
        raise
    except jinja2.TemplateSyntaxError as error:
        raise PromptError(f"The chat template has a mistake on line {error.lineno}: {error.message}") from None
    except RecursionError:
        raise PromptError("The chat template nests or calls itself too deeply. Use another chat_template.") from None
    except Exception as error:  # a template is a program, and can fail in any way
        raise PromptError(f"The chat template failed on these messages: {error}") from None


@lru_cache(maxsize=16)
def _compile(source: str) -> jinja2.Template:
    if len(source) > MAX_TEMPLATE_LENGTH:
        raise PromptError(f"The chat template has {len(source):,} characters. The limit is {MAX_TEMPLATE_LENGTH:,}.")
    sandbox = Sandbox(
        filters={"tojson": _to_json},
        functions={"raise_exception": _raise_exception, "strftime_now": _strftime_now},
        extensions=[_Generation, loopcontrols],
        trim_blocks=True,
        lstrip_blocks=True,
    )
    with _explained(), budget(source):  # compiling works out constants
        return sandbox.metered(source)


class _Generation(Extension):
    """{% generation %} marks the assistant's words for training, and changes nothing in a prompt."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which no model was trained on."""
    if len(str(separators)) > 32 or (len(indent) if isinstance(indent, str) else indent or 0) > 16:
        raise ValueError("tojson's indent or separators are too long")
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _raise_exception(message: str) -> NoReturn:
    raise PromptError(f"The chat template refuses these messages: {message}")


def _strftime_now(format: str) -> str:
    if len(format) > 256:
        raise ValueError("strftime_now's format is too long")
    return datetime.now().strftime(format)
