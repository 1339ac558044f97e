"""A checkpoint's settings, read by type. A value that is missing, malformed or not implemented is refused by name."""

import reprlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from nextoken.errors import CheckpointError

T = TypeVar("T")

MOST_LAYERS = 1024
WIDEST_HEAD = 4096
_LARGEST = 2**31 - 1
_SMALLEST_NUMBER, _LARGEST_NUMBER = 1e-38, 1e38  # float32 holds these and their inverses


@dataclass(frozen=True)
class Config:
    """Each reader takes a `fallback` for a setting that is absent or null. With none, the setting is required."""

    values: Mapping[str, Any]
    origin: str  # the file, for messages
    context: int | None = None  # the context that the user asked for

    def has(self, key: str) -> bool:
        return self.values.get(key) is not None

    def count(self, key: str, fallback: int | None = None, least: int = 1, most: int = _LARGEST) -> int:
        kind = f"a whole number from {least} to {most:,}"
        return self._read(key, fallback, kind, lambda value: type(value) is int and least <= value <= most)

    def number(self, key: str, fallback: float | None = None, above: float = 0) -> float:
        return float(self._read(key, fallback, f"a number above {above:g}", lambda value: _is_number(value, above)))

    def optional_number(self, key: str) -> float | None:
        return self.number(key) if self.has(key) else None

    def flag(self, key: str, fallback: bool = False) -> bool:
        return bool(self._read(key, fallback, "true or false", lambda value: value in (True, False)))

    def numbers(self, key: str, length: int) -> list[float]:
        values: list[float] = self._list(key, length)
        if not all(_is_number(value, 0) for value in values):
            raise self.error(f"{key} must hold numbers above 0")
        return values

    def choice(self, key: str, options: Mapping[Any, T], fallback: str | None = None) -> T:
        return self._choose(key, self._read(key, fallback, "set", lambda _: True), options)

    def choices(self, key: str, options: Mapping[Any, T], length: int) -> list[T]:
        return [self._choose(key, value, options) for value in self._list(key, length)]

    def ids(self, key: str) -> list[int]:
        """Token ids, which may be given as none, one or a list."""
        value = self.values.get(key)
        ids = value if isinstance(value, list) else [] if value is None else [value]
        if not all(type(token) is int for token in ids):
            raise self.error(f"{key} must be a token id or a list of them, not {reprlib.repr(value)}")
        return ids

    def section(self, key: str) -> "Config":
        values: dict[str, Any] = self._read(key, {}, "an object", lambda value: isinstance(value, dict))
        return replace(self, values=values)

    def over(self, defaults: Mapping[str, Any]) -> "Config":
        """These settings, and `defaults` for the keys that they leave out."""
        return replace(self, values={**defaults, **self.values})

    def changed(self, **values: Any) -> "Config":
        return replace(self, values={**self.values, **values})

    def refuse(self, *keys: str) -> None:
        """Stop at any of these settings that is switched on."""
        for key in keys:
            if value := self.values.get(key):
                raise self.error(f"{key} is {reprlib.repr(value)}, which nextoken does not implement")

    def error(self, problem: str) -> CheckpointError:
        return CheckpointError(f"{self.origin}: {problem}.")

    def _read(self, key: str, fallback: T | None, kind: str, fits: Callable[[Any], bool]) -> T:
        value: T | None = self.values[key] if self.has(key) else fallback
        if value is None:
            raise self.error(f"{key} is missing; it must be {kind}")
        if not fits(value):
            raise self.error(f"{key} must be {kind}, not {reprlib.repr(value)}")
        return value

    def _list(self, key: str, length: int) -> list[Any]:
        kind = f"a list of {length} values"
        return self._read(key, None, kind, lambda value: isinstance(value, list) and len(value) == length)

    def _choose(self, key: str, value: Any, options: Mapping[Any, T]) -> T:
        if isinstance(value, str | int) and value in options:
            return options[value]
        known = ", ".join(map(str, options))
        raise self.error(f"{key} is {value!r:.80}, which nextoken does not implement (it has {known})")


def _is_number(value: Any, above: float) -> bool:
    return type(value) in (int, float) and max(above, _SMALLEST_NUMBER) < value < _LARGEST_NUMBER
