"""What `embed` and `rerank` share: their default models, and their list of texts."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from nextoken.cli.options.flags import option
from nextoken.cli.options.model import ModelOptions
from nextoken.cli.options.reading import read_text
from nextoken.errors import PromptError
from nextoken.model import DEFAULT_EMBEDDER, DEFAULT_RERANKER

Truncate = Annotated[bool, option("Text", "Cut a text that is too long, instead of refusing it.", "--truncate")]


def _model(default: str) -> object:
    return option("Model", f"A hub id or a folder. Default: {default}.", "-m", "--model", metavar="NAME")


@dataclass(frozen=True)
class EmbedderOptions(ModelOptions):
    model: Annotated[str, _model(DEFAULT_EMBEDDER)] = DEFAULT_EMBEDDER


@dataclass(frozen=True)
class RerankerOptions(ModelOptions):
    model: Annotated[str, _model(DEFAULT_RERANKER)] = DEFAULT_RERANKER


@dataclass(frozen=True)
class TextList:
    texts: Annotated[
        list[str] | None, typer.Argument(help="The texts, or - for a line each of standard input.", show_default=False)
    ] = None
    file: Annotated[
        Path | None, option("Text", "Read a text from each line of a UTF-8 file.", "-f", "--file", metavar="FILE")
    ] = None

    def read(self) -> list[str]:
        """A blank line is a text too, so that result `i` is always line `i`'s."""
        if self.texts and self.file:
            raise PromptError("There are both texts and --file. Give one or the other.")
        if self.texts and self.texts != ["-"]:
            return self.texts
        if not (text := read_text(self.file) if self.texts or self.file or not os.isatty(0) else ""):
            raise PromptError("There are no texts. Give them as arguments, or a line each in --file or standard input.")
        return text.removesuffix("\n").split("\n")
