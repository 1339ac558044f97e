"""Write a user's file whole or not at all."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from nextoken.errors import NextokenError


@contextmanager
def writing(path: str | os.PathLike[str], *failures: type[Exception]) -> Iterator[None]:
    """Report an OSError, or one of `failures`, as a fault in writing `path`."""
    reported: tuple[type[Exception], ...] = (OSError, *failures)
    try:
        yield
    except reported as error:
        full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
        cure = " Free some space there, and run it again." if full else ""
        raise NextokenError(f"{path} cannot be written: {getattr(error, 'strerror', None) or error}.{cure}") from None


@contextmanager
def replacing(path: str | os.PathLike[str], *failures: type[Exception]) -> Iterator[Path]:
    """A file to write, which then takes the place of `path`. `failures` are reported as an OSError is."""
    target = Path(os.path.realpath(path))
    partial = target.parent / f".{os.urandom(8).hex()}.partial"
    try:
        with writing(path, *failures):
            if target.exists() and not target.is_file():
                raise NextokenError(f"{path} is not a plain file; give the name of a file to write.")
            partial.touch(exist_ok=False)
            mode = (target if target.exists() else partial).stat().st_mode
            yield partial
            with partial.open("r+b") as file:
                os.fsync(file.fileno())
            partial.chmod(mode)
            partial.replace(target)
    finally:
        with suppress(OSError):
            partial.chmod(0o600)  # Windows removes no read-only file
            partial.unlink()
