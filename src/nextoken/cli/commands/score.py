"""`nextoken score`: show each token's surprise, and the text's perplexity."""

import math

import numpy as np

from nextoken.cli.options.flags import Json
from nextoken.cli.options.model import ModelOptions
from nextoken.cli.options.text import TextOptions
from nextoken.cli.rendering.terminal import bar, print_json, quoted, show, table, write
from nextoken.errors import PromptError

_FULL_BAR = 20  # bits


def score(source: TextOptions, loader: ModelOptions, json: Json = False) -> None:
    """Show how much each token surprises the model, and the text's perplexity.

    Surprise is -log2 of the token's probability, in bits. The first token has nothing before it, and so no score.
    """
    text = source.read()
    model = loader.load()
    ids = model.request.prompt(source.prompt(model, text))
    if len(ids) < 2:
        raise PromptError("Scores start at the second token, and this text has only one. Give a longer text.")
    logprobs = model.score(ids)
    tokens = [model.tokenizer.token_text(id) for id in ids]
    mean = -logprobs.mean(dtype=np.float64)
    with np.errstate(over="ignore"):
        perplexity = np.exp(mean)
    if json:
        print_json({"ids": ids, "tokens": tokens, "logprobs": logprobs, "perplexity": perplexity})
        return
    rows = table("token", "id", "probability", "surprise", "")
    rows.add_row(quoted(tokens[0]), str(ids[0]))
    for token, id, logprob in zip(tokens[1:], ids[1:], logprobs.tolist(), strict=True):
        bits = abs(logprob) / math.log(2)
        rows.add_row(quoted(token), str(id), f"{math.exp(logprob):.4f}", f"{bits:.2f}", bar(bits / _FULL_BAR))
    show(rows)
    write(f"\nPerplexity {perplexity:.2f}: {mean / math.log(2):.2f} bits a token, over {len(logprobs)} scored.\n")
