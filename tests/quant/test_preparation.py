"""Preparing `q4`: what it gains, what it weighs, and that it is the same every time."""

from dataclasses import replace
from math import prod

import numpy as np
import pytest
from support.tiny import random_ids, write_tiny

import nextoken
from nextoken.backends.cpu.kernels.isa import choose
from nextoken.backends.cpu.preparation import Preparation
from nextoken.backends.cpu.weights.store import packed_bytes
from nextoken.checkpoint import open_checkpoint
from nextoken.graph.weights import Tensor, Weights
from nextoken.quant import calibration
from nextoken.quant.formats import choose_formats
from nextoken.sampling import log_softmax
from nextoken.system import disk_cache

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 44}
DELTA = {"layer_types": ["linear_attention", "full_attention"], "head_dim": 24, "shared_expert_intermediate_size": 36}
FAMILIES = {
    "llama": {},
    "gpt2": {"max_position_embeddings": 40},  # shorter than a sample text
    "mistral": {"sliding_window": 20},
    "qwen3_5_moe_text": {**EXPERTS, **DELTA, "linear_num_key_heads": 2, "linear_num_value_heads": 2},
}


@pytest.fixture(autouse=True)
def no_cached_weights():
    for entry in disk_cache.entries():
        if entry.kind == "weights":
            (disk_cache.folder() / entry.kind / entry.name).unlink()


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return open_checkpoint(write_tiny(tmp_path_factory.mktemp("llama"), "llama", hidden_size=132), None)


def preparation(checkpoint, weights=None):
    return Preparation(checkpoint.plan, weights or checkpoint.weights, "q4", choose())


def prepare(checkpoint, threads=1, progress=None, weights=None):
    return preparation(checkpoint, weights).run(threads, progress)


def divergence(source, texts):
    exact, quantized = (nextoken.load(source, precision=precision) for precision in ("exact", "q4"))
    pairs = [
        (log_softmax(a), log_softmax(b))
        for ids in texts
        for a, b in zip(exact.logits(ids), quantized.logits(ids), strict=True)
    ]
    return np.mean([np.exp(a) @ (a - b) for a, b in pairs])


@pytest.mark.parametrize("family", FAMILIES)
def test_calibration_brings_a_model_closer(family, tmp_path, monkeypatch):
    folder, texts = write_tiny(tmp_path, family, **FAMILIES[family]), [random_ids(40, seed) for seed in range(30)]
    with monkeypatch.context() as patch:
        patch.setattr(calibration.Calibration, "run", lambda self: None)
        patch.setattr(disk_cache, "write", lambda file, parts: None)
        uncalibrated = divergence(folder, texts)
    assert divergence(folder, texts) < uncalibrated


def test_bytes_do_not_depend_on_threads_or_batches(llama, monkeypatch):
    uncached = replace(llama.weights, stored_digest=None)
    first = prepare(llama, 1, weights=uncached)
    monkeypatch.setattr(calibration, "CACHE_BYTES", 0)
    assert np.array_equal(prepare(llama, 3, weights=uncached).memory, first.memory)


def test_the_second_load_comes_from_the_disk(llama):
    assert preparation(llama).cached() is None
    reports = []
    first = prepare(llama, progress=lambda *report: reports.append(report))
    last = {label: (done, total) for label, done, total in reports}
    assert len(last) == 3
    assert all(done == total for done, total in last.values())
    assert np.array_equal(preparation(llama).cached().memory, first.memory)


@pytest.mark.parametrize("phase", ["Preparing", "Writing", "Calibrating"])
def test_an_interrupted_preparation_leaves_nothing(llama, phase):
    def interrupt(label, done, total):
        if label.startswith(phase) and done > total // 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        prepare(llama, 2, interrupt)
    assert preparation(llama).cached() is None


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("value", [0.0, np.nan])
def test_a_dead_or_broken_matrix_spoils_no_other(llama, value):
    shape = llama.plan.weights["blocks.0.mlp.up"]
    tensors = {**llama.weights.tensors, "blocks.0.mlp.up": Tensor.holding(np.full(shape, value, np.float32))}
    store = prepare(llama, 2, weights=Weights(tensors))
    for name in ("blocks.0.mlp.down", "blocks.1.attn.q"):
        original = tensors[name].floats()
        assert np.linalg.norm(store.floats(name, 0, None) - original) < 0.2 * np.linalg.norm(original)


def test_q4_is_no_larger_than_q4_0():
    checkpoint = open_checkpoint(SMOL, None)
    plan = checkpoint.plan
    bits = {name: 32 if len(shape) == 1 else 8.5 if name == "embed" else 4.5 for name, shape in plan.weights.items()}
    q4_0 = sum(prod(plan.weights[name]) * bits[name] / 8 for name in bits)
    assert packed_bytes(plan, choose_formats(plan, checkpoint.weights, "q4")) <= q4_0
