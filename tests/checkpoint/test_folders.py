"""Folders as people save them load; damaged or unsupported ones are refused with the cause."""

import json
import os
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from support.tiny import edit_json, write_tiny

from nextoken import CheckpointError
from nextoken.checkpoint import open_checkpoint

WEIGHTS = "model.safetensors"
UP = "model.layers.1.mlp.up_proj.weight"


def values(source):
    return {name: tensor.floats() for name, tensor in open_checkpoint(source).weights.tensors.items()}


def edit_tensors(folder, changes):
    tensors = load_file(folder / WEIGHTS) | changes
    save_file({name: array for name, array in tensors.items() if array is not ...}, folder / WEIGHTS)


def refused(source, *words):
    with pytest.raises(CheckpointError, match=".*".join(map(re.escape, words))):
        open_checkpoint(source)


def test_weights_have_the_plans_names_and_shapes(llama):
    for source in ("toy", llama):
        checkpoint = open_checkpoint(source)
        assert {name: array.shape for name, array in values(source).items()} == checkpoint.plan.weights


@pytest.mark.parametrize(("dtype", "error"), [("float32", 0), ("float16", 1e-3), ("bfloat16", 1e-2)])
def test_shards_of_each_type(llama, tmp_path, dtype, error):
    folder = write_tiny(tmp_path / "sharded", "llama", dtype=dtype, shard_size="40KB")
    assert len(list(folder.glob("*.safetensors"))) > 2
    assert {tensor.stored for tensor in open_checkpoint(folder).weights.tensors.values()} == {dtype}
    whole = values(llama)
    for name, array in values(folder).items():
        np.testing.assert_allclose(array, whole[name], rtol=error, atol=error * 1e-3)

    shard = sorted(folder.glob("*.safetensors"))[1]
    shard.unlink()
    refused(folder, shard.name, "missing")


def test_gpt2_names_without_a_prefix_and_with_mask_buffers(tmp_path):
    folder = write_tiny(tmp_path, "gpt2")
    expected = values(folder)
    tensors = {name.removeprefix("transformer."): array for name, array in load_file(folder / WEIGHTS).items()}
    tensors["h.0.attn.bias"] = np.tril(np.ones((1, 1, 256, 256), bool))
    tensors["h.0.attn.masked_bias"] = np.array(-1e4, np.float32)
    tensors["lm_head.weight"] = tensors["wte.weight"]
    save_file(tensors, folder / WEIGHTS)
    np.testing.assert_equal(values(folder), expected)


@pytest.mark.parametrize("model_type", ["gpt2", "gpt_neox", "phi3"])
@pytest.mark.parametrize("positioned", [True, False])
def test_any_rows_from_any_thread(tmp_path, monkeypatch, model_type, positioned):
    if not positioned:
        monkeypatch.delattr(os, "preadv", raising=False)
    folder = write_tiny(tmp_path, model_type, hidden_size=48, num_hidden_layers=1)
    with ThreadPoolExecutor(4) as threads:
        for tensor in open_checkpoint(folder).weights.tensors.values():
            starts = range(0, tensor.shape[0], 7)
            pieces = list(threads.map(tensor.read, starts, [*starts[1:], tensor.shape[0]]))
            assert all(piece.flags.c_contiguous for piece in pieces)
            np.testing.assert_array_equal(np.concatenate(pieces), tensor.floats())
            assert tensor.read(3, 3).shape == (0, *tensor.shape[1:])


def test_a_stored_head_that_differs_outranks_the_config(llama):
    edit_json(llama / "config.json", tie_word_embeddings=True)
    head = load_file(llama / WEIGHTS)["model.embed_tokens.weight"]
    edit_tensors(llama, {"lm_head.weight": head})
    assert open_checkpoint(llama).architecture.tied
    head[-1, -1] += 1
    edit_tensors(llama, {"lm_head.weight": head})
    np.testing.assert_array_equal(values(llama)["unembed"], head)


