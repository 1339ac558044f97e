"""`nextoken decisions`: say who decided each generated token."""

from dataclasses import asdict

from nextoken.cli.options.flags import Json
from nextoken.cli.options.model import ModelOptions
from nextoken.cli.options.patching import PatchOptions
from nextoken.cli.options.reply import MaxTokens
from nextoken.cli.options.sampling import SamplingOptions
from nextoken.cli.options.text import TextOptions
from nextoken.cli.rendering.decisions import show_decisions
from nextoken.cli.rendering.terminal import print_json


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
