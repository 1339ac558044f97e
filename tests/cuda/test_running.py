"""Draft tokens, graphs, ragged batches, and what is refused."""

import numpy as np
import pytest
import torch
from support.synthetic import segment
from support.tiny import random_ids, write_tiny

import nextoken
from nextoken.engine.stream import Stream
from nextoken.errors import CapacityError, OptionError, PromptError
from nextoken.graph.edits import Edits


@pytest.fixture
def pair(tiny, load):
    return load(tiny("small")), nextoken.load(tiny("small"), backend="reference")


@pytest.mark.parametrize("options", [{"repetition_penalty": 1.3}, {"seed": 5}])
def test_a_ragged_batch_across_a_page(pair, options):
    prompts = [random_ids(60), random_ids(3, seed=1)]
    got, expected = (it.generate_many(prompts, max_tokens=8, ignore_end=True, **options) for it in pair)
    assert got == expected


def test_draft_tokens_change_no_bit(tiny, load):
    def run(speculate):
        model, rows = load(tiny("small"), speculate=speculate), []
        request = model.request([7] * 60, max_tokens=8, logit_bias={7: 100}, ignore_end=True)
        request.on_choice = lambda sampler, logits, token: rows.append(logits.copy())
        return Stream(model.engine, request).reply.drafted_tokens, np.stack(rows)

    (drafted, got), (_, expected) = run(True), run(False)
    assert drafted > 0
    np.testing.assert_array_equal(got, expected)


def test_running_out_of_memory_leaves_the_model_usable(pair, on_device, monkeypatch):
    model, reference = pair

    def too_much(shape, dtype):
        if on_device:
            return torch.empty(1 << 45, device="cuda")
        raise torch.OutOfMemoryError

    with monkeypatch.context() as patch:
        patch.setattr(model.engine.backend.device, "empty", too_much)
        with pytest.raises(CapacityError, match=r"GPU has too little memory for this step.*cache_bytes"):
            model.generate("Hello", max_tokens=2)
    assert model.generate("Hello", max_tokens=2) == reference.generate("Hello", max_tokens=2)


@pytest.mark.parametrize(
    "bad", [segment([258], 0, [0]), segment([1], 64, [0]), segment([1], 0, [1 << 30]), segment([1], 256, [0] * 5)]
)
def test_no_kernel_is_given_a_bad_address(tiny, load, bad):
    engine = load(tiny("small")).engine
    with pytest.raises(PromptError):
        engine.backend.step(engine.editor.prepare(Edits()), [bad])


def test_unsupported_layers_are_refused_by_name_and_run_on_the_cpu(tmp_path):
    folder = write_tiny(tmp_path, "qwen3_moe", num_experts=3, num_experts_per_tok=2, moe_intermediate_size=8)
    with pytest.raises(OptionError, match="does not run experts"):
        nextoken.load(folder, backend="cuda")
    assert "does not run experts" in nextoken.load(folder).info()["gpu"]


def test_auto_stays_on_the_cpu_and_says_why():
    info = nextoken.load("toy").info()
    assert info["backend"] == "cpu"
    assert "untested on hardware" in info["gpu"]


def test_a_missing_device_is_named(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(OptionError, match=r"built without CUDA|no NVIDIA device"):
        nextoken.load("toy", backend="cuda")


def test_q6_is_refused_by_name():
    with pytest.raises(OptionError, match=r"q6 in whole bytes.*Use q8"):
        nextoken.load("toy", "q6", "cuda")
