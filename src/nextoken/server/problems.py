"""Errors as HTTP reports them, in no API's words, and in the shape that most routes give them."""

from collections.abc import Iterable
from typing import NamedTuple

from nextoken.errors import Code, NextokenError, OptionError

# The codes that clients act on, and their statuses.
_SHOWN = {Code.MODEL_NOT_FOUND: 404, Code.CONTEXT_LENGTH_EXCEEDED: 400, Code.SCHEMA_VIOLATION: 422}


class Problem(NamedTuple):
    status: int
    message: str
    code: str | None = None
    option: str | None = None  # the one at fault


ENGINE_DOWN = Problem(503, "The engine has died or is stuck. See the server's log, and restart it.", "engine_down")


def error_body(status: int, message: str, code: str | None = None, param: str | None = None) -> dict[str, object]:
    """An error in OpenAI's shape."""
    kinds = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
    kind = "server_error" if status >= 500 else kinds.get(status, "invalid_request_error")
    message = message.encode(errors="backslashreplace").decode()  # it may quote a lone surrogate
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


def unknown_model(asked: str, names: Iterable[str]) -> OptionError:
    message = f"The model {asked!r:.120} is not served here. Use {' or '.join(map(repr, names))}, or leave model out."
    return OptionError(message, "model", code=Code.MODEL_NOT_FOUND)


def describe(error: BaseException) -> Problem:
    if not isinstance(error, NextokenError):
        return Problem(500, f"The server failed with {type(error).__name__}. Its log has the details.")
    return Problem(_SHOWN.get(error.code, 400), str(error), error.code if error.code in _SHOWN else None, error.option)
