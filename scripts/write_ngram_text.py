"""Have a model write the text that the static n-gram table is counted from: `python scripts/write_ngram_text.py`.

The model asks its own questions, from an open user turn at temperature 1, and answers them greedily. So the text owes
nothing to any benchmark's prompts.
"""

import argparse
from itertools import count
from pathlib import Path

import nextoken
from nextoken.distillation.corpus import open_user_turn

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
TARGET = Path(__file__).parents[1] / "src/nextoken/engine/speculative/ngram_text.txt"
HEADER = f"Model-written text, not checked for truth: replies by {MODEL}. See scripts/write_ngram_text.py."
TOGETHER = 48


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=50_000)
    parser.add_argument("--threads", type=int)
    options = parser.parse_args()
    model = nextoken.load(MODEL, "q8", threads=options.threads)
    opening = open_user_turn(model.request)
    replies, tokens, seeds = {}, 0, count()
    while tokens < options.tokens:
        sampling = {"temperature": 1, "top_k": 0, "top_p": 1, "max_tokens": 48}
        streams = [model.stream(opening, seed=next(seeds), **sampling) for _ in range(TOGETHER)]
        for stream in streams:
            stream.start()
        prompts = [model.chat_prompt(stream.reply.text) for stream in streams if stream.reply.text.strip()]
        for reply in model.generate_many(prompts, max_tokens=160):
            tokens += replies.setdefault(reply.text.replace("\f", "").strip(), len(reply.ids))
        TARGET.write_text("\n\f".join([HEADER, *replies]) + "\n", encoding="utf-8", newline="\n")
        print(f"{tokens:,} tokens", flush=True)


if __name__ == "__main__":
    main()
