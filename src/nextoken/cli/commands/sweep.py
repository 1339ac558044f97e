"""`nextoken sweep`: activation patching, over layers and positions or heads."""

from typing import Annotated, Literal

import numpy as np
import typer

from nextoken.cli.options.flags import Json
from nextoken.cli.options.model import ModelOptions
from nextoken.cli.options.text import TextOptions
from nextoken.cli.rendering.terminal import print_json, quoted, show, table, write
from nextoken.probes import Sweep

_COLUMNS = 10  # in one table, so that it fits a terminal


def sweep(
    given: TextOptions,
    loader: ModelOptions,
    source: Annotated[str, typer.Option(help="The prompt to copy values from. It has as many tokens.")],
    token: Annotated[str, typer.Option(help="The token that the source leads to.")],
    other: Annotated[str | None, typer.Option(help="Its rival: score the difference of their logits.")] = None,
    hook: Annotated[str | None, typer.Option(help="Default: hook_resid_pre, or attn.hook_z with --heads.")] = None,
    heads: Annotated[bool, typer.Option("--heads", help="Patch each head, not each position.")] = False,
    method: Annotated[
        Literal["patch", "gradient"], typer.Option(help="gradient: estimate every patch from one backward pass.")
    ] = "patch",
    json: Json = False,
) -> None:
    """Activation patching: run the text with one value at a time copied from the source's run.

    Each cell is the share of the way from the text's own score (0) to the source's (1) that one patch goes.
    """
    text = given.read()
    model = loader.load()
    prompts = given.prompt(model, text), given.prompt(model, source)
    hook = hook or ("attn.hook_z" if heads else "hook_resid_pre")
    result = model.sweep(*prompts, token, other, hook=hook, over="heads" if heads else "positions", method=method)
    if json:
        print_json(vars(result) | {"recovered": result.recovered})
        return
    measure = (
        f"log-probability of {quoted(token)}" if other is None else f"logit of {quoted(token)} less {quoted(other)}"
    )
    write(f"The {measure}: {result.baseline:.3f} for the text, {result.target:.3f} for the source.\n")
    if result.baseline == result.target:
        write("They score the same, so there is nothing to recover.\n")
    else:
        write(f"Share recovered by patching {hook}:\n")
        _show(result)


def _show(result: Sweep) -> None:
    """Columns in which no patch changes anything are left out."""
    active = np.flatnonzero(result.recovered.any(0)).tolist()
    for first in range(0, len(active), _COLUMNS):
        columns = active[first : first + _COLUMNS]
        headings = (
            f"head\n{at}" if result.over == "heads" else f"{at}\n{quoted(result.columns[at])}" for at in columns
        )
        rows = table("layer", *headings)
        for layer, shares in zip(result.layers, result.recovered[:, columns].tolist(), strict=True):
            rows.add_row(str(layer), *(f"{share:.2f}" if abs(share) >= 0.005 else "." for share in shares))
        write("\n")
        show(rows)
