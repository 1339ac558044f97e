"""Checks of single arguments. Each returns the value in its plain type, or raises an error that names it."""

from collections.abc import Iterable, Mapping
from numbers import Integral

import numpy as np

from nextoken.errors import OptionError, PromptError

MAX_SALT = 1024


def whole_number(name: str, value: object, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise OptionError(f"{name} must be a whole number, {least} or more, not {value!r}.", name)
    return int(value)


def switch(name: str, value: object, default: bool) -> bool:
    """Not by truth, which would make "false" mean True."""
    if value is not None and not isinstance(value, bool | np.bool_):
        raise OptionError(f"{name} must be True or False, not {value!r:.60}.", name)
    return default if value is None else bool(value)


def salt(value: object) -> str | None:
    if value is None or (isinstance(value, str) and 0 < len(value) <= MAX_SALT):
        return value
    raise OptionError(f"cache_salt must be text of 1 to {MAX_SALT:,} characters, or be left out.", "cache_salt")


def token_ids(ids: object, vocabulary: int, expected: str = "a list of token ids") -> list[int]:
    if isinstance(ids, np.ndarray):
        ids = ids.tolist()
    if isinstance(ids, bytes | str | Mapping) or not isinstance(ids, Iterable):
        raise PromptError(f"Expected {expected}, not {type(ids).__name__}.")
    checked = list(ids)
    if set(map(type, checked)) - {int}:
        for token in checked:
            if isinstance(token, bool) or not isinstance(token, Integral):
                cure = "For several prompts, use generate_many; for messages, use chat."
                raise PromptError(f"A token id is a whole number, not {token!r:.60}. {cure}")
        checked = [int(token) for token in checked]
    if checked and not 0 <= min(checked) <= max(checked) < vocabulary:
        token = next(token for token in checked if not 0 <= token < vocabulary)
        raise PromptError(f"Token id {token} is outside the vocabulary of {vocabulary} (ids 0 to {vocabulary - 1}).")
    return checked
