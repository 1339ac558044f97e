"""Object code, packed weights and digests, kept between runs. A missing, damaged or read-only cache only costs time."""

import os
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import platformdirs
import xxhash

LIMIT = 20 * 10**9  # bytes; the entries used longest ago go first
KINDS = ("code", "weights", "digests")
_BLOCK = 1 << 20  # read and hashed while still in the processor's cache
_DIGEST = 16


@dataclass(frozen=True)
class Entry:
    kind: str
    name: str
    size: int
    used: float  # seconds since the epoch


def folder() -> Path:
    return Path(os.environ.get("NEXTOKEN_CACHE") or platformdirs.user_cache_dir("nextoken", appauthor=False))


def path(kind: str, label: str, *key: object) -> Path:
    """Where the entry for `key` lives. `label` is for people."""
    return folder() / kind / f"{label}-{xxhash.xxh3_128_hexdigest(repr(key).encode())}.nextoken"


def entries() -> list[Entry]:
    found = []
    for kind in KINDS:
        for file in (folder() / kind).glob("*.nextoken*"):
            with suppress(OSError):
                status = file.stat()
                found.append(Entry(kind, file.name, status.st_size, status.st_mtime))
    return sorted(found, key=lambda entry: entry.used)


def clear() -> int:
    """Remove every entry, and nothing else. Returns the bytes freed."""
    return sum(map(_remove, entries()))


def read(file: Path) -> bytes | None:
    with suppress(OSError):
        data = bytearray(max(file.stat().st_size - _DIGEST, 0))
        if read_into(file, [data]):
            return bytes(data)
    return None


def read_into(file: Path, parts: Sequence[bytes | bytearray | memoryview]) -> bool:
    """Fill `parts` with what `write` stored. After False they hold rubbish."""
    digest = xxhash.xxh3_128(file.name.encode())
    try:
        with file.open("rb", buffering=0) as source:
            for part in parts:
                view = memoryview(part).cast("B")
                while view:
                    count = source.readinto(view[:_BLOCK])
                    if not count:
                        return False
                    digest.update(view[:count])
                    view = view[count:]
            if source.read(_DIGEST + 1) != digest.digest():
                return False
    except OSError:
        return False
    with suppress(OSError):
        os.utime(file)
    return True


def write(file: Path, parts: Sequence[bytes | bytearray | memoryview]) -> None:
    size = sum(memoryview(part).nbytes for part in parts)
    if size > LIMIT:
        return
    partial = file.with_name(f"{file.name}.{os.getpid()}-{time.monotonic_ns()}")
    digest = xxhash.xxh3_128(file.name.encode())
    try:
        with suppress(OSError):
            folder().mkdir(mode=0o700, parents=True, exist_ok=True)  # it holds code that will be run
            file.parent.mkdir(mode=0o700, exist_ok=True)
            _make_room(size)
            with partial.open("xb") as target:
                for part in parts:
                    digest.update(memoryview(part))
                    target.write(part)
                target.write(digest.digest())
            partial.replace(file)
    finally:
        with suppress(OSError):
            partial.unlink()


def _make_room(size: int) -> None:
    held = entries()
    excess = sum(entry.size for entry in held) + size - LIMIT
    for entry in held:
        abandoned = not entry.name.endswith(".nextoken") and entry.used < time.time() - 3600
        if excess > 0 or abandoned:
            excess -= _remove(entry)


def _remove(entry: Entry) -> int:
    try:
        (folder() / entry.kind / entry.name).unlink()
    except OSError:
        return 0
    return entry.size
