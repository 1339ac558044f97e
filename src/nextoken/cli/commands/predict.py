"""`nextoken predict`: show the candidates for the next token."""

from dataclasses import asdict
from typing import Annotated

import typer

from nextoken.cli.options.flags import Json
from nextoken.cli.options.model import ModelOptions
from nextoken.cli.options.sampling import SamplingOptions
from nextoken.cli.options.text import TextOptions
from nextoken.cli.rendering.terminal import bar, print_json, quoted, show, table, write
from nextoken.probes.prediction import Prediction


def predict(
    source: TextOptions,
    loader: ModelOptions,
    sampling: SamplingOptions,
    top: Annotated[int, typer.Option(min=1, help="How many candidates to list.")] = 10,
    json: Json = False,
) -> None:
    """Show the candidates for the next token.

    The probability is the model's own. "final" is what the token is drawn from, after the penalty and the filters.
    """
    options, text = sampling.keywords(), source.read()
    model = loader.load()
    step = model.predict(source.prompt(model, text), **options)
    if json:
        fields = {name: getattr(step, name) for name in ("token", "text", "seed", "ids")}
        arrays = {name: getattr(step, name) for name in ("logits", "probs", "final")}
        print_json(fields | {"top": list(map(asdict, step.top(top)))} | arrays)
        return
    rows = table("", "token", "id", "logit", "probability", "", "final")
    for candidate in step.shortlist(top):
        chosen = candidate.id == step.token
        rows.add_row(
            ">" * chosen,
            quoted(candidate.text),
            str(candidate.id),
            f"{candidate.logit:.4f}",
            f"{candidate.prob:.4f}",
            bar(candidate.prob),
            f"{candidate.final:.4f}" if candidate.final else "-",
            style="bold" if chosen else None,
        )
    show(rows)
    write(f"\nNext token: {quoted(step.text)}, {_how(step)}.\n")


def _how(step: Prediction) -> str:
    settings, choice = step.sampling, step.choice
    stages = [f"repetition penalty {settings.repetition_penalty:g}"] * (settings.repetition_penalty != 1)
    stages += ["logit bias"] * bool(settings.logit_bias)
    if choice.draw is None:
        return "the highest score" + (f" after {' and '.join(stages)}" if stages else "")
    stages.append(f"temperature {settings.temperature:g}")
    stages += [f"{cut.name.replace('_', '-')} {cut.value:g} (keeps {len(cut.kept)})" for cut in choice.cuts]
    return f"drawn with seed {settings.seed}\nafter {', '.join(stages)}"