def test_end_ids_come_from_both_configs(llama):
    edit_json(llama / "config.json", eos_token_id=[5, 6])
    edit_json(llama / "generation_config.json", eos_token_id=[7, 257])
    assert open_checkpoint(llama).tokenizer.end_ids == {5, 6, 7, 257}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_as_an_editor_saves_it(llama, encoding):
    expected = open_checkpoint(llama).architecture
    (llama / "config.json").write_text((llama / "config.json").read_text(), encoding, newline="\r\n")
    assert open_checkpoint(llama).architecture == expected


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model_type": "mamba"}, ["model_type", "mamba", "llama"]),
        ({"model_type": ...}, ["model_type is missing"]),
        ({"architectures": ["LlamaForSequenceClassification"]}, ["LlamaForSequenceClassification"]),
        ({"rope_parameters": {"rope_type": "spiral"}}, ["spiral"]),
        ({"rope_scaling": {"type": "spiral"}}, ["spiral"]),
        ({"rope_scaling": {"type": "linear"}}, ["factor is missing"]),
        ({"rope_scaling": "linear"}, ["rope_scaling must be an object"]),
        ({"rope_interleaved": True}, ["rope_interleaved"]),
        ({"partial_rotary_factor": 0.4}, ["partial_rotary_factor"]),
        ({"hidden_act": "xielu"}, ["hidden_act", "xielu"]),
        ({"quantization_config": {"quant_method": "gptq"}}, ["gptq"]),
        ({"auto_map": {"AutoModelForCausalLM": "modeling.Mine"}}, ["auto_map", "never runs"]),
        ({"model_type": "mine", "auto_map": {"AutoConfig": "modeling.Mine"}}, ["mine", "never runs"]),
        ({"model_type": "gemma3_text", "architectures": ..., "final_logit_softcapping": 30}, ["final_logit_soft"]),
        ({"model_type": "qwen3", "architectures": ..., "layer_types": ["chunked"] * 2}, ["layer_types", "chunked"]),
        ({"num_hidden_layers": 10**9}, ["num_hidden_layers", "1,024"]),
        ({"num_hidden_layers": 3}, ["no tensor layers.2."]),
        ({"num_hidden_layers": 1}, ["model.layers.1.", "no place"]),
        ({"num_key_value_heads": 4}, ["multiple of num_key_value_heads"]),
        ({"num_attention_heads": 0}, ["num_attention_heads"]),
        ({"head_dim": 9}, ["pairs"]),
        ({"hidden_size": "60"}, ["hidden_size", "whole number"]),
        ({"rms_norm_eps": float("nan")}, ["rms_norm_eps"]),
        ({"intermediate_size": 80}, ["gate_proj", "[76, 60]", "[80, 60]"]),
        ({"eos_token_id": "</s>"}, ["eos_token_id"]),
    ],
)
def test_settings_are_refused_by_name(llama, changes, words):
    edit_json(llama / "config.json", **changes)
    refused(llama, *words)


@pytest.mark.parametrize("value", [None, -1, 0, 1.5, 2**31 - 1, 10**400, "x", [], [[]], {"a": 1}, True])
def test_no_value_of_any_setting_gets_past_as_another_error(llama, value):
    original = json.loads((llama / "config.json").read_text())
    outcomes = set()
    for key in original:
        (llama / "config.json").write_text(json.dumps(original | {key: value}))
        try:
            outcomes.add(type(open_checkpoint(llama)))
        except CheckpointError:
            outcomes.add(CheckpointError)
    assert CheckpointError in outcomes


@pytest.mark.parametrize(
    ("tensor", "words"),
    [
        (..., ["no tensor layers.1.mlp.up_proj.weight"]),
        (np.zeros((60, 76), np.float32), [UP, "[60, 76]", "[76, 60]"]),
        (np.zeros((76, 60), np.int8), [UP, "I8"]),
    ],
)
def test_a_wrong_tensor_is_named(llama, tensor, words):
    edit_tensors(llama, {UP: tensor})
    refused(llama, *words)


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        (WEIGHTS, lambda data: data[:-1], "cut off"),
        (WEIGHTS, lambda data: data[:100], "cut off"),
        (WEIGHTS, lambda data: b"", "cut off"),
        (WEIGHTS, lambda data: b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "Git LFS pointer"),
        (WEIGHTS, lambda data: b"<!DOCTYPE html><html></html>", "damaged"),
        (WEIGHTS, lambda data: data.replace(b'"F32"', b'"F16"', 1), "damaged"),
        (WEIGHTS, lambda data: data.replace(b"data_offsets", b"data_offsetz", 1), "damaged"),
        ("config.json", lambda data: data[:50], "not JSON"),
        ("config.json", lambda data: b"[]", "JSON object"),
        ("config.json", lambda data: b"[" * 100_000, "not JSON"),
        ("generation_config.json", lambda data: b"", "not JSON"),
    ],
)
def test_a_damaged_file_is_named(llama, name, damage, cause):
    (llama / name).write_bytes(damage((llama / name).read_bytes()))
    refused(llama, name, cause)


