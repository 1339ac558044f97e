"""Time decode and prefill with and without a random LoRA adapter that peft makes on all linear layers."""

import argparse
import tempfile
import time
from collections.abc import Callable
from functools import partial

import numpy as np

import nextoken
from bench.stats import interleave, markdown_table

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT_TOKENS, NEW_TOKENS = 128, 48
RANDOM = np.random.default_rng(0)


def write_adapter(source: str, rank: int, folder: str) -> None:
    import peft
    import torch
    import transformers

    torch.manual_seed(0)
    config = peft.LoraConfig(r=rank, lora_alpha=1, target_modules="all-linear", init_lora_weights=False)
    peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(source), config).save_pretrained(folder)


def decode(model: nextoken.Model, clock: Callable[[], float]) -> float:
    start = clock()
    model.generate([1000], max_tokens=NEW_TOKENS, ignore_end=True, temperature=0)
    return NEW_TOKENS / (clock() - start)


def prefill(model: nextoken.Model, clock: Callable[[], float]) -> float:
    prompt, start = RANDOM.integers(1000, 20000, PROMPT_TOKENS).tolist(), clock()  # a new one, so nothing is cached
    model.generate(prompt, max_tokens=1, temperature=0)
    return PROMPT_TOKENS / (clock() - start)


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.adapters", description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--precisions", nargs="+", default=["exact", "q8"])
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--threads", type=int, default=2, help="with 1, processor time is measured")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    clock, rows = time.thread_time if options.threads == 1 else time.perf_counter, []
    with tempfile.TemporaryDirectory() as folder:
        write_adapter(options.model, options.rank, folder)
        for precision in options.precisions:
            load = partial(nextoken.load, options.model, precision, threads=options.threads, speculate=False)
            models = {"base": load(), "adapted": load(adapter=folder)}
            for measure in (decode, prefill):
                work = {name: partial(measure, model, clock) for name, model in models.items()}
                interleave(work, 1)  # compiles the kernels
                base, adapted = interleave(work, options.rounds).values()
                kept = f"{adapted.median / base.median:.0%}"
                rows.append([f"{measure.__name__}, {precision}", str(base), str(adapted), kept])
    print(markdown_table(["tokens/s", "base", f"rank {options.rank}", "kept"], rows))


if __name__ == "__main__":
    main()
