"""These tests run under Triton's interpreter. With NEXTOKEN_TEST_GPU=1 the same tests run on the device."""

import functools
import os
from importlib.util import find_spec

import pytest
from support.tiny import write_tiny

import nextoken

collect_ignore_glob = [] if find_spec("triton") else ["*.py"]  # Triton is built for Linux only

ONE_LAYER = {"num_hidden_layers": 1}
NO_GROUPS = {"num_key_value_heads": ..., "num_attention_heads": 3, "hidden_size": 48}
MODELS = {  # between them: every norm, layout, activation and kind of rotation
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 14, "rms_norm_eps": 1e-2}),
    "small": ("llama", ONE_LAYER | {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}),
    "gpt2": ("gpt2", NO_GROUPS | {"n_inner": 50, "scale_attn_by_inverse_layer_idx": True}),
    "pythia": ("gpt_neox", NO_GROUPS | ONE_LAYER),
    "granite": ("granite", ONE_LAYER | {"residual_multiplier": 0.22, "logits_scaling": 3.0}),
    "gemma3": (
        "gemma3_text",
        {"head_dim": 16, "num_attention_heads": 2, "num_key_value_heads": 1, "sliding_window": 23}
        | {"layer_types": ["sliding_attention", "full_attention"]},
    ),
    "mistral": ("mistral", ONE_LAYER | {"sliding_window": 20, "num_attention_heads": 2}),
    "wide": ("llama", ONE_LAYER | {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4}),
}


@pytest.fixture(scope="session")
def on_device():
    return os.environ.get("NEXTOKEN_TEST_GPU") == "1"


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return functools.cache(lambda name: write_tiny(tmp_path_factory.mktemp(name), MODELS[name][0], **MODELS[name][1]))


@pytest.fixture
def load(on_device, monkeypatch):
    """`nextoken.load` for the cuda back end."""
    from support.devices import interpreting

    from nextoken.backends.cuda import tiles

    opener = functools.partial(nextoken.load, backend="cuda")
    if on_device:
        yield opener
        return
    # The interpreter takes as long over a small program as over a large one, so it is given fewer.
    monkeypatch.setattr(tiles, "SPLITS", 2)
    monkeypatch.setattr(tiles, "PROGRAMS", 1)
    with interpreting():
        yield opener
