"""`nextoken compare`: generate twice, and show where the runs part and their KL divergence."""

from dataclasses import asdict, replace
from typing import Annotated, Any

import typer

from nextoken.cli.options.flags import Json, parse_pairs
from nextoken.cli.options.model import ModelOptions
from nextoken.cli.options.patching import PatchOptions
from nextoken.cli.options.reply import MaxTokens
from nextoken.cli.options.sampling import SamplingOptions
from nextoken.cli.options.text import TextOptions
from nextoken.cli.rendering.terminal import bar, print_json, quoted, show, table, write
from nextoken.errors import OptionError
from nextoken.probes import Comparison
from nextoken.sampling import Sampling

_LOADING = ("model", "precision", "backend")


def compare(
    source: TextOptions,
    loader: ModelOptions,
    sampling: SamplingOptions,
    patching: PatchOptions,
    vs: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=VALUE", help="What the second run changes, such as precision=q4. Repeatable."),
    ] = None,
    max_tokens: MaxTokens = 32,
    json: Json = False,
) -> None:
    """Generate twice, and show where the runs first part and the KL divergence at each step.

    Patches apply to the second run alone. --vs takes model, precision, backend, or a sampling option.
    """
    options, text, patches = sampling.keywords(), source.read(), patching.patches()
    changes = {name.replace("-", "_"): value for name, value in parse_pairs(vs, "vs").items()}
    if not (changes or patches):
        raise OptionError("Say how the second run differs, as in --vs precision=q4 or --zero-head 9.6.")
    loading = {name: str(changes.pop(name)) for name in _LOADING if name in changes}
    Sampling.resolve(1.0, **options | changes)
    model = loader.load()
    other = replace(loader, **loading).load() if loading else None  # type: ignore[arg-type]
    second: Any = changes | {"patches": patches}
    result = model.compare(source.prompt(model, text), {}, second, other=other, max_tokens=max_tokens, **options)
    if json:
        print_json(asdict(result))
    else:
        _show(result)


def _show(result: Comparison) -> None:
    rows = table("step", "first", "second would take", "KL", "adjusted", "", left=("first", "second would take", ""))
    largest = max([0.01, *(step.kl_adjusted for step in result.steps if step.kl_adjusted < float("inf"))])
    for index, step in enumerate(result.steps):
        rival = quoted(step.other_text) * (step.other != step.token)
        numbers = f"{step.kl:.5f}", f"{step.kl_adjusted:.5f}", bar(step.kl_adjusted / largest, 16)
        rows.add_row(str(index), quoted(step.text), rival, *numbers, style="bold" if rival else None)
    show(rows)
    write('\nKL is in nats, along the first run\'s tokens; "adjusted" is after penalties and temperature.\n')
    for name, reply in (("First: ", result.first), ("Second:", result.second)):
        write(f"{name} {quoted(reply.text)}{'' if reply.seed is None else f' (seed {reply.seed})'}\n")
    write("They never part.\n" if result.parted_at is None else f"They first part at step {result.parted_at}.\n")
