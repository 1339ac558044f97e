"""Time speculative decoding on and off where it has least to gain: sampling, Spanish, code and many clients."""

import argparse
import sys
import time
from functools import partial

import nextoken
from bench.stats import interleave, markdown_table
from bench.subject import Subject

# Model-written, and not among the questions that the n-gram table was counted from.
SPANISH = (
    "Explica por qué el cielo es azul durante el día y rojo al atardecer.",
    "Escribe una carta a tu casero para pedirle que arregle la calefacción.",
    "¿Qué debería visitar en Sevilla en dos días? Responde en español.",
    "Cuenta un cuento breve sobre una niña que encuentra un mapa antiguo.",
)
CODE = (
    "Write a Python function that merges overlapping intervals.",
    "Write a JavaScript class for a least-recently-used cache.",
    "Write a C program that counts the lines and words of its input.",
    "Write an SQL query for each customer's three largest orders, and explain it.",
)
TOPICS = ("canals", "bees", "glass", "maps", "tea", "comets", "bridges", "paper")
ENGLISH = tuple(
    ask.format(topic) for ask in ("Write a short history of {}.", "Teach a child about {}.") for topic in TOPICS
)
SAMPLED = {"temperature": 0.8, "seed": 1}
CASES = {  # the prompts, how many run at once, and the options
    "sampled": (ENGLISH[:4], 1, SAMPLED),
    "Spanish": (SPANISH, 1, {}),
    "Spanish, sampled": (SPANISH, 1, SAMPLED),
    "code": (CODE, 1, {}),
    **{f"{clients} clients": (ENGLISH[: max(clients, 4)], clients, {}) for clients in (2, 4, 8, 16)},
}


def rate(model: nextoken.Model, case: str, tokens: int, written: set[str]) -> float:
    """Reply tokens a second. After the first round the prompts are in the prefix cache."""
    questions, clients, options = CASES[case]
    prompts = [model.chat_prompt(question) for question in questions]
    start, ids = time.perf_counter(), []
    for first in range(0, len(prompts), clients):
        replies = model.generate_many(
            prompts[first : first + clients], max_tokens=tokens, repetition_penalty=1.1, **options
        )
        ids += [reply.ids for reply in replies]
    elapsed = time.perf_counter() - start
    written.add(str(ids))
    return sum(map(len, ids)) / elapsed


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.drafting", description=__doc__)
    parser.add_argument("--model", default="135M", help="a hub id, a folder or a SmolLM2-Instruct size")
    parser.add_argument("--precision", default="q8")
    parser.add_argument("--draft", help="a smaller model's hub id or folder, or head")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--tokens", type=int, default=64, help="the longest reply")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    load = partial(nextoken.load, Subject(options.model, []).source, options.precision)
    models, rows = {"off": load(speculate=False), "on": load(draft=options.draft)}, []
    models["on"].warm()
    for case in options.cases:
        for model in models.values():
            rate(model, case, 1, set())
        written: set[str] = set()
        work = {name: partial(rate, model, case, options.tokens, written) for name, model in models.items()}
        off, on = interleave(work, options.rounds).values()
        if len(written) > 1:
            sys.exit(f"{case}: the replies differ")
        rows.append([case, str(off), str(on), f"{on.median / off.median:.2f}"])
    print(markdown_table(["tokens/s", "off", "on", "on over off"], rows))


if __name__ == "__main__":
    main()
