"""The options that say where a reply ends, and what form it has."""

import json
import re
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from nextoken.cli.options.flags import option
from nextoken.cli.options.reading import read_text
from nextoken.errors import OptionError

MaxTokens = Annotated[int, typer.Option(min=1, help="The longest reply.")]  # for a probe, which has its own default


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
        Path | None, option("Structured output", "Make the reply JSON that fits this schema.", metavar="FILE")
    ] = None
    regex: Annotated[str | None, option("Structured output", "Make the whole reply match this.", metavar="PATTERN")] = (
        None
    )

    def keywords(self) -> dict[str, Any]:
        try:
            schema = self.json_schema and json.loads(read_text(self.json_schema))
        except (json.JSONDecodeError, RecursionError) as error:
            raise OptionError(f"{self.json_schema} is not JSON: {error}.", "json_schema") from None
        if self.json_schema and not isinstance(schema, dict):
            raise OptionError(f"{self.json_schema} must hold a JSON schema, which is an object.", "json_schema")
        return {"json_schema": schema, "regex": self.regex}
