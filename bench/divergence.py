"""Mean KL to a float32 baseline, on the tokens and positions and by the formula of llama-perplexity.

The baseline is kept in llama-perplexity's own file format, so both engines are held to the very same numbers.
"""

import os
import re
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bench.subject import UnavailableError

MAGIC = b"_logits_"
FLOOR = 16.0  # log-probabilities under -FLOOR are left out of the sum
LEVELS = 65535

Logits = Callable[[list[int]], np.ndarray]  # ids → [tokens, vocabulary]


@dataclass(frozen=True)
class Divergence:
    kl: float  # mean, in nats
    agreement: float  # share of positions with the same top token


def scored(length: int) -> slice:
    """The positions whose logits count: the second half of a chunk, less the last."""
    return slice(length // 2, length - 1)


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def _record(vocabulary: int) -> np.dtype:
    """One position: its log-probabilities are `least + scale * levels`."""
    return np.dtype([("scale", "<f4"), ("least", "<f4"), ("levels", "<u2", vocabulary + vocabulary % 2)])


def write_baseline(path: Path, ids: np.ndarray, logits: Logits) -> None:
    """Store the log-probabilities that `logits` gives on `ids`, which is [chunks, length]."""
    chunks, length = ids.shape
    unfinished = path.with_suffix(".part")
    with unfinished.open("wb") as file:
        for number, chunk in enumerate(ids):
            log_probs = log_softmax(logits(chunk.tolist())[scored(length)])
            vocabulary = log_probs.shape[1]
            if number == 0:
                file.write(MAGIC + np.array([length, vocabulary, chunks, *ids.ravel()], "<i4").tobytes())
            most = log_probs.max(axis=1, keepdims=True)
            least = np.maximum(log_probs.min(axis=1, keepdims=True), most - FLOOR)
            scale = (most - least) / LEVELS
            records = np.zeros(len(log_probs), _record(vocabulary))
            records["scale"], records["least"] = scale[:, 0], least[:, 0]
            records["levels"][:, :vocabulary] = np.rint((log_probs - least) / scale).clip(0, LEVELS)
            file.write(records.tobytes())
    os.replace(unfinished, path)


def divergence(baseline: Path, logits: Logits, chunks: int | None = None) -> Divergence:
    """How far `logits` is from the baseline, over its first `chunks` chunks (all of them by default)."""
    with baseline.open("rb") as file:
        file.seek(len(MAGIC))
        length, vocabulary, stored = np.fromfile(file, "<i4", 3).tolist()
        ids = np.fromfile(file, "<i4", stored * length).reshape(stored, length)
        kls, matches = [], []
        for chunk in ids[:chunks]:
            ours = log_softmax(logits(chunk.tolist())[scored(length)])
            records = np.fromfile(file, _record(vocabulary), len(ours))
            base = records["least"][:, None] + records["scale"][:, None] * records["levels"][:, :vocabulary]
            kls.append((np.exp(base) * (base - ours)).sum(axis=1, where=base > -FLOOR, dtype=np.float64))
            matches.append(base.argmax(axis=1) == ours.argmax(axis=1))
    return Divergence(float(np.mean(kls)), float(np.mean(matches)))


def llama_divergence(baseline: Path, program: Path, gguf: Path, threads: int) -> Divergence:
    """The same measure, taken by llama-perplexity on a GGUF file."""
    length = np.fromfile(baseline, "<i4", 1, offset=len(MAGIC))[0]
    command = [program, "-m", gguf, "-t", threads, "-c", length, "-b", length, "-fa", "on"]
    command += ["--kl-divergence", "--kl-divergence-base", baseline]
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
    found = re.search(r"Mean +KLD: +(\S+).*Same top p: +(\S+)", result.stdout, re.DOTALL)
    if not found:
        raise UnavailableError(f"{program} gave no KL divergence:\n{result.stderr[-1000:]}")
    return Divergence(float(found[1]), float(found[2]) / 100)


def float32_logits(source: str, threads: int) -> Logits:
    """The baseline model: transformers in float32."""
    import torch
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(threads)
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    return torch.inference_mode()(lambda ids: model(torch.tensor([ids]), use_cache=False).logits[0].numpy())
