"""JSON schemas and regular expressions, as rules of a Lark grammar."""

import json
from collections.abc import Mapping
from typing import Any

import llguidance

from nextoken.chat.messages import plain
from nextoken.errors import OptionError
from nextoken.text.tokenizer import check_text

MAX_SCHEMA_LENGTH = 200_000
MAX_REGEX_LENGTH = 20_000


def schema_text(schema: Any, option: str) -> str:
    """A schema, or a pydantic model's, as one line of JSON."""
    if hasattr(schema, "model_json_schema"):
        schema = schema.model_json_schema()
    if not isinstance(schema, Mapping):
        raise OptionError(f"{option} must be a JSON schema, as a dict, not {type(schema).__name__}.", option)
    text = json.dumps(plain(schema, option), ensure_ascii=False)
    if len(text) > MAX_SCHEMA_LENGTH:
        raise OptionError(f"{option} has {len(text):,} characters. The limit is {MAX_SCHEMA_LENGTH:,}.", option)
    return text


def json_rule(schema: Any, option: str) -> str:
    """A schema as the body of a Lark rule. The worker translates its `%schema` line, under its budget."""
    return f"%lark {{\n%schema {schema_text(schema, option)}\n}}"


def regex_rule(regex: Any) -> str:
    if len(check_text(regex, "regex")) > MAX_REGEX_LENGTH:
        raise OptionError(f"regex has {len(regex):,} characters. The limit is {MAX_REGEX_LENGTH:,}.", "regex")
    return f"/{llguidance.regex_to_lark(regex)}/" if regex else '""'
