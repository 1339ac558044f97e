"""A job's output. Each row carries a key made of the job's settings and its input line, so the file alone says
whose it is and how far it got.
"""

import json
import os
import pickle
import re
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import IO

from filelock import FileLock, Timeout

from nextoken.batch.job import Job, Json
from nextoken.batch.lines import Line
from nextoken.errors import NextokenError
from nextoken.system.atomic import replacing, writing

FORMAT = 1
MERGE_SECONDS = 5  # the least time between two rewrites of the file

_HEAD = re.compile(rb'\{"format": 1, "line": (\d+), "key": "(\w{16})"(?:, "fingerprint": "([\w-]+)")?')
_HEAD_BYTES = 256  # enough to tell whose a row is
_BLOCK = 1 << 20


def row(number: int, key: str, fields: Json) -> str:
    return json.dumps({"format": FORMAT, "line": number, "key": key} | fields)


@contextmanager
def opened(path: Path, job: Job) -> Iterator["Output"]:
    """The output, which no other job can open until the block ends."""
    with ExitStack() as stack:
        with writing(path):
            if str(path) == "-" or (path.exists() and not path.is_file()):
                raise NextokenError(f"{path} is not a plain file, so a job could not resume from it. Name a file.")
            path.open("ab").close()
            stack.enter_context(_locked(path))
        yield stack.enter_context(closing(Output(path, job)))


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    """The lock is a file of its own: merging replaces the output, and on Windows a locked file cannot be read."""
    target = path.resolve()
    lock = FileLock(target.with_name(f".{target.name}.lock"), blocking=False)
    try:
        lock.acquire()
    except Timeout:
        raise NextokenError(f"Another job is writing {path}. Wait for it, or name another file.") from None
    try:
        yield
    finally:
        with suppress(OSError):  # while it is held: filelock never takes a lock on a removed file
            os.unlink(lock.lock_file)
        lock.release()


@dataclass(frozen=True, slots=True)
class _Stored:
    """One line of the file, as it was found."""

    start: int
    end: int
    head: bytes
    whole: bool  # an undamaged row
    failed: bool  # an undamaged error row
    ended: bool  # by a line feed


