"""`nextoken why`: logit attribution, or each head's and layer's part in one token's lead."""

from dataclasses import asdict
from typing import Annotated

import typer

from nextoken.cli.options.flags import Json
from nextoken.cli.options.model import ModelOptions
from nextoken.cli.options.patching import PatchOptions
from nextoken.cli.options.text import TextOptions
from nextoken.cli.rendering.terminal import bar, print_json, quoted, show, table, write


def why(
    source: TextOptions,
    loader: ModelOptions,
    patching: PatchOptions,
    token: Annotated[str | None, typer.Option(help="The token to explain. Default: the model's favourite.")] = None,
    other: Annotated[str | None, typer.Option(help="Its rival. Default: the best of the rest.")] = None,
    top: Annotated[int, typer.Option(min=1, help="How many parts to list.")] = 15,
    json: Json = False,
) -> None:
    """Logit attribution. Why this token and not that one: split the difference of their logits.

    The parts are the embedding, each head, each MLP and any bias, and they add up to the difference.
    """
    text, patches = source.read(), patching.patches()
    model = loader.load()
    result = model.why(source.prompt(model, text), token, other, patches)
    if json:
        print_json(asdict(result))
        return
    sides = f"for {quoted(result.text)}", f"for {quoted(result.other_text)}"
    write(f"The logit of {quoted(result.text)} less that of {quoted(result.other_text)}: {result.difference:+.4f}\n\n")
    parts = [(part.label, part.value) for part in result.top(top)]
    if rest := len(result.parts) - len(parts):
        parts.append((f"the other {rest}", result.difference - sum(value for _, value in parts)))
    largest = max(abs(value) for _, value in parts) or 1
    rows = table("part", "logits", *sides, left=("part", *sides))
    for label, value in parts:
        rows.add_row(label, f"{value:+.4f}", bar(value / largest, 16), bar(-value / largest, 16))
    rows.add_row("sum", f"{sum(value for _, value in parts):+.4f}", style="bold")
    show(rows)
