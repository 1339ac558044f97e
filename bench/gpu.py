"""Test the cuda back end on this machine's device, then time it beside compiled bfloat16 transformers.

    python -m bench.gpu [--skip-tests] [--json FILE] [NAME ...]

Weights are random, in the shapes of published models. The exit status is 1 if a test fails or a target is missed.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import NamedTuple

import torch
from transformers import AutoModelForCausalLM, StaticCache

import nextoken
from bench.shapes import SHAPES, write_checkpoint
from bench.stats import seconds

SMOL = {"model_type": "llama", "vocab_size": 49_152, "head_dim": 64, "max_position_embeddings": 8192}
SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
MODELS = {
    "SmolLM2-135M": SMOL | dict(zip(SIZES, (576, 1536, 30, 9, 3), strict=True)),
    "SmolLM2-1.7B": SMOL | dict(zip(SIZES, (2048, 8192, 24, 32, 32), strict=True)),
    "Llama-3.2-1B": SHAPES["Llama-3.2-1B"],
}
FLOORS = {("Llama-3.2-1B", "decode"): 700}  # tokens a second, on an H100
WARM_UPS = 3  # both engines compile on the first run and record their graphs on the second

Prompts = list[list[int]]


class Sizes(NamedTuple):
    batch: int = 32
    prompt: int = 32
    new: int = 256
    prefill: int = 2048
    rounds: int = 5


class Row(NamedTuple):
    task: str
    ours: float  # tokens a second
    theirs: float
    target: float  # for ours over theirs


class Transformers:
    """A static cache and a compiled step in a bare loop: no `generate`, no penalty, and no wait for each token."""

    def __init__(self, folder: Path, device: str, compiler: Callable) -> None:
        self.model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).to(device).eval()
        self._device, self._compiled = device, compiler(self._step)
        self._caches: dict[tuple[int, int], StaticCache] = {}
        self.first_token_at = 0.0

    def _step(self, ids: torch.Tensor, positions: torch.Tensor, cache: StaticCache | None) -> torch.Tensor:
        out = self.model(ids, position_ids=positions, cache=cache, use_cache=cache is not None, logits_to_keep=1)
        return out.logits.argmax(-1)

    @torch.no_grad()
    def generate(self, prompts: Prompts, count: int) -> Prompts:
        ids, length = torch.tensor(prompts, device=self._device), len(prompts[0])
        if (size := (len(prompts), length + count)) not in self._caches:
            self._caches[size] = StaticCache(config=self.model.config, max_cache_len=length + count)
        cache = self._caches[size]
        cache.reset()
        tokens = [self._step(ids, torch.arange(length, device=self._device)[None], cache)]
        tokens[0].cpu()
        self.first_token_at = perf_counter()
        position = torch.tensor([[length]], device=self._device)
        for _ in range(count - 1):
            tokens.append(self._compiled(tokens[-1], position, cache).clone())  # a graph overwrites its result
            position = position + 1
        return torch.cat(tokens, 1).tolist()

    def decode(self, prompts: Prompts, steps: int) -> float:
        self.generate(prompts, steps + 1)
        return perf_counter() - self.first_token_at

    @torch.no_grad()
    def prefill(self, prompts: Prompts) -> float:
        """Compiled, and with no cache to fill: that is its quickest way, since attention then needs no mask."""
        ids = torch.tensor(prompts, device=self._device)
        return seconds(lambda: self._compiled(ids, None, None).tolist())


def our_decode(model: nextoken.Model, prompts: Prompts, steps: int) -> float:
    """Seconds from every sequence's first token to the last, with the default penalty, sampler and detokeniser."""
    engine = model.engine
    sequences = [engine.submit(model.request(prompt, max_tokens=steps + 1, ignore_end=True)) for prompt in prompts]
    engine.step()
    assert all(len(it.tokens) == len(it.request.prompt) + 1 for it in sequences), "one step reads all the prompts"
    start = perf_counter()
    while engine.busy:
        engine.step()
    elapsed = perf_counter() - start
    for sequence in sequences:
        if sequence.error:
            raise sequence.error
    return elapsed


def compare(model: nextoken.Model, peer: Transformers, sizes: Sizes) -> list[Row]:
    """The engines take turns on the same fresh prompts. Each figure is a median."""

    def row(task: str, target: float, shape: tuple[int, int], tokens: int, *timers: Callable[[Prompts], float]) -> Row:
        rounds = []
        for _ in range(WARM_UPS + sizes.rounds):
            prompts = [random.choices(range(model.tokenizer.size), k=shape[1]) for _ in range(shape[0])]
            rounds.append([tokens / timer(prompts) for timer in timers])
        ours, theirs = map(median, zip(*rounds[WARM_UPS:], strict=True))
        return Row(task, ours, theirs, target)

    def our_prefill(prompts: Prompts) -> float:
        return seconds(lambda: model.generate(prompts[0], max_tokens=1))

    decoders = partial(our_decode, model, steps=sizes.new), partial(peer.decode, steps=sizes.new)
    return [
        row("decode", 2.0, (1, sizes.prompt), sizes.new, *decoders),
        row(f"decode, batch {sizes.batch}", 1.5, (sizes.batch, sizes.prompt), sizes.batch * sizes.new, *decoders),
        row(f"prefill {sizes.prefill}", 1.0, (1, sizes.prefill), sizes.prefill, our_prefill, peer.prefill),
    ]


def measure(name: str) -> list[Row]:
    torch.compiler.reset()
    with tempfile.TemporaryDirectory() as parent:
        write_checkpoint(folder := Path(parent) / name, MODELS[name])
        model = nextoken.load(folder, backend="cuda", precision="bf16", context=4096, cache_bytes=8 << 30)
        compiler = partial(torch.compile, mode="reduce-overhead", fullgraph=True, dynamic=False)
        return compare(model, Transformers(folder, "cuda", compiler), Sizes())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(MODELS)}; all by default")
    parser.add_argument("--skip-tests", action="store_true")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures here")
    arguments = parser.parse_args()
    for name in set(arguments.names) - set(MODELS):
        parser.error(f"{name} is not one of {', '.join(MODELS)}")
    try:
        print(device := nextoken.load("toy", backend="cuda", cache_bytes=1 << 20).info()["gpu"], flush=True)
    except nextoken.NextokenError as error:
        sys.exit(str(error))
    if not arguments.skip_tests:
        tests, environment = [sys.executable, "-m", "pytest", "tests/cuda"], os.environ | {"NEXTOKEN_TEST_GPU": "1"}
        if subprocess.call(tests, cwd=Path(__file__).parents[1], env=environment):
            return 1

    results = []
    print(f"{'tokens a second':32}{'nextoken':>10}{'transformers':>14}{'ratio':>7}{'target':>8}")
    for name in arguments.names or MODELS:
        for row in measure(name):
            ratio = row.ours / row.theirs
            met = ratio >= row.target and row.ours >= FLOORS.get((name, row.task), 0)
            results.append({"gpu": device, "model": name, **row._asdict(), "met": met})
            figures = f"{row.ours:10,.0f}{row.theirs:14,.0f}{ratio:7.2f}{row.target:8.1f}"
            print(f"{name:14}{row.task:18}{figures}  {'met' if met else 'MISSED'}", flush=True)
            if arguments.json:
                arguments.json.write_text(json.dumps(results, indent=2))
    return int(not all(result["met"] for result in results))


if __name__ == "__main__":
    sys.exit(main())
