"""A checkpoint's files: positioned reads that notice a change, and JSON settings.

Weights are copied out with positioned reads, not mapped: a map counts towards the process's memory, and kills
the process if the file shrinks.
"""

import json
import os
import sys
import threading
import weakref
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nextoken.arrays import Array
from nextoken.errors import CheckpointError
from nextoken.families.config import Config

REFETCH = "Download or copy it again."
LARGEST_JSON = 64 << 20
_LFS_POINTER = b"version https://git-lfs"
_SAMPLES, _SAMPLE_BYTES = 16, 256


class Stamp(NamedTuple):
    """What tells one state of a file from another without reading all of it."""

    path: Path
    inode: int
    size: int
    modified: int
    changed: float  # seconds since the epoch, or 0 if unknown. Unlike `modified`, no program can set it back.
    samples: bytes  # for file systems that make their times up


class File:
    """An open file that any thread may read, and that notices being changed."""

    def __init__(self, path: Path) -> None:
        self.path = path
        if not path.is_file():
            raise CheckpointError(f"{path} is missing. {REFETCH}")
        try:
            self._stream = path.open("rb", buffering=0)
        except OSError as error:
            raise CheckpointError(f"Cannot open {path}: {error.strerror}.") from error
        weakref.finalize(self, self._stream.close)
        self._seeking = threading.Lock()
        status = os.fstat(self._stream.fileno())
        self.size, self._modified = status.st_size, status.st_mtime_ns
        if self.head(len(_LFS_POINTER)) == _LFS_POINTER:
            raise CheckpointError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` beside it.")

    def head(self, size: int) -> bytes:
        """The first bytes, or all of a shorter file."""
        return self.read(0, min(size, self.size)).tobytes()

    def read(self, offset: int, size: int) -> Array:
        return self.read_runs(offset, size, 1, size).reshape(size)

    def read_runs(self, offset: int, size: int, count: int, stride: int) -> Array:
        """uint8 [count, size]: runs of bytes that start `stride` apart."""
        runs = np.empty((count, size), np.uint8)
        flat = runs.reshape(-1).data
        if size == stride:
            size, count = size * count, 1
        descriptor, read_at = self._stream.fileno(), getattr(os, "preadv", self._seek_and_read)
        try:
            for run in range(count):
                target, at = flat[run * size : (run + 1) * size], offset + run * stride
                while (got := read_at(descriptor, [target], at)) < len(target):
                    if not got:
                        raise self._changed()
                    target, at = target[got:], at + got
            status = os.fstat(descriptor)
        except OSError as error:
            raise CheckpointError(f"Cannot read {self.path}: {error.strerror}.") from error
        if (status.st_size, status.st_mtime_ns) != (self.size, self._modified):
            raise self._changed()
        return runs

    def stamp(self) -> Stamp:
        descriptor, stride = self._stream.fileno(), self.size // _SAMPLES
        samples = self.read_runs(0, min(_SAMPLE_BYTES, stride), _SAMPLES, stride).tobytes()
        inode = os.fstat(descriptor).st_ino
        return Stamp(self.path.resolve(), inode, self.size, self._modified, _change_time(descriptor), samples)

    def damaged(self, problem: str) -> CheckpointError:
        return CheckpointError(f"{self.path} is damaged: {problem}. {REFETCH}")

    def cut_off(self, needed: int) -> CheckpointError:
        return CheckpointError(f"{self.path} is cut off: it has {self.size:,} bytes and needs {needed:,}. {REFETCH}")

    def _seek_and_read(self, _: int, targets: list[memoryview], offset: int) -> int:
        """Windows has no positioned read."""
        with self._seeking:
            self._stream.seek(offset)
            return self._stream.readinto(targets[0])

    def _changed(self) -> CheckpointError:
        return CheckpointError(f"{self.path} changed after it was opened. Load the model again.")


def _change_time(descriptor: int) -> float:
    if sys.platform == "win32":  # where st_ctime is the time of creation
        import ctypes
        import msvcrt

        basic = (ctypes.c_int64 * 5)()  # FILE_BASIC_INFO, whose ChangeTime counts 100 ns from 1601. FAT has none.
        handle = ctypes.c_void_p(msvcrt.get_osfhandle(descriptor))
        ctypes.windll.kernel32.GetFileInformationByHandleEx(handle, 0, basic, ctypes.sizeof(basic))
        return max(basic[3] / 1e7 - 11_644_473_600, 0.0)
    return os.fstat(descriptor).st_ctime


def read_json(path: Path) -> object:
    file = File(path)
    if file.size > LARGEST_JSON:
        raise file.damaged(f"it has {file.size:,} bytes, and the limit for settings is {LARGEST_JSON:,}")
    try:
        return json.loads(file.head(file.size))
    except (ValueError, RecursionError) as error:
        raise file.damaged(f"it is not JSON ({error})") from error


def read_config(path: Path, context: int | None = None) -> Config:
    if not isinstance(values := read_json(path), dict):
        raise File(path).damaged("it does not hold a JSON object")
    return Config(values, str(path), context)
