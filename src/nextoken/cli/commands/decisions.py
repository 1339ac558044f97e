"""nextoken decisions"""

from collections import Counter
from dataclasses import asdict
from typing import Annotated

import typer

from nextoken.cli.options import Json, ModelOptions, SamplingOptions, TextOptions
from nextoken.cli.patching import PatchOptions
from nextoken.cli.rendering.terminal import print_json, quoted, show, table, write
from nextoken.probes import Trace

MaxTokens = Annotated[int, typer.Option(min=1, help="The longest reply.")]


def decisions(
    source: TextOptions,
    loader: ModelOptions,
    sampling: SamplingOptions,
    patching: PatchOptions,
    max_tokens: MaxTokens = 32,
    json: Json = False,
) -> None:
    """Generate, and say who decided each token: the model, the penalty or the draw.

    Rank, probability and entropy (in nats) are the model's own. "cut" is the probability that the filters removed.
    """
    options, text, patches = sampling.keywords(), source.read(), patching.patches()
    model = loader.load()
    run = model.trace(source.prompt(model, text), [], patches, max_tokens=max_tokens, start=-1, **options)
    if json:
        print_json({"reply": run.reply and asdict(run.reply), "decisions": list(map(asdict, run.decisions))})
    else:
        show_decisions(run)


def show_decisions(run: Trace) -> None:
    words = ("token", "by", "instead of")
    rows = table("token", "by", "rank", "probability", "entropy", "cut", "instead of", left=words)
    for one in run.decisions:
        numbers = str(one.rank), f"{one.prob:.4f}", f"{one.entropy:.2f}", f"{one.cut:.4f}"
        rows.add_row(quoted(one.text), one.by, *numbers, quoted(one.favourite_text) * (one.rank > 1))
    show(rows)
    counts = Counter(one.by for one in run.decisions)
    seed = "" if run.sampling.seed is None else f" Seed {run.sampling.seed}."
    write(f"\nThe model decided {counts['model']}, the penalty {counts['penalty']}, the draw {counts['draw']}.{seed}\n")
    if run.reply:
        write(f"Reply: {quoted(run.reply.text)} (stopped by {run.reply.stopped_by})\n")
