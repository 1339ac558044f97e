"""A job's two files. Each output row carries a key made of the job's settings and its input line, so the output
alone says whose it is and how far it got.
"""

import json
import os
import sys
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from xxhash import xxh3_64_hexdigest

from nextoken.errors import NextokenError

FORMAT = 1
MAX_LINE = 8 << 20  # characters


class Line(NamedTuple):
    number: int  # from 1; blank lines count, but have no row
    key: str
    text: str


def read_lines(path: Path, settings: str) -> Iterator[Line]:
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
                if text := text.removesuffix("\n") if text.strip() else "":
                    yield Line(number, xxh3_64_hexdigest(f"{settings}\n{text}".encode(errors="surrogateescape")), text)
    except OSError as error:
        raise NextokenError(f"{path} cannot be read: {error.strerror}.") from None


def count_lines(path: Path) -> int | None:
    """None for a pipe, which can be read only once."""
    return None if str(path) == "-" or path.is_fifo() or path.is_char_device() else sum(1 for _ in read_lines(path, ""))


def row(line: Line, fields: dict[str, Any]) -> str:
    return json.dumps({"format": FORMAT, "line": line.number, "key": line.key} | fields)


def failed(row: str) -> bool:
    return not row.endswith('"error": null}')


class Output:
    """Only ever appended to, by one process at a time."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.rows = self.errors = 0
        if str(path) == "-" or (path.exists() and not path.is_file()):
            raise NextokenError(f"{path} is not a plain file, so a job could not resume from it. Name a file.")
        try:
            self._file = path.open("ab", buffering=0)
        except OSError as error:
            raise NextokenError(f"{path} cannot be written: {error.strerror}.") from None
        if sys.platform != "win32":
            import fcntl

            try:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                self._file.close()
                raise NextokenError(f"Another job is writing {path}. Wait for it, or name another file.") from None

    def resume(self, lines: Iterator[Line]) -> Iterator[Line]:
        """The lines that have no row yet. A row that a kill cut short is dropped; anything else foreign is refused."""
        with self._path.open("rb") as file:
            while start := file.read(1):
                size, line = file.tell() - 1, next(lines, None)
                expected = row(line, {}).removesuffix("}").encode() if line else b""
                found = start + file.read(max(len(expected) - 1, 0))
                if not line or not expected.startswith(found):
                    raise NextokenError(
                        f"{self._path} is not this job's output: its row {self.rows + 1} has another input line, "
                        "model or options. It is unchanged. Name another file, or remove it."
                    )
                if not (rest := file.readline()).endswith(b"\n"):
                    self._file.truncate(size)
                    return chain([line], lines)
                self._count(rest[-16:].decode(errors="replace").rstrip())
        return lines

    def write(self, row: str) -> None:
        data = memoryview(f"{row}\n".encode())
        while data:
            data = data[self._file.write(data) :]
        self._count(row)

    def close(self) -> None:
        os.fsync(self._file.fileno())
        self._file.close()

    def _count(self, row: str) -> None:
        self.rows += 1
        self.errors += failed(row)
