"""Time `score`, schemas, log-probabilities and a first reply on an empty disk cache, each beside plain work."""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial

import nextoken
from bench.dialects import CHAT
from bench.drafting import ENGLISH
from bench.engines.process import child_environment
from bench.serving import Server
from bench.stats import Summary, interleave, markdown_table, seconds, summarise
from bench.subject import Subject
from nextoken.speed import prefill_rate

PROMPT_TOKENS, REPLY_TOKENS = 512, 96
RECIPE = "Give a recipe for pancakes as JSON, with the keys title, minutes, ingredients and steps."
TEXTS = {"type": "array", "items": {"type": "string"}}
FIELDS = {"title": {"type": "string"}, "minutes": {"type": "integer"}, "ingredients": TEXTS, "steps": TEXTS}
SCHEMA = {"type": "object", "properties": FIELDS, "required": list(FIELDS), "additionalProperties": False}
REPLY_TWICE = """
import json, sys, nextoken
from bench.features import reply_rate
model = nextoken.load(*sys.argv[1:3])
first = reply_rate(model, sys.argv[3])
model.warm()
print(json.dumps([first, reply_rate(model, sys.argv[3])]))
"""

Pair = tuple[Summary, Summary]  # with the feature, and without


def reply_rate(model: nextoken.Model, question: str, **options: object) -> float:
    """Tokens a second from the first to the last."""
    stream = model.stream_chat(question, max_tokens=REPLY_TOKENS, **options)
    next(stream)
    start = time.perf_counter()
    return (len(stream.reply.ids) - 1) / (time.perf_counter() - start)


def _compare(with_it: Callable[[], float], without: Callable[[], float], rounds: int) -> Pair:
    interleave(work := {"with": with_it, "without": without}, 1)
    return tuple(interleave(work, rounds).values())


def score(source: str, precision: str, rounds: int) -> Pair:
    """Against a prefill, which applies the head to one token only."""
    model = nextoken.load(source, precision, speculate=False)

    def scoring() -> float:
        return PROMPT_TOKENS / seconds(
            partial(model.score, random.choices(range(model.tokenizer.size), k=PROMPT_TOKENS))
        )

    return _compare(scoring, partial(prefill_rate, model, PROMPT_TOKENS), rounds)


def schema(source: str, precision: str, rounds: int) -> Pair:
    model = nextoken.load(source, precision)
    model.warm()
    return _compare(partial(reply_rate, model, RECIPE, json_schema=SCHEMA), partial(reply_rate, model, RECIPE), rounds)


def logprobs(source: str, precision: str, rounds: int) -> Pair:
    """The top 20 of each token, streamed over HTTP."""
    scored = CHAT._replace(body=lambda *asked: CHAT.body(*asked) | {"logprobs": True, "top_logprobs": 20})
    command = [sys.executable, "-m", "nextoken", "serve", "-m", source, "--precision", precision]
    with closing(Server(command, {})) as server:
        server.ready()

        def rate(dialect: object) -> float:
            start = time.perf_counter()
            return server.chat(ENGLISH[0], REPLY_TOKENS, dialect).new_tokens / (time.perf_counter() - start)

        with server.awake():
            return _compare(partial(rate, scored), partial(rate, CHAT), rounds)


def first_reply(source: str, precision: str, rounds: int) -> Pair:
    """A new process with an empty disk cache, against the same reply after `warm`."""
    rates = []
    for question in ENGLISH[:rounds]:
        with tempfile.TemporaryDirectory() as empty:
            command = [sys.executable, "-c", REPLY_TWICE, source, precision, question]
            rates.append(json.loads(subprocess.check_output(command, env=child_environment({"NEXTOKEN_CACHE": empty}))))
    return tuple(map(summarise, zip(*rates, strict=True)))


def main() -> None:
    features = {feature.__name__: feature for feature in (score, schema, logprobs, first_reply)}
    parser = argparse.ArgumentParser("python -m bench.features", description=__doc__)
    parser.add_argument("--model", default="135M", help="a hub id, a folder or a SmolLM2-Instruct size")
    parser.add_argument("--precisions", nargs="+", default=["exact", "q8"])
    parser.add_argument("--features", nargs="+", choices=features, default=list(features))
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    rows = []
    for name in options.features:
        for precision in options.precisions:
            with_it, without = features[name](Subject(options.model, []).source, precision, options.rounds)
            rows.append([name, precision, str(with_it), str(without), f"{with_it.median / without.median:.2f}"])
    print(markdown_table(["tokens/s", "precision", "with", "without", "kept"], rows, labels=2))


if __name__ == "__main__":
    main()