def test_pickles_are_not_opened(llama):
    (llama / WEIGHTS).unlink()
    (llama / "pytorch_model.bin").write_bytes(f"cos\nmkdir\n(V{llama / 'ran'}\ntR.".encode())
    refused(llama, "pickle", "safetensors")
    assert not (llama / "ran").exists()


def test_an_index_cannot_point_outside_the_folder(llama):
    (llama / WEIGHTS).rename(llama.parent / WEIGHTS)
    (llama / f"{WEIGHTS}.index.json").write_text(json.dumps({"weight_map": {UP: f"../{WEIGHTS}"}}))
    refused(llama, "same folder")


def test_sources_that_are_not_models(llama, tmp_path):
    refused(tmp_path, "no config.json")
    refused(tmp_path / "absent", "no file or folder")
    refused("absent.gguf", "no file or folder")
    refused(llama / WEIGHTS, "give its folder")
    refused("", "does not name a model")
    refused(None, "does not name a model")


@pytest.mark.parametrize("shrink", [True, False])
def test_a_file_that_changes_while_open(llama, shrink):
    os.utime(llama / WEIGHTS, (0, 0))
    weights = open_checkpoint(llama).weights
    assert weights.digest == open_checkpoint(llama).weights.digest
    with (llama / WEIGHTS).open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.truncate(100) if shrink else file.write(bytes(4))
    with pytest.raises(CheckpointError, match="changed after it was opened"):
        weights.tensors["embed"].floats()
    if not shrink:
        assert weights.digest != open_checkpoint(llama).weights.digest


def test_an_adapter_with_no_weights_is_refused_beside_its_base_or_alone(llama):
    (llama / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    refused(llama, "adapter_config.json", "no weights in adapter_model.safetensors")
    (llama / "config.json").unlink()
    refused(llama, "adapter_config.json", "no weights in adapter_model.safetensors")


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("model.layers.1.mlp.up_proj.lora_A.default.weight", "adapter"),
        ("base_model.model.model.layers.1.mlp.up_proj.lora_A.weight", "adapter"),
        ("model.layers.1.mlp.up_proj.weight_scale", "no place"),
        ("model.layers.0.self_attn.q_norm.weight", "no place"),
        ("model.layers.0.self_attn.sinks", "no place"),
        ("lm_head.scales", "no place"),
        (UP.removeprefix("model."), "two different values"),
    ],
)
def test_a_tensor_that_would_change_the_result_is_not_passed_over(llama, name, cause):
    edit_tensors(llama, {name: np.ones((76, 60), np.float32)})
    refused(llama, name, cause)


def test_buffers_and_other_modules_are_passed_over(llama):
    expected = open_checkpoint(llama).identity
    spares = "model.layers.0.self_attn.rotary_emb.inv_freq", "model.visual.layers.0.weight", "v_head.summary.weight"
    edit_tensors(llama, {name: np.ones(5, np.float32) for name in spares})
    assert open_checkpoint(llama).identity == expected


def test_one_file_beside_shards(llama):
    tensors, shard = load_file(llama / WEIGHTS), llama / "model-00001-of-00001.safetensors"
    (llama / f"{WEIGHTS}.index.json").write_text(json.dumps({"weight_map": dict.fromkeys(tensors, shard.name)}))
    expected = values(llama)  # the index was left behind by an earlier save
    save_file(tensors, shard)
    np.testing.assert_equal(values(llama), expected)
    save_file(tensors | {UP: -tensors[UP]}, shard)
    refused(llama, WEIGHTS, "another", "index.json")


def test_a_config_that_names_other_weights(llama):
    edit_json(llama / "config.json", transformers_weights="tuned.safetensors")
    refused(llama, "transformers_weights", "tuned.safetensors")


def test_stacked_experts_count_towards_the_limit_on_tensors(llama, monkeypatch):
    monkeypatch.setattr("nextoken.checkpoint.folder.MOST_TENSORS", 100)
    edit_tensors(llama, {"mtp.experts.down_proj": np.ones((100, 1, 1), np.float32)})
    refused(llama, "limit of 100 tensors")
