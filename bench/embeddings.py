"""Time all-MiniLM-L6-v2 beside ONNX Runtime and OpenVINO, on passages of mixed length, tokenizing included."""

import argparse
import random
import sys
from contextlib import ExitStack, closing
from functools import partial
from importlib.resources import files
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from bench.engines.process import Worker
from bench.stats import figure, interleave, markdown_table
from bench.subject import UnavailableError

MODEL, GRAPHS = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
ADAPTERS = "bench.engines.embedders"
BASELINE = "ONNX Runtime float32"
PEERS = [
    *(("ONNX Runtime", "OnnxRuntime", precision) for precision in ("float32", "float32 fused", "int8", "int8 fused")),
    *(("OpenVINO", "OpenVino", precision) for precision in ("FP32", "BF16", "FP16", "INT8")),
]
BATCH_SIZES = (1, 4, 16)
WORDS = (8, 160)  # in a passage


def passages(text: str, count: int, seed: int) -> list[str]:
    words, draw = text.split(), random.Random(seed)
    starts = (draw.randrange(len(words) - WORDS[1]) for _ in range(count))
    return [" ".join(words[start : start + draw.randint(*WORDS)]) for start in starts]


def engines(options: argparse.Namespace, tokenizer: str, samples: list[str]) -> dict[str, tuple[partial, list[dict]]]:
    """By name: how to start each, and the ways of batching to try."""
    threads, found = options.threads, {}
    for precision in options.precisions:
        settings = {"source": MODEL, "precision": precision, "threads": threads}
        found[f"nextoken {precision}"] = partial(Worker, sys.executable, f"{ADAPTERS}:Ours", settings, {}), [{}]
    batchings = [{"size": size, "streams": streams} for streams in sorted({1, threads}) for size in BATCH_SIZES]
    shared = {"tokenizer": tokenizer, "threads": threads, "samples": samples}
    for name, adapter, precision in PEERS if options.peers else ():
        graph = hf_hub_download(GRAPHS, "onnx/model_quantized.onnx" if precision == "int8" else "onnx/model.onnx")
        settings = {"graph": graph, "precision": precision, **shared}
        found[f"{name} {precision}"] = partial(Worker, options.peers, f"{ADAPTERS}:{adapter}", settings, {}), batchings
    return found


def best_batching(worker: Worker, batchings: list[dict], texts: list[str], clock: str) -> dict:
    for batching in {batching.get("streams"): batching for batching in batchings}.values():
        worker.speed(texts[:8], **batching)  # compiles
    return min(batchings, key=lambda batching: worker.speed(texts, **batching)[clock])


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.embeddings", description=__doc__)
    parser.add_argument("--peers", help="a Python with onnx, onnxruntime, sympy, openvino, nncf and tokenizers<1")
    parser.add_argument("--precisions", nargs="+", default=["exact", "q8"])
    parser.add_argument("--text", type=Path, help="running text to cut passages from; by default, a model-written one")
    parser.add_argument("--passages", type=int, default=24)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--clock", choices=["wall", "cpu"], default="wall", help="cpu suits one thread on a busy machine"
    )
    options = parser.parse_args()

    text = (options.text or files("nextoken.engine.speculative") / "ngram_text.txt").read_text("utf-8")
    texts, clock = passages(text, options.passages, 0), options.clock
    tokenizer = Tokenizer.from_file(path := hf_hub_download(MODEL, "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(256)
    tokens = sum(len(tokenizer.encode(text)) for text in texts)

    with ExitStack() as stack:
        running: dict[str, tuple[Worker, dict]] = {}
        for name, (start, batchings) in engines(options, path, passages(text, 64, 1)).items():
            try:
                with closing(start()) as trial:  # apart, so that the timed process has the memory of one batching
                    batching = best_batching(trial, batchings, texts, clock) if batchings[1:] else batchings[0]
                    trial.speed(texts[:8], **batching)
                running[name] = stack.enter_context(closing(start())), batching
            except UnavailableError as error:
                print(f"{name} is left out: {str(error).strip().splitlines()[-1]}", file=sys.stderr)

        def run(name: str, copies: int = 1) -> dict[str, float]:
            return running[name][0].speed(texts * copies, **running[name][1])

        vectors = {name: np.array(worker.batch(texts, **batching)) for name, (worker, batching) in running.items()}
        speeds = interleave({name: lambda name=name: tokens / run(name)[clock] for name in running}, options.rounds)
        baseline, rows = vectors.get(BASELINE, next(iter(vectors.values()))), []
        for name, (_, batching) in running.items():
            distances, once, tenfold = np.linalg.norm(vectors[name] - baseline, axis=1), run(name), run(name, 10)
            rows.append(
                [
                    name,
                    "{size} x {streams}".format(**batching) if batching else "",
                    str(speeds[name]),
                    f"{distances.mean():.2g}; {distances.max():.2g}",
                    figure(tenfold[clock] * speeds[name].median / tokens),
                    f"{once['peak'] / 1e6:.1f}; {tenfold['peak'] / 1e6:.1f}",
                ]
            )
    print(f"{len(texts)} passages, {tokens:,} tokens, {options.threads} threads, by the {clock} clock\n")
    header = ["", "batch x streams", "tokens a second", "distance from float32: mean; most", "time at 10x"]
    print(markdown_table([*header, "peak MB: 1x; 10x"], rows, labels=2))


if __name__ == "__main__":
    main()
