"""`nextoken saliency`: integrated gradients, or each prompt token's part in a prediction."""

from dataclasses import asdict
from typing import Annotated

import typer

from nextoken.cli.options.flags import Json
from nextoken.cli.options.model import ModelOptions
from nextoken.cli.options.patching import PatchOptions
from nextoken.cli.options.text import TextOptions
from nextoken.cli.rendering.terminal import bar, print_json, quoted, show, table, write


def saliency(
    source: TextOptions,
    loader: ModelOptions,
    patching: PatchOptions,
    token: Annotated[str | None, typer.Option(help="The token to explain. Default: the model's favourite.")] = None,
    other: Annotated[str | None, typer.Option(help="A rival: explain the difference of their logits.")] = None,
    json: Json = False,
) -> None:
    """Integrated gradients. Which of the prompt's tokens mattered to the next one?

    The parts add up to how far the prompt moves the token's log-probability, from a prompt of noise.
    """
    text, patches = source.read(), patching.patches()
    model = loader.load()
    result = model.saliency(source.prompt(model, text), token, other, patches)
    parts, spread = result.parts.tolist(), result.spread.tolist()
    if json:
        print_json(asdict(result) | {"parts": parts, "spread": spread, "error": result.error})
        return
    write(f"The {result.metric}: {result.score:+.4f}\n")
    write(f"With noise for every token: {result.baseline:+.4f}\n\n")
    largest = max(map(abs, parts)) or 1
    rows = table("token", "part", "±", "for", "against", left=("token", "for", "against"))
    for word, part, by in zip(result.tokens, parts, spread, strict=True):
        rows.add_row(quoted(word), f"{part:+.4f}", f"{by:.4f}", bar(part / largest, 16), bar(-part / largest, 16))
    rows.add_row("sum", f"{sum(parts):+.4f}", style="bold")
    show(rows)
    write(f"\nAfter {result.runs} runs, the sum is within {abs(result.error):.4f} of the change.\n")
