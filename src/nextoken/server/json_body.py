"""Parses the JSON object in a request's body or a batch line."""

import json
from typing import Any

from nextoken.errors import OptionError


def parse_json(text: str | bytes) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError as error:
        raise OptionError(f"The request is not valid JSON: {error}.") from None
    except RecursionError:
        raise OptionError("The request is nested too deeply. Flatten it.") from None
    if not isinstance(value, dict):
        raise OptionError(f"The request must be a JSON object, not {type(value).__name__}.")
    return value
