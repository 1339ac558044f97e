"""nextoken neighbours"""

from dataclasses import asdict
from typing import Annotated

import typer

from nextoken.cli.options import Json, ModelOptions
from nextoken.cli.rendering.terminal import bar, print_json, quoted, show, table, write
from nextoken.probes.words import Word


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


def say_if_several(*words: Word) -> None:
    for word in words:
        if word.note:
            write(f"\n{word.note}. Their embeddings are averaged.\n")