class Output:
    """New rows are appended. Rows that failed, are damaged or are missing are made again, and merged into a copy
    that then replaces the file, so that a kill at any moment leaves every finished row in place.
    """

    def __init__(self, path: Path, job: Job) -> None:
        self._path, self._job = path, job
        self.rows = self.kept = self.errors = 0
        self.first_errors: dict[str, str] = {}  # a message for each code
        self.repeated: Line | None = None  # one whose row is kept, though an earlier line has its custom_id
        self._appending: IO[bytes] | None = None  # opened after the last merge
        # The lines to run again. They are kept because a pipe cannot be read twice.
        self._spool = SpooledTemporaryFile(16 * _BLOCK, dir=str(path.parent))  # noqa: SIM115
        self._spans = deque[tuple[int, int]]()  # for each of those, the bytes that its row replaces
        self._unmerged: list[tuple[int, int, bytes]] = []
        self._growth = 0  # how far merges have moved the spans
        self._merge_at = 0.0

    def resume(self, lines: Iterator[Line]) -> Iterator[Line]:
        """The lines that have no good row yet. Another job's file is refused, unchanged."""
        done = 0  # the bytes before this are rows that are kept or will be replaced
        recognised, doubtful = False, None  # a row with no head counts as this job's only beside one that is
        line = next(lines, None)
        with writing(self._path), self._path.open("rb") as file:
            for index, stored in enumerate(_stored(file), 1):
                if not (head := _HEAD.match(stored.head)):
                    if line and not stored.ended and self._begins_row(stored.head.rstrip(b"\0"), line):
                        break
                    if b"\0" not in stored.head and (stored.ended or not stored.head.startswith(b"{")):
                        raise self._foreign(index, stored)
                    doubtful = doubtful or self._foreign(index, stored)
                    continue
                while line and line.number < int(head[1]):
                    self._redo(line, done, stored.start)
                    done, line = stored.start, next(lines, None)
                if not line or line.number != int(head[1]):
                    raise self._foreign(index, stored)
                # An error row holds no answer, so it gives way to a mended line or to other options.
                if head[2].decode() not in self._keys(line) and not stored.failed:
                    raise self._foreign(index, stored)
                recognised = True
                if not stored.ended:
                    break
                if stored.whole and not stored.failed and done == stored.start:
                    self.rows = self.kept = self.kept + 1
                    self.repeated = line if line.repeats else self.repeated
                else:
                    self._redo(line, done, stored.end)
                done, line = stored.end, next(lines, None)
            if doubtful and not recognised:
                raise doubtful
            if done < file.seek(0, os.SEEK_END):
                os.truncate(self._path, done)
            self._spool.seek(0)
        self._merge_at = time.monotonic() + MERGE_SECONDS
        again = (pickle.load(self._spool) for _ in range(len(self._spans)))
        return chain(again, [line] if line else [], lines)

    def write(self, row: str) -> None:
        """Store the row of the next line that `resume` gave."""
        data = f"{row}\n".encode()
        with writing(self._path):
            if self._spans:
                self._replace(data)
            else:
                self._appending = self._appending or self._path.open("ab")
                self._appending.write(data)
                self._appending.flush()
        self.rows += 1
        if error := json.loads(row)["error"]:
            self.errors += 1
            self.first_errors.setdefault(error["code"], error["message"])

    def close(self) -> None:
        with writing(self._path), self._spool:
            if self._unmerged:
                self._merge()
            if self._appending:
                with self._appending as file:
                    os.fsync(file.fileno())

    def _redo(self, line: Line, start: int, end: int) -> None:
        pickle.dump(line, self._spool)
        self._spans.append((start, end))

    def _replace(self, data: bytes) -> None:
        start, end = (self._growth + offset for offset in self._spans.popleft())
        with self._path.open("rb") as file:
            file.seek(start)
            if end - start != len(data) or file.read(len(data)) != data:  # a bad line fails in the same words again
                self._unmerged.append((start, end, data))
        if self._unmerged and (not self._spans or time.monotonic() > self._merge_at):
            self._merge()

    def _merge(self) -> None:
        rows, self._unmerged, began = self._unmerged, [], time.monotonic()
        with replacing(self._path) as partial, self._path.open("rb") as old, partial.open("wb") as new:
            for start, end, data in rows:
                _copy(old, new, start)
                new.write(data)
                old.seek(end)
            _copy(old, new, self._path.stat().st_size)
            self._growth += new.tell() - old.tell()
        now = time.monotonic()
        self._merge_at = now + max(MERGE_SECONDS, 10 * (now - began))  # copying takes a tenth of the time at most

    def _keys(self, line: Line) -> Iterator[str]:
        yield self._job.key(line.text)
        yield self._job.unpinned_key(line.text)

    def _begins_row(self, text: bytes, line: Line) -> bool:
        return any(row(line.number, key, {}).encode().startswith(text) for key in self._keys(line))

    def _foreign(self, index: int, stored: _Stored) -> NextokenError:
        cause = "has another input line, model or options"
        if not (head := _HEAD.match(stored.head)):
            cause = "is not a row of a batch job"
        elif head[3] and head[3].decode() != self._job.fingerprint:
            cause = f"was made by another model or back end ({head[3].decode()}, not {self._job.fingerprint})"
        return NextokenError(
            f"{self._path} is not this job's output: its line {index} {cause}. "
            "It is unchanged. Name another file, or remove it."
        )


def _stored(file: IO[bytes]) -> Iterator[_Stored]:
    """A line that does not begin as a row is never held whole: the file may be anything."""
    start = 0
    while head := file.readline(_HEAD_BYTES):
        text, fields = head, {}
        if _HEAD.match(head):
            text += b"" if head.endswith(b"\n") else file.readline()
            fields = _fields(text)
        while not text.endswith(b"\n") and (more := file.readline(_BLOCK)):
            text = more
        yield _Stored(
            start, start := file.tell(), head, "error" in fields, bool(fields.get("error")), text.endswith(b"\n")
        )


def _fields(text: bytes) -> Json:
    try:
        fields: Json = json.loads(text)
    except (ValueError, RecursionError):
        return {}
    return fields


def _copy(old: IO[bytes], new: IO[bytes], end: int) -> None:
    while data := old.read(min(end - old.tell(), _BLOCK)):
        new.write(data)
