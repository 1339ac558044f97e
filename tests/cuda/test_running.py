"""Running ahead, graphs, ragged batches, and what is refused."""

import numpy as np
import pytest
import torch
from support.tiny import random_ids, write_tiny

import nextoken
from nextoken.backends.base import Ahead, Segment
from nextoken.backends.cuda.guessing import Guesser
from nextoken.edits import Edits
from nextoken.errors import CapacityError, OptionError, PromptError
from nextoken.sampling import Sampler, Sampling, stages


@pytest.fixture
def pair(tiny, load):
    return load(tiny("small")), nextoken.load(tiny("small"), backend="reference")


@pytest.mark.parametrize("options", [{"repetition_penalty": 1.3}, {"seed": 5}])
def test_a_ragged_batch_runs_ahead_across_a_page_and_wastes_nothing(pair, options):
    prompts = [random_ids(60), random_ids(3, seed=1)]
    got, expected = (it.generate_many(prompts, max_tokens=8, ignore_end=True, **options) for it in pair)
    assert got == expected
    assert (pair[0].engine.backend.steps_ahead, pair[0].engine.backend.steps_wasted) == (5, 0)


def test_wrong_guesses_change_nothing(pair, monkeypatch):
    monkeypatch.setattr(Guesser, "guess", lambda self, logits, draws: logits.argmin(1))
    got, expected = (it.generate(random_ids(5), max_tokens=6, ignore_end=True) for it in pair)
    assert got == expected
    assert pair[0].engine.backend.steps_wasted == 3


def test_a_step_ahead_of_a_closed_stream_spoils_no_prefix(pair):
    prompt = random_ids(5)
    with pair[0].stream(prompt, ignore_end=True) as stream:
        ids = prompt + [next(stream).token for _ in range(3)]
    got, expected = (it.generate([*ids[:-1], 7], max_tokens=3, ignore_end=True) for it in pair)
    assert got == expected
    assert (got.cached_tokens, pair[0].engine.backend.steps_wasted) == (7, 1)


def test_the_guess_is_what_the_sampler_chooses(pair):
    random, card = np.random.default_rng(0), pair[0].engine.backend.card
    settings = [Sampling(repetition_penalty=1.5), Sampling(0.8, 50, 0.95, 0, 1, 1.1), Sampling(2, 7, 1, 0.4, 2)]
    samplers = [Sampler(it, [1, 2, 3], 90) for it in settings]
    aheads = [
        Ahead(90, it.repetition_penalty, it.temperature or 1, it.top_k or 1, it.top_p, it.min_p, 0) for it in settings
    ]
    with card.working("a test", ""):
        guesser = Guesser(card, aheads, [[1, 2, 3]] * 3)
        for position in range(3, 200):
            logits = random.normal(0, 2, (3, 96)).astype(np.float32)
            draws = [stages.uniform(it.seed or 0, 0, position) for it in settings]
            guesses = guesser.guess(card.send(logits), draws).tolist()
            assert guesses == [sampler.choose(row) for sampler, row in zip(samplers, logits, strict=True)]
            for sampler, token in zip(samplers, guesses, strict=True):
                sampler.accept(token)
        assert max(guesser.guess(card.send(np.full((3, 96), np.nan, np.float32)), draws).tolist()) < 90


def test_running_out_of_memory_leaves_the_model_usable(pair, on_card, monkeypatch):
    model, reference = pair

    def too_much(shape, dtype):
        if on_card:
            return torch.empty(1 << 45, device="cuda")
        raise torch.OutOfMemoryError

    with monkeypatch.context() as patch:
        patch.setattr(model.engine.backend.card, "empty", too_much)
        with pytest.raises(CapacityError, match=r"GPU has too little memory for this step.*cache_bytes"):
            model.generate("Hello", max_tokens=2)
    assert model.generate("Hello", max_tokens=2) == reference.generate("Hello", max_tokens=2)


@pytest.mark.parametrize(
    "segment", [Segment([258], 0, [0]), Segment([1], 64, [0]), Segment([1], 0, [1 << 30]), Segment([1], 256, [0] * 5)]
)
def test_no_kernel_is_given_a_bad_address(tiny, load, segment):
    engine = load(tiny("small")).engine
    with pytest.raises(PromptError):
        engine.backend.step(engine.editor.prepare(Edits()), [segment])


def test_unsupported_layers_are_refused_by_name_and_run_on_the_cpu(tmp_path):
    folder = write_tiny(tmp_path, "qwen3_moe", num_experts=3, num_experts_per_tok=2, moe_intermediate_size=8)
    with pytest.raises(OptionError, match="does not run experts"):
        nextoken.load(folder, backend="cuda")
    assert "does not run experts" in nextoken.load(folder).info()["gpu"]


def test_auto_stays_on_the_cpu_and_says_why():
    info = nextoken.load("toy").info()
    assert info["backend"] == "cpu"
    assert "untested on hardware" in info["gpu"]


def test_a_missing_card_is_named(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(OptionError, match=r"built without CUDA|no NVIDIA card"):
        nextoken.load("toy", backend="cuda")
