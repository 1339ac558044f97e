"""`nextoken neighbours`: list the tokens nearest to a word in embedding space."""

from dataclasses import asdict
from typing import Annotated

import typer

from nextoken.cli.options.flags import Json
from nextoken.cli.options.model import ModelOptions
from nextoken.cli.rendering.terminal import bar, print_json, quoted, show, table
from nextoken.cli.rendering.words import say_if_several


def neighbours(
    word: Annotated[str, typer.Argument(help='The word. In mid-sentence most start with a space: " cat".')],
    loader: ModelOptions,
    top: Annotated[int, typer.Option(min=1, help="How many tokens to list.")] = 10,
    json: Json = False,
) -> None:
    """List the tokens whose embeddings are nearest to a word's, by cosine."""
    result = loader.load().neighbours(word, top)
    if json:
        print_json(asdict(result))
        return
    rows = table("token", "id", "cosine", "")
    for near in result.nearest:
        rows.add_row(quoted(near.text), str(near.id), f"{near.similarity:.4f}", bar(near.similarity))
    show(rows)
    say_if_several(result.word)
