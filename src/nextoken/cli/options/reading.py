"""Text from a file or from standard input. It is UTF-8; a byte-order mark is dropped, and every line ends in \\n."""

from collections.abc import Iterator
from pathlib import Path

from nextoken.errors import PromptError


def read_text(path: Path | None) -> str:
    """A whole file, or standard input for None and "-"."""
    return "".join(_lines(None if str(path) == "-" else path))


def read_lines() -> Iterator[str]:
    """The lines of standard input, as they arrive."""
    return (line.removesuffix("\n") for line in _lines(None))


def _lines(path: Path | None) -> Iterator[str]:
    from nextoken.text.tokenizer import MAX_CHARACTERS  # not needed for --help

    name, room = path or "Standard input", MAX_CHARACTERS
    try:
        with open(path or 0, encoding="utf-8-sig", closefd=path is not None) as file:
            while line := file.readline(room + 1):
                if "\0" in line:
                    raise PromptError(f"{name} holds zero bytes, so it is not UTF-8 text. Save it as UTF-8.")
                if (room := room - len(line)) < 0:
                    raise PromptError(f"{name} is longer than the limit of {MAX_CHARACTERS:,} characters. Split it up.")
                yield line
    except UnicodeDecodeError:
        raise PromptError(f"{name} is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise PromptError(f"{name} cannot be read: {error.strerror}.") from None
