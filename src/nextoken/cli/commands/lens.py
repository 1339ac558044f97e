"""`nextoken lens`: the logit lens, or what each layer would predict."""

from dataclasses import asdict
from typing import Annotated

import typer

from nextoken.cli.options.flags import Json
from nextoken.cli.options.model import ModelOptions
from nextoken.cli.options.patching import PatchOptions
from nextoken.cli.options.text import TextOptions
from nextoken.cli.rendering.terminal import print_json, quoted, show, table


def lens(
    source: TextOptions,
    loader: ModelOptions,
    patching: PatchOptions,
    position: Annotated[int, typer.Option(help="Predict the token after this position; -1 is the last.")] = -1,
    top: Annotated[int, typer.Option(min=1, help="How many tokens to list for each layer.")] = 3,
    token: Annotated[str | None, typer.Option(help="Follow this token, not the model's favourite.")] = None,
    json: Json = False,
) -> None:
    """Show what each layer would predict: the logit lens.

    Each row is the residual stream after a block, put through the model's own final norm and head.
    """
    text, patches = source.read(), patching.patches()
    model = loader.load()
    result = model.lens(source.prompt(model, text), position, patches)
    leaders = [result.top(row, top) for row in range(len(result.labels))]
    ranks = result.ranks(result.top(-1, 1)[0].id if token is None else token)
    if json:
        listed = [list(map(asdict, row)) for row in leaders]
        print_json({"position": result.position, "labels": result.labels, "top": listed, "ranks": ranks})
        return
    followed = quoted(leaders[-1][0].text if token is None else token)
    rows = table("after", f"rank of {followed}", *["token", "prob"] * len(leaders[0]), left=("after", "token"))
    for label, rank, row in zip(result.labels, ranks, leaders, strict=True):
        rows.add_row(label, str(rank), *(cell for one in row for cell in (quoted(one.text), f"{one.prob:.3f}")))
    show(rows)
