import functools

import pytest
from support.tiny import write_tiny

import nextoken

BACKENDS = ["reference", "cpu"]
HYBRID = {"layer_types": ["linear_attention", "full_attention", "linear_attention"], "num_hidden_layers": 3}
DELTA = {"linear_key_head_dim": 10, "linear_value_head_dim": 12, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
EXPERTS = {
    "num_experts": 5,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 20,
    "shared_expert_intermediate_size": 36,
}
LAYOUTS = {  # one family for each way in which a block can be put together
    "pre": ("gpt2", {"num_key_value_heads": ...}),
    "parallel": ("gpt_neox", {"num_key_value_heads": ..., "hidden_size": 48}),
    "sandwich": ("gemma3_text", {"head_dim": 16, "sliding_window": 23}),
    "scaled": ("granite", {"embedding_multiplier": 12.0, "residual_multiplier": 0.22, "logits_scaling": 3.0}),
    "convolution": ("lfm2", {"layer_types": ["full_attention", "conv"]}),
    "delta": ("qwen3_5_moe_text", {"head_dim": 32, **HYBRID, **DELTA, **EXPERTS}),
}


@pytest.fixture(scope="session")
def load(tmp_path_factory):
    """Load a layout, "post" (the toy) or a hub id, once for each set of options."""

    @functools.cache
    def source(name):
        if name not in LAYOUTS:
            return "toy" if name == "post" else name
        return write_tiny(tmp_path_factory.mktemp(name), LAYOUTS[name][0], **LAYOUTS[name][1])

    @functools.cache
    def load(name, backend="cpu", **options):
        return nextoken.load(source(name), backend=backend, **options)

    load.source = source
    return load


@pytest.fixture(params=["post", *LAYOUTS])
def layout(request):
    return request.param


@pytest.fixture(params=BACKENDS)
def backend(request):
    return request.param


@pytest.fixture(
    params=[("reference", None), ("cpu", None), ("cpu", "q8"), ("cpu", "q4")], ids=lambda pair: pair[1] or pair[0]
)
def any_model(request, load, layout):
    """Every layout, on each back end and at each precision."""
    return load(layout, request.param[0], precision=request.param[1])


@pytest.fixture
def model(load, backend):
    """A small GPT-2 with random weights: two layers of six heads, and a token for each byte."""
    return load("pre", backend)


@pytest.fixture
def toy(load):
    return load("post")
