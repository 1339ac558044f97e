"""`nextoken similarity`: measure the cosine between words' embeddings."""

from dataclasses import asdict
from typing import Annotated

import typer

from nextoken.cli.options.flags import Json
from nextoken.cli.options.model import ModelOptions
from nextoken.cli.rendering.terminal import bar, print_json, quoted, show, table
from nextoken.cli.rendering.words import say_if_several


def similarity(
    word: Annotated[str, typer.Argument(help='A word. In mid-sentence most start with a space: " cat".')],
    others: Annotated[list[str], typer.Argument(help="The words to measure it against.")],
    loader: ModelOptions,
    json: Json = False,
) -> None:
    """Measure the cosine between a word's embedding and those of others, as in: similarity cat dog bureaucracy"""
    model = loader.load()
    results = [model.similarity(word, other) for other in others]
    if json:
        print_json({"similarities": list(map(asdict, results))})
        return
    heading = f"{quoted(word)} and"
    rows = table(heading, "cosine", "", left=(heading, ""))
    for result in results:
        rows.add_row(quoted(result.second.text), f"{result.cosine:.4f}", bar(result.cosine))
    show(rows)
    say_if_several(results[0].first, *(result.second for result in results))
