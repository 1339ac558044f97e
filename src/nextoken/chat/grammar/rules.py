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

# One line, spaced as `json.dumps` does. Left free, a small model can write white space until it runs out of tokens.
LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def json_rule(schema: Any, option: str, lenient: bool = False) -> str:
    """A schema as the body of a Lark rule. With `lenient`, keywords that cannot be enforced are passed over."""
    if hasattr(schema, "model_json_schema"):
        schema = schema.model_json_schema()
    if not isinstance(schema, Mapping):
        raise OptionError(f"{option} must be a JSON schema, as a dict, not {type(schema).__name__}.", option)
    text = json.dumps(plain(schema, option) | {"x-guidance": LAYOUT | {"lenient": lenient}}, ensure_ascii=False)
    if len(text) > MAX_SCHEMA_LENGTH:
        raise OptionError(f"{option} has {len(text):,} characters. The limit is {MAX_SCHEMA_LENGTH:,}.", option)
    return f"%json {text}"


def regex_rule(regex: Any) -> str:
    if len(check_text(regex, "regex")) > MAX_REGEX_LENGTH:
        raise OptionError(f"regex has {len(regex):,} characters. The limit is {MAX_REGEX_LENGTH:,}.", "regex")
    return f"/{llguidance.regex_to_lark(regex)}/" if regex else '""'
