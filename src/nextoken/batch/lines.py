"""A job's input: its lines, and the fields that each one gives."""

import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from xxhash import xxh3_128_intdigest

from nextoken.batch.job import Json
from nextoken.errors import NextokenError, OptionError
from nextoken.server.json_body import parse_json

MAX_LINE = 8 << 20  # characters

# Objects whose keys differ between rows. A table gives each row every key, with null where it had none.
_SPARSE = ("logit_bias", "template_arguments", "chat_template_kwargs", "response_format")


class Line(NamedTuple):
    number: int  # from 1; blank lines count, but have no row
    text: str
    repeats: int | None = None  # the number of an earlier line with the same custom_id


def read_lines(path: Path) -> Iterator[Line]:
    """Bytes that are not UTF-8 come through as lone surrogates, so that they spoil only their own line."""
    piped = str(path) == "-"
    try:
        with open(0 if piped else path, encoding="utf-8-sig", errors="surrogateescape", closefd=not piped) as file:
            for number, text in enumerate(iter(lambda: file.readline(MAX_LINE + 1), ""), 1):
                if number == 1 and "\0" in text:
                    raise NextokenError(f"{path} holds zero bytes, so it is not UTF-8 text. Save it as UTF-8.")
                rest = text
                while len(rest) > MAX_LINE and not rest.endswith("\n"):
                    rest = file.readline(MAX_LINE + 1)
                if text.strip():
                    yield Line(number, text.removesuffix("\n"))
    except OSError as error:
        raise NextokenError(f"{path} cannot be read: {error.strerror}.") from None


def count_lines(path: Path) -> int | None:
    """None for a pipe, which can be read only once."""
    return None if str(path) == "-" or path.is_fifo() or path.is_char_device() else sum(1 for _ in read_lines(path))


def mark_repeats(lines: Iterator[Line]) -> Iterator[Line]:
    """The lines, with `repeats` filled in."""
    firsts: dict[int, int] = {}  # by hash, since an id can be long
    for line in lines:
        first = line.number
        with suppress(OptionError):  # reported in the line's row
            if (custom_id := parse(line.text)[0]) is not None:
                first = firsts.setdefault(xxh3_128_intdigest(ascii(custom_id).encode()), first)
        yield line if first == line.number else line._replace(repeats=first)


def parse(text: str) -> tuple[str | int | None, Json]:
    """A line's custom_id, and the other fields that it gives."""
    if len(text) > MAX_LINE:
        raise OptionError(f"The line is longer than the limit of {MAX_LINE:,} characters. Split it up.")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise OptionError("The line is not UTF-8 text. Save the file as UTF-8.") from None
    given = _given(parse_json(text.removeprefix("\ufeff")))  # files joined with cat keep their marks
    if isinstance(given.get("body"), dict):
        given["body"] = _given(given["body"])
    if not isinstance(custom_id := given.pop("custom_id", given.pop("id", None)), str | int | None):
        raise OptionError("custom_id must be text or a whole number.")
    return custom_id, given


def _given(fields: Json) -> Json:
    """The fields that are not empty cells. An empty prompt or input is real, unless the line has another form."""
    given = {name: cell for name, value in fields.items() if (cell := _cell(name, value)) is not None}
    for name in ("prompt", "input"):
        if fields.get(name) == "" and not given.keys() & {"prompt", "messages", "body", "input", "query"}:
            given[name] = ""
    return given


def _cell(name: str, value: Any) -> Any:
    """None for an empty cell, which tables write as null, "" or NaN. A column that has one holds 3 as 3.0."""
    if value == "" or (isinstance(value, float) and math.isnan(value)):
        return None
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:  # above that, digits are already lost
        return int(value)
    if name in _SPARSE and isinstance(value, dict) and value:
        return {key: item for key, item in value.items() if item is not None} or None
    return value
