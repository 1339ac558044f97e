"""`nextoken rerank`: order documents by how well they answer a query."""

from typing import Annotated

import numpy as np
import typer

from nextoken.cli.options.flags import Json
from nextoken.cli.options.retrieval import RerankerOptions, TextList, Truncate
from nextoken.cli.rendering.terminal import print_json, quoted, show, table

_SHOWN = 200  # characters of a document


def rerank(
    query: Annotated[str, typer.Argument(help="What is being looked for.", show_default=False)],
    source: TextList,
    loader: RerankerOptions,
    truncate: Truncate = False,
    json: Json = False,
) -> None:
    """Score each text as an answer to a query, and list them best first. With --json, scores keep the texts' order."""
    documents = source.read()
    scores = loader.load().rerank(query, documents, truncate)
    if json:
        print_json({"scores": scores})
        return
    rows = table("score", "index", "document", left=("document",))
    for index in np.argsort(-scores, kind="stable"):
        text = documents[index]
        rows.add_row(f"{scores[index]:.4f}", str(index), quoted(text[:_SHOWN]) + "..." * (len(text) > _SHOWN))
    show(rows)
