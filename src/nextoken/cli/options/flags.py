"""How to declare a flag, and to read sizes and NAME=VALUE pairs."""

import json
from typing import Annotated, Any

import typer

from nextoken.errors import OptionError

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
