"""Write a user's file whole or not at all."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from nextoken.errors import NextokenError


@contextmanager
def replacing(path: str | os.PathLike[str], *failures: type[Exception]) -> Iterator[Path]:
    """A file to write, which then takes the place of `path`. `failures` are reported as an OSError is."""
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        raise NextokenError(f"{path} is not a plain file; give the name of a file to write.")
    partial = target.with_name(f".{os.urandom(8).hex()}.partial")
    reported: tuple[type[Exception], ...] = (OSError, *failures)
    try:
        partial.touch(exist_ok=False)
        mode = (target if target.exists() else partial).stat().st_mode
        yield partial
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        partial.chmod(mode)
        partial.replace(target)
    except reported as error:
        raise NextokenError(f"{path} cannot be written: {getattr(error, 'strerror', None) or error}.") from None
    finally:
        with suppress(OSError):
            partial.unlink()
