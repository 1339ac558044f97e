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
_TEXTS = ("prompt=", "system=")  # their values are never read as JSON


def compare(
    source: TextOptions,
    loader: ModelOptions,
    sampling: SamplingOptions,
    patching: PatchOptions,
    vs: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=VALUE", help="What the second run changes, such as precision=q4. Repeatable."),
    ] = None,
    reply: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Score this reply, in place of the first run's own.")
    ] = None,
    max_tokens: MaxTokens = 32,
    json: Json = False,
) -> None:
    """Generate twice, and show where the runs first part and how each scores the first's reply, token by token.

    Patches apply to the second run alone. --vs takes prompt, system, model, precision, backend, or a sampling option.
    """
    options, text, patches = sampling.keywords(), source.read(), patching.patches()
    texts = dict(item.split("=", 1) for item in vs or () if item.startswith(_TEXTS))
    pairs = parse_pairs([item for item in vs or () if not item.startswith(_TEXTS)], "vs")
    changes = {name.replace("-", "_"): value for name, value in pairs.items()}
    if not (changes or patches or texts):
        raise OptionError("Say how the second run differs, as in --vs precision=q4 or --zero-head 9.6.")
    second_source = replace(source, system=texts["system"] or None) if "system" in texts else source
    loading = {name: str(changes.pop(name)) for name in _LOADING if name in changes}
    Sampling.resolve(1.0, **options | changes)
    model = loader.load()
    other = replace(loader, **loading).load() if loading else None  # type: ignore[arg-type]
    second: Any = changes | {"patches": patches}
    prompt, second_prompt = source.prompt(model, text), second_source.prompt(model, texts.get("prompt", text))
    result = model.compare(
        prompt, {}, second, other=other, second_prompt=second_prompt, reply=reply, max_tokens=max_tokens, **options
    )
    if json:
        print_json(asdict(result))
    else:
        _show(result)


def _show(result: Comparison) -> None:
    headings = "step", "reply", "second would take", "first", "second", "KL", "adjusted", ""
    rows = table(*headings, left=("reply", "second would take", ""))
    largest = max([0.01, *(step.kl_adjusted for step in result.steps if step.kl_adjusted < float("inf"))])
    for index, step in enumerate(result.steps):
        rival = quoted(step.other_text) * (step.other != step.token)
        logprobs = f"{step.first_logprob:.3f}", f"{step.second_logprob:.3f}"
        numbers = f"{step.kl:.5f}", f"{step.kl_adjusted:.5f}", bar(step.kl_adjusted / largest, 8)
        rows.add_row(str(index), quoted(step.text), rival, *logprobs, *numbers, style="bold" if rival else None)
    totals = sum(step.first_logprob for step in result.steps), sum(step.second_logprob for step in result.steps)
    rows.add_row("sum", "", "", *(f"{total:.3f}" for total in totals), style="bold")
    show(rows)
    write('\n"first" and "second" are the log-probabilities that each run gives the reply\'s token.\n')
    write('KL is in nats, along the reply; "adjusted" is after penalties and temperature.\n')
    for name, reply in (("First: ", result.first), ("Second:", result.second)):
        write(f"{name} {quoted(reply.text)}{'' if reply.seed is None else f' (seed {reply.seed})'}\n")
    write("They never part.\n" if result.parted_at is None else f"They first part at step {result.parted_at}.\n")
