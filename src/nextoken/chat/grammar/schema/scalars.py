"""Strings and numbers, as the bodies of Lark rules. Each is the strictest that llguidance compiles."""

import json
import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from itertools import pairwise
from typing import Any

import llguidance

from nextoken.chat.grammar.schema.branches import BANNED, UNMATCHED, Branch, values
from nextoken.chat.grammar.schema.formats import format_pattern
from nextoken.chat.grammar.schema.patterns import TEXT, UnsupportedError, terminal

EXACT = 2**53 - 1  # llguidance holds bounds as floats
NUMBER = r"/-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]{1,2})?/"  # a longer exponent could overflow

_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_LOWER = _BOUNDS[::2]

Bounds = list[tuple[str, float]]  # keywords and their values


class Terminal(str):
    """A body that must be given a terminal's name."""


def literal(value: Any) -> str:
    """One line, spaced as `json.dumps` does. Left free, a small model can write white space until it runs out."""
    return json.dumps(json.dumps(value, ensure_ascii=False), ensure_ascii=False).replace("\x7f", r"\\u007f")


def sizes(branch: Branch, of: str) -> tuple[int, int | None]:
    most = values(branch, f"max{of}")
    return int(max(values(branch, f"min{of}"), default=0)), int(min(most)) if most else None


def string(branch: Branch) -> str | None:
    """None if no string will do."""
    least, most = sizes(branch, "Length")
    if most is not None and least > most:
        return None
    patterns = values(branch, "pattern")
    formats = [pattern for name in values(branch, "format") if (pattern := format_pattern(name, most))]
    banned = [literal(value) for some in values(branch, BANNED) for value in some if isinstance(value, str)]
    lengths = {"minLength": least} | ({"maxLength": most} if most is not None and most < 2**31 else {})
    if not (patterns or formats or banned or values(branch, UNMATCHED)):
        return _json("string", [lengths])

    def translated(patterns: list[str]) -> Iterator[str]:
        with suppress(UnsupportedError):
            length = f"{TEXT[:-2]}{{{least},{lengths.get('maxLength', '')}}}/"
            inside = [*map(terminal, patterns), *(f"~{terminal(p)}" for p in values(branch, UNMATCHED))]
            inside += [length] if least or most is not None or not patterns else []
            yield Terminal(rf'("\"" ({" & ".join(inside)}) "\"")' + (f" & ~({' | '.join(banned)})" if banned else ""))

    def attempts() -> Iterator[str]:
        if formats and patterns:
            yield from translated(patterns + formats)
        yield from translated(patterns or formats)  # zod's pattern for a format may be at odds with the standard
        yield _json("string", [lengths, *({"pattern": pattern} for pattern in patterns)])
        yield _json("string", [lengths])

    return _first_usable(attempts())


def bounds(branch: Branch) -> Bounds:
    found = [(key, part[key]) for part in branch for key in _BOUNDS if type(part.get(key)) in (int, float)]
    flags = {"exclusiveMinimum": "minimum", "exclusiveMaximum": "maximum"}  # as in draft 4
    return found + [(flag, part[key]) for part in branch for flag, key in flags.items() if part.get(flag) is True]


def whole_range(limits: Bounds) -> tuple[int | None, int | None]:
    lows = (math.ceil(at) if key == "minimum" else math.floor(at) + 1 for key, at in limits if key in _LOWER)
    highs = (math.floor(at) if key == "maximum" else math.ceil(at) - 1 for key, at in limits if key not in _LOWER)
    return max(lows, default=None), min(highs, default=None)


def numbers(branch: Branch, whole: bool) -> Iterator[str | None]:
    """Alternatives: one for each range between banned values."""
    steps = [{"multipleOf": step} for step in values(branch, "multipleOf")]
    banned = sorted({value for some in values(branch, BANNED) for value in some if type(value) in (int, float)})
    for gap in pairwise([None, *banned, None]):
        ends = [(key, end) for key, end in zip(_BOUNDS[2:], gap, strict=True) if end is not None]
        yield _first_usable(_numbers(bounds(branch) + ends, steps, whole))


def _numbers(limits: Bounds, steps: Branch, whole: bool) -> Iterator[str]:
    kind = "integer" if whole else "number"
    if not (limits or steps or whole):
        yield NUMBER
    if whole and not steps and any(abs(at) > EXACT for _, at in limits):
        yield _whole_numbers(*whole_range(limits))
    if all(abs(at) <= EXACT or (at < 0) == (key in _LOWER) for key, at in limits):
        narrowed = [{key: max(-EXACT, min(at, EXACT))} for key, at in limits]
        yield _json(kind, narrowed + steps)
    yield _json(kind, steps)


def _whole_numbers(low: int | None, high: int | None) -> Terminal:
    def from_up(least: int) -> str:
        """The numerals of `least` and more. Python's integers are exact at any size."""
        if least <= 0:
            return "/0|[1-9][0-9]*/"
        digits = str(least)
        above = (
            f"{digits[:at]}[{int(d) + 1}-9][0-9]{{{len(digits) - at - 1}}}" for at, d in enumerate(digits) if d < "9"
        )
        return f"/{'|'.join([digits, *above])}|[1-9][0-9]{{{len(digits)},}}/"

    def between(least: int, most: int | None) -> str:
        return from_up(least) if most is None else f"({from_up(least)} & ~{from_up(most + 1)})"

    negative = between(1 if high is None else max(1, -high), None if low is None else -low)
    return Terminal(f'{between(low or 0, high)} | "-" {negative}')


def _json(kind: str, parts: Branch) -> str:
    return "%json " + json.dumps({"type": kind, "allOf": [{}, *parts], "x-guidance": {"whitespace_flexible": False}})


def _first_usable(bodies: Iterable[str]) -> str | None:
    """None if one shows that no value will do. If none compiles, the last, so that llguidance says why."""
    for body in bodies:
        lark = f"start: VALUE\nVALUE: {body}" if isinstance(body, Terminal) else f"start: {body}"
        matcher = llguidance.LLMatcher(_bytes(), lark, log_level=0)
        matcher.compute_bitmask()
        if not matcher.is_error():
            return body
        if "Unsatisfiable" in matcher.get_error():
            return None
    return body


@cache
def _bytes() -> llguidance.LLTokenizer:
    return llguidance.LLTokenizer("byte")
