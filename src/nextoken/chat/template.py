"""Chat templates: the Jinja dialect that checkpoints ship, rendered as transformers renders it."""

import json
from collections.abc import Mapping
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser

from nextoken.chat.sandbox import Sandbox, budget
from nextoken.errors import NextokenError, PromptError

MAX_TEMPLATE_LENGTH = 200_000


def render(source: str, variables: Mapping[str, Any]) -> str:
    """The text that a template makes of `messages`, `tools` and its other variables."""
    text = _render(source, variables)
    if variables.get("tools") and text == _render_without_tools(source, variables):
        raise PromptError(
            "This model's chat template does not use tools, so the model would never see them. "
            "Leave tools out, or use a model or a chat_template that supports them."
        )
    return text


def _render_without_tools(source: str, variables: Mapping[str, Any]) -> str | None:
    try:
        return _render(source, {**variables, "tools": None})
    except PromptError:  # it cannot do without them
        return None


def _render(source: str, variables: Mapping[str, Any]) -> str:
    if len(source) > MAX_TEMPLATE_LENGTH:
        raise PromptError(f"The chat template has {len(source):,} characters. The limit is {MAX_TEMPLATE_LENGTH:,}.")
    try:
        with budget(source):  # compiling works out constants
            template = _compile(source)
        with budget(variables):
            return template.render(variables)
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
    sandbox = Sandbox(
        filters={"tojson": _to_json},
        functions={"raise_exception": _raise_exception, "strftime_now": _strftime_now},
        extensions=[_Generation, loopcontrols],
        trim_blocks=True,
        lstrip_blocks=True,
    )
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
