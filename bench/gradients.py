"""Time attribution patching of all of GPT-2's heads beside TransformerLens, in float32 on the same threads."""

import argparse
import time
from collections import defaultdict
from contextlib import suppress
from functools import partial

import numpy as np

import nextoken
from bench.stats import figure, interleave, markdown_table
from bench.tracing import MODEL, peers
from examples.ioi_circuit import ioi_prompts

HOOK = "attn.hook_z"


def ours(model: nextoken.Model, task: list[list]) -> np.ndarray:
    """Each head's mean effect: [layers, heads]."""
    sweep = model.sweep(*task, hook=HOOK, over="heads", method="gradient")
    return sweep.scores - sweep.baseline


def theirs(lens, task: list[list], batch_size: int, by_hand: bool) -> np.ndarray:
    """With frozen weights, and batches of one length, so that nothing is padded.

    `by_hand` also stops before the model's head, and applies two rows of it at the last position.
    """
    import torch

    layers, lengths = lens.cfg.n_layers, defaultdict(list)
    for row in zip(*task, strict=True):
        lengths[len(row[0])].append(row)
    batches = [rows[at : at + batch_size] for rows in lengths.values() for at in range(0, len(rows), batch_size)]

    def run(ids, tokens, others):
        values, streams = [], []

        def keep(value, hook):
            values.append(value.requires_grad_(torch.is_grad_enabled()))
            return value

        def stop(stream, hook):
            streams.append(stream)
            raise StopIteration

        hooks = [(f"blocks.{layer}.{HOOK}", keep) for layer in range(layers)]
        if by_hand:
            with lens.hooks([*hooks, (f"blocks.{layers - 1}.hook_resid_post", stop)]), suppress(StopIteration):
                lens(ids)
            directions = (lens.W_U[:, tokens] - lens.W_U[:, others]).T
            return values, (lens.ln_final(streams[0][:, -1:])[:, 0] * directions).sum(1)
        logits, rows = lens.run_with_hooks(ids, fwd_hooks=hooks)[:, -1], torch.arange(len(ids))
        return values, logits[rows, tokens] - logits[rows, others]

    effects = torch.zeros(layers, lens.cfg.n_heads)
    for batch in batches:
        prompts, sources, *answers = map(torch.tensor, zip(*batch, strict=True))
        new, _ = run(sources, *answers)
        with torch.enable_grad():
            old, metric = run(prompts, *answers)
            gradients = torch.autograd.grad(metric.sum(), old)
        for layer in range(layers):
            effects[layer] += ((new[layer] - old[layer]) * gradients[layer]).sum((0, 1, 3))
    return effects.numpy() / len(task[0])


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.gradients", description=__doc__)
    parser.add_argument("--prompts", type=int, default=100)
    parser.add_argument("--batch-sizes", type=int, nargs="*", default=[10, 25, 100], help="for TransformerLens")
    parser.add_argument("--by-hand", action="store_true", help="also time TransformerLens with the head cut short")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--processor-time", action="store_true", help="in place of wall time, for a busy machine")
    options = parser.parse_args()
    clock = time.process_time if options.processor_time else time.perf_counter

    load = partial(nextoken.load, MODEL, threads=options.threads, speculate=False)
    encode = load().encode
    prompts, sources, tokens, others = (list(map(encode, column)) for column in ioi_prompts(options.prompts))
    task = [prompts, sources, [id for (id,) in tokens], [id for (id,) in others]]
    results: dict[str, np.ndarray] = {}

    def timed(name: str, prepare) -> float:
        work = prepare()
        work([[[1, 2, 3]], [[1, 4, 5]], [6], [7]])  # to warm up
        start = clock()
        results[name] = work(task)
        return clock() - start

    contenders = {"nextoken": lambda: partial(ours, load())}  # a new model, so that its prefix cache is empty
    for name, lens in peers(options.threads):
        lens.requires_grad_(False)
        for size in options.batch_sizes:
            for by_hand in (False, True)[: 1 + options.by_hand]:
                work = partial(theirs, lens, batch_size=size, by_hand=by_hand)
                contenders[f"{name}, batches of {size}" + ", by hand" * by_hand] = lambda work=work: work
    times = interleave({name: partial(timed, name, each) for name, each in contenders.items()}, options.rounds)
    own, rows = times["nextoken"].median, []
    for name, taken in times.items():
        error = np.abs(results[name] - results["nextoken"]).max() / np.abs(results[name]).max()
        rows.append([name, str(taken), f"{figure(taken.median / own)}x", f"{error:.0e}"])
    print(markdown_table(["", "seconds", "nextoken's lead", "difference in results"], rows))


if __name__ == "__main__":
    main()
