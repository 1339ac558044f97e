"""Experts, short convolutions, gated delta layers and windows, beside transformers."""

import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from support.tiny import assert_close, assert_matches_transformers, edit_json, in_float64, logits_of, random_ids

import nextoken

BACKENDS = pytest.mark.parametrize("backend", ["reference", "cpu"])
KINDS = [
    "experts",
    "some experts",
    "convolutions",
    "biased convolutions",
    "delta",
    "delta that sees",
    "delta and experts",
]


@BACKENDS
@pytest.mark.parametrize("kind", KINDS)
def test_matches_transformers(tiny, kind, backend):
    assert_matches_transformers(tiny(kind), backend)


@BACKENDS
@pytest.mark.parametrize("kind", ["some windows", "all windows"])
def test_a_text_longer_than_the_cache_fits_because_windows_forget(tiny, kind, backend):
    ids, sizes = random_ids(1000), nextoken.load(tiny(kind), backend=backend).info()
    unbounded = len(ids) * (sizes["cache_bytes_per_token"] + sizes["window_bytes_per_token"])
    share = 0.3 if kind == "all windows" else 0.9
    model = nextoken.load(tiny(kind), backend=backend, cache_bytes=int(share * unbounded))
    assert_close(model.logits(ids), logits_of(in_float64(tiny(kind)), ids))
    assert model.info()["cache_bytes_in_use"] <= share * unbounded


def test_stacked_experts_load_as_separate_ones_do(tiny, tmp_path):
    folder = shutil.copytree(tiny("experts"), tmp_path / "stacked")
    tensors = load_file(folder / "model.safetensors")
    for at in ("model.layers.0.mlp.experts", "model.layers.1.mlp.experts"):
        gate, up, down = (
            np.stack([tensors.pop(f"{at}.{expert}.{part}_proj.weight") for expert in range(7)])
            for part in ("gate", "up", "down")
        )
        tensors |= {f"{at}.gate_up_proj": np.concatenate([gate, up], axis=1), f"{at}.down_proj": down}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    assert_matches_transformers(folder, "reference", length=20, decoded=2)


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("experts", {"num_experts_per_tok": 8}, "num_experts_per_tok must be a whole number from 1 to 7"),
        ("experts", {"moe_intermediate_size": 40}, "the config calls for"),
        ("convolutions", {"layer_types": ["conv", "mamba", "conv"]}, "layer_types is 'mamba'"),
        ("delta", {"linear_num_key_heads": 4}, "multiple of linear_num_key_heads"),
    ],
)
def test_a_config_that_cannot_be_right_is_refused(tiny, tmp_path, kind, changes, message):
    folder = shutil.copytree(tiny(kind), tmp_path / "edited")
    edit_json(folder / "config.json", **changes)
    with pytest.raises(nextoken.CheckpointError, match=message):
        nextoken.load(folder)
