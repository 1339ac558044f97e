"""No checkpoint, however damaged, ends the process or takes memory and time without bound."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support.gguf_files import TEMPLATE, write_gguf
from support.tiny import edit_json

from nextoken import CheckpointError
from nextoken.checkpoint import open_checkpoint

FUZZER = Path(__file__).parents[1] / "support/fuzzing.py"
DOUBLING = {"type": "Replace", "pattern": {"String": "a"}, "content": "aa"}
PIECES = [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
START = {"<s>": {"id": "<s>", "ids": [256], "tokens": ["<s>"]}}
TEMPLATED = {"type": "TemplateProcessing", "single": PIECES, "pair": PIECES, "special_tokens": START}


@pytest.mark.skipif(sys.platform != "linux", reason="the caps are Linux's")
@pytest.mark.parametrize("kind", ["gguf", "folder"])
def test_damaged_checkpoints_run_or_are_refused(llama, tmp_path, kind):
    listed = {"258": {"content": "<b>", "special": True, "lstrip": False}}
    settings = {"added_tokens_decoder": listed, "bos_token": "<s>", "chat_template": TEMPLATE}
    (llama / "tokenizer_config.json").write_text(json.dumps(settings))
    edit_json(llama / "tokenizer.json", post_processor=TEMPLATED, normalizer=DOUBLING)
    source = write_gguf(tmp_path / "tiny.gguf", llama) if kind == "gguf" else llama
    command = [sys.executable, FUZZER, kind, source, tmp_path, "0", "150"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    last = result.stdout.splitlines()[-1]
    assert result.returncode == 0, f"{last}: {result.stderr[-2000:]}"
    assert 0 < int(last) < 150


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model": {"type": "Unigram", "unk_id": 0, "vocab": [["a" * 300_000, 0.0]]}}, "a piece has more than"),
        ({"model": {"type": "BPE", "vocab": {"a": 2**32 - 2}, "merges": []}}, "ids past"),
        ({"normalizer": {"type": "Sequence", "normalizers": [DOUBLING] * 40}}, "normalizer can make a text"),
        ({"decoder": {"type": "Sequence", "decoders": [DOUBLING] * 40}}, "decoder can make a text"),
        ({"normalizer": {"type": "Precompiled", "precompiled_charsmap": "AAAA"}}, "cannot be read"),
        ({"post_processor": TEMPLATED | {"special_tokens": {}}}, "cannot be read"),
    ],
)
def test_tokenizers_that_would_break_the_library(llama, changes, cause):
    edit_json(llama / "tokenizer.json", **changes)
    with pytest.raises(CheckpointError, match=cause):
        open_checkpoint(llama)


def test_experts_are_counted_before_a_plan_is_made(llama):
    sizes = {"num_hidden_layers": 1024, "num_experts": 1024, "moe_intermediate_size": 1}
    edit_json(llama / "config.json", model_type="qwen3_moe", architectures=None, **sizes)
    with pytest.raises(CheckpointError, match="experts in all"):
        open_checkpoint(llama)


def vocabulary(token, kind):
    values = {"model": "llama", "tokens": [token, *map(str, range(257))], "token_type": [kind] * 258}
    return {"metadata": {f"tokenizer.ggml.{key}": value for key, value in (values | {"scores": [0.0] * 258}).items()}}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (lambda: vocabulary("a" * 1_000_000, kind=1), "far longer than SentencePiece"),
        (lambda: vocabulary("a" * 5_000_000, kind=3), "special tokens have more than"),
        (lambda: {"tensors": {"a" * 300: np.ones(1, np.float32)}}, "characters in a tensor's name"),
        (lambda: {"tensors": {"rope_freqs.weight": np.ones((5, 0), np.float32)}}, "axis of length 0"),
        (lambda: {"tensors": {f"{n}_exps.weight": np.ones((1024, 1, 1), "f") for n in "ab"}}, "with its experts"),
    ],
)
def test_gguf_files_that_ask_for_too_much(llama, tmp_path, monkeypatch, changes, cause):
    monkeypatch.setattr("nextoken.checkpoint.gguf.MOST_TENSORS", 2000)
    with pytest.raises(CheckpointError, match=cause):
        open_checkpoint(write_gguf(tmp_path / "tiny.gguf", llama, **changes()))
