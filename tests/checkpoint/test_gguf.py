"""GGUF files: each block type, each architecture, and each way to be damaged."""

import contextlib
import struct

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from support.gguf_files import write_gguf
from support.tiny import assert_close, edit_json, in_float64, logits_of, random_ids, write_tiny

import nextoken
from nextoken import CheckpointError
from nextoken.checkpoint import open_checkpoint
from nextoken.graph.weights import Codes

ON_GRIDS = [Type.Q8_0, Type.Q4_0, Type.Q4_1, Type.Q5_0, Type.Q5_1, Type.Q4_K, Type.Q5_K, Type.Q6_K]
NARROW = {  # types that are moved to another grid, and its bits
    Type.Q2_K: 2,
    Type.TQ1_0: 2,
    Type.TQ2_0: 2,
    Type.Q3_K: 4,
    Type.IQ3_S: 5,
    Type.IQ1_S: 5,
    Type.IQ1_M: 6,
    Type.IQ3_XXS: 6,
    Type.IQ2_XXS: 8,
    Type.IQ2_XS: 8,
    Type.IQ2_S: 8,
    Type.IQ4_NL: 8,
    Type.IQ4_XS: 8,
}
TRAINED = {"original_max_position_embeddings": 64, "rope_theta": 500.0}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **TRAINED}
GEMMA = {"head_dim": 16, "query_pre_attn_scalar": 16, "sliding_window": 23, "num_hidden_layers": 6}
GRANITE = {"embedding_multiplier": 12.0, "residual_multiplier": 0.2, "attention_multiplier": 0.1, "logits_scaling": 3.0}
MOE = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 20}
ARCHITECTURES = {
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 32, "rope_parameters": LLAMA3}),
    "qwen2": ("qwen2", {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", {"head_dim": 24, "rope_parameters": {"rope_type": "yarn", "factor": 4.0, **TRAINED}}),
    "qwen3moe": ("qwen3_moe", MOE | {"head_dim": 16, "norm_topk_prob": True}),
    "gemma3": ("gemma3_text", GEMMA | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}),
    "granite": ("granite", GRANITE),
    "smollm3": ("smollm3", {"num_hidden_layers": 4}),
}


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Rows of whole 256-weight blocks."""
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "num_hidden_layers": 1}
    return write_tiny(tmp_path_factory.mktemp("wide"), "llama", **sizes)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "tiny.gguf"


def decoded(path, name):
    (tensor,) = (tensor for tensor in gguf.GGUFReader(path).tensors if tensor.name == name)
    return gguf.dequantize(tensor.data, tensor.tensor_type)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_matches_transformers_on_the_original(tmp_path, path, architecture):
    model_type, settings = ARCHITECTURES[architecture]
    folder = write_tiny(tmp_path, model_type, **settings)
    original, tensors = in_float64(folder), {}
    if architecture == "llama":
        plain = 500.0 ** -(np.arange(0, 32, 2) / 32)
        tensors["rope_freqs.weight"] = (plain / original.model.rotary_emb.inv_freq.numpy()).astype(np.float32)
    write_gguf(path, folder, architecture, tensors=tensors)
    ids = random_ids(100)
    assert_close(nextoken.load(path, backend="reference").logits(ids), logits_of(original, ids))


YARN = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, "rope.scaling.original_context_length": 64}
YARN_GAIN = 1 + 0.1 * np.log(4)


def with_keys(path, folder, architecture, keys):
    metadata = {f"{architecture}.{key}": value for key, value in keys.items()}
    return open_checkpoint(write_gguf(path, folder, architecture, metadata=metadata)).architecture


@pytest.mark.parametrize(
    ("keys", "gain", "slowest"),
    [
        (YARN | {"rope.scaling.yarn_attn_factor": 0.878, "rope.scaling.yarn_ext_factor": 1.0}, YARN_GAIN, 4),
        (YARN | {"rope.scaling.attn_factor": 0.5}, YARN_GAIN / 2, 4),
        (YARN | {"rope.scaling.factor": ...}, 1, 1),
        (YARN | {"rope.scaling.factor": 0.0}, 1, 1),
        (YARN | {"rope.scaling.type": "none"}, 1, 1),
        ({"rope.scaling.attn_factor": 0.5}, 0.5, 1),
        ({"rope.scale_linear": 2.0, "rope.scaling.finetuned": False}, 1, 2),
    ],
)
def test_rotary_keys_mean_what_they_do_in_llama_cpp(llama, path, keys, gain, slowest):
    rotary = with_keys(path, llama, "llama", keys).blocks[0].mixer.rotary
    assert (rotary.gain, rotary.frequencies[-1]) == pytest.approx((gain, 10_000**-0.8 / slowest))


def test_yarn_without_truncation(llama, path):
    stated = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64, "truncate": False}
    unrounded = with_keys(path, llama, "llama", YARN | {"rope.scaling.yarn_truncate": False}).blocks
    assert unrounded != with_keys(path, llama, "llama", YARN).blocks
    edit_json(llama / "config.json", rope_parameters=stated | {"rope_theta": 10_000})
    assert unrounded == open_checkpoint(llama).architecture.blocks


def test_granites_switches(llama, path):
    model = with_keys(path, llama, "granite", {"logit_scale": 2.0, "residual_scale": 0.0})
    assert (model.blocks[0].mixer.scale, model.residual_scale, model.logit_scale) == (10**-0.5, 1, 0.5)
    assert all(block.mixer.rotary for block in model.blocks)
    model = with_keys(path, llama, "granite", {"logit_scale": 2.0, "rope.scaling.finetuned": False})
    assert not any(block.mixer.rotary for block in model.blocks)
    with pytest.raises(CheckpointError, match=r"granite\.logit_scale is missing"):
        with_keys(path, llama, "granite", {})


def test_gemmas_windows_listed_by_layer(tmp_path, path):
    folder = write_tiny(tmp_path, "gemma3_text", **GEMMA | {"num_hidden_layers": 2})
    model = with_keys(path, folder, "gemma3", {"attention.sliding_window_pattern": [False, True]})
    assert [block.mixer.window for block in model.blocks] == [None, 23]


@pytest.mark.parametrize("kind", [*ON_GRIDS, *NARROW, Type.F16, Type.BF16, Type.MXFP4], ids=lambda kind: kind.name)
def test_weights_are_exactly_the_stored_values(wide, path, kind, caplog):
    tensors = open_checkpoint(write_gguf(path, wide, kind=kind)).weights.tensors
    down = tensors["blocks.0.mlp.down"]
    np.testing.assert_array_equal(down.floats(5, 200), decoded(path, "blk.0.ffn_down.weight")[5:200])
    keys = decoded(path, "blk.0.attn_k.weight").reshape(2, 32, 2, 256).swapaxes(1, 2).reshape(128, 256)
    np.testing.assert_array_equal(tensors["blocks.0.attn.k"].floats(30, 101), keys[30:101])

    rows = down.read(0, 256)
    assert isinstance(rows, Codes) == (kind in ON_GRIDS or kind in NARROW)
    if kind in NARROW:
        assert rows.codes.max() < 2**down.stored.bits == 2 ** NARROW[kind]
    if kind in ON_GRIDS:
        assert (rows.grid, rows.codes.max()) == (down.stored, 2**down.stored.bits - 1)
    assert (f"{kind.name} tensors are widened" in caplog.text) == (kind == Type.MXFP4)


@pytest.mark.parametrize(
    "kind",
    [*ON_GRIDS, Type.Q2_K, Type.Q3_K, Type.TQ2_0, Type.IQ2_XS, Type.IQ3_XXS, Type.BF16, Type.MXFP4],
    ids=lambda kind: kind.name,
)
def test_the_kernels_run_each_type(wide, path, kind):
    write_gguf(path, wide, kind=kind)
    ids = random_ids(70)
    expected = nextoken.load(path, backend="reference", precision="exact").logits(ids)
    error = nextoken.load(path, backend="cpu").logits(ids) - expected
    assert (
        error.std() < (1e-4 if kind in (Type.BF16, Type.MXFP4) else 0.05) * expected.std()
    )  # quantized files round activations


def test_recommended_sampling(llama, path):
    stated = {"temp": 0.7, "top_k": 20, "top_p": 7.0, "penalty_repeat": 1.05, "mirostat": 2}
    write_gguf(path, llama, metadata={f"general.sampling.{key}": value for key, value in stated.items()})
    assert open_checkpoint(path).sampling == {"temperature": 0.7, "top_k": 20, "repetition_penalty": 1.05}


def test_a_model_in_parts(llama, path, tmp_path):
    whole = open_checkpoint(write_gguf(path, llama)).weights.tensors
    write_gguf(path, llama, split_max_tensors=8)
    first, second, third = sorted(tmp_path.glob("tiny-*.gguf"))
    for name, tensor in open_checkpoint(second).weights.tensors.items():
        np.testing.assert_array_equal(tensor.floats(), whole[name].floats())
    third.unlink()
    with pytest.raises(CheckpointError, match=f"{third.name} is missing"):
        open_checkpoint(first)
    with pytest.raises(CheckpointError, match="one part of a model"):
        open_checkpoint(first.rename(tmp_path / "alone.gguf"))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"metadata": {"llama.expert_count": 8}}, "llama.expert_count"),
        ({"metadata": {"prism.hadamard.version": 1}}, "prism.hadamard"),
        ({"metadata": {"adapter.type": "lora"}}, "adapter.type"),
        ({"metadata": {"llama.attention.sliding_window": 8}}, "llama.attention.sliding_window"),
        ({"metadata": {"llama.rope.scaling.type": "dynamic"}}, "llama.rope.scaling.type"),
        ({"metadata": {"tokenizer.ggml.suppress_tokens": [5]}}, "suppress_tokens"),
        ({"metadata": {"tokenizer.ggml.metaspace.prepend_scheme": "first"}}, "prepend_scheme"),
        ({"metadata": {"llama.attention.causal": False}}, "causal"),
        ({"metadata": {"llama.rope.dimension_count": 4}}, "llama.rope.dimension_count"),
        ({"metadata": {"llama.rope.scaling.type": "spiral"}}, "spiral"),
        ({"metadata": {"llama.block_count": ...}}, "llama.block_count is missing"),
        ({"metadata": {"llama.feed_forward_length": 80}}, r"ffn_gate.weight has shape \[76, 60\]"),
        ({"metadata": {"tokenizer.ggml.model": "rwkv"}}, "rwkv"),
        ({"metadata": {"tokenizer.ggml.pre": "novel"}}, "tokenizer.ggml.pre is 'novel'"),
        ({"metadata": {"tokenizer.ggml.merges": ["no such"]}}, "tokenizer is damaged"),
        ({"metadata": {"tokenizer.ggml.token_type": [1]}}, "token_type"),
        ({"metadata": {"tokenizer.ggml.eos_token_id": 258}}, "eos_token_id"),
        ({"tensors": {"blk.1.ffn_up.weight": ...}}, "no tensor blk.1.ffn_up.weight"),
        ({"tensors": {"token_embd.weight": ...}}, "token_embd.weight"),
        ({"tensors": {"rope_factors_long.weight": np.ones(5, np.float32)}}, "rope_factors_long"),
        ({"tensors": {"rope_freqs.weight": np.zeros(5, np.float32)}}, "rope_freqs"),
        ({"endianess": gguf.GGUFEndian.BIG}, "big-endian"),
    ],
)
def test_what_is_wrong_or_unsupported_is_named(llama, path, changes, cause):
    with pytest.raises(CheckpointError, match=cause):
        open_checkpoint(write_gguf(path, llama, **changes))


def overwritten(data, after, skip, new):
    at = data.index(after) + len(after) + skip
    return data[:at] + new + data[at + len(new) :]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[:-100], "cut off"),
        (lambda data: data[:1000], "cut off"),
        (lambda data: b"", "not a GGUF file"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (lambda data: overwritten(data, b"GGUF", 0, b"\x09"), "version 9"),
        (lambda data: overwritten(data, b"GGUF", 4, b"\xff" * 8), "claims .* tensors"),
        (lambda data: overwritten(data, b"general.architecture", 12, b"mamba"), "mamba"),
        (lambda data: overwritten(data, b"general.architecture", 12, b"\xff"), "not UTF-8"),
        (lambda data: overwritten(data, b"general.architecture", 4, b"\xff" * 8), "a length in its header"),
        (lambda data: overwritten(data, b"general.architecture", 0, b"\x63"), "unknown type 99"),
        (lambda data: overwritten(data, b"ggml.tokens", 8, b"\xff" * 8), "claims .* items"),
        (lambda data: overwritten(data, b"ggml.token_type", 8, struct.pack("<Q", 2**22)), "items in its arrays"),
        (lambda data: overwritten(data, b"blk.0.ffn_up.weight", 20, b"\x63"), "ffn_up.* unknown type 99"),
        (lambda data: overwritten(data, b"blk.0.ffn_up.weight", 20, b"\x08"), "ffn_up.* blocks of 32"),
        (lambda data: overwritten(data, b"blk.0.ffn_up.weight", 20, b"\x01"), "does not start where"),
        (lambda data: overwritten(data, b"blk.0.ffn_up.weight", 24, bytes(8)), "ffn_up.* does not start where"),
        (lambda data: data.replace(b"blk.1.ffn_up", b"blk.0.ffn_up"), "appears twice"),
    ],
)
def test_damage_is_named(llama, path, damage, cause):
    path.write_bytes(damage(write_gguf(path, llama).read_bytes()))
    with pytest.raises(CheckpointError, match=f"tiny.gguf.*{cause}"):
        open_checkpoint(path)


def test_a_scale_that_is_not_a_number(wide, path):
    tensor = gguf.GGUFReader(write_gguf(path, wide, kind=Type.Q8_0), "r+").tensors[3]
    tensor.data[7, :2] = list(struct.pack("<e", np.nan))
    with pytest.raises(CheckpointError, match=f"{tensor.name} has a scale that is not a finite number"):
        nextoken.load(path).logits([1])


def test_no_changed_byte_of_the_header_gets_past_as_another_error(llama, path):
    data = write_gguf(path, llama).read_bytes()
    random = np.random.default_rng(0)
    opened = 0
    for at in random.integers(0, gguf.GGUFReader(path).data_offset, 400):
        path.write_bytes(data[:at] + random.bytes(1) + data[at + 1 :])
        with contextlib.suppress(CheckpointError):
            opened += open_checkpoint(path).tokenizer.size > 0
    assert 0 < opened < 200
