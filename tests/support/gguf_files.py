"""GGUF files written with the gguf package, from the folders of `support.tiny`, by llama.cpp's conventions."""

import json
import re

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from safetensors.numpy import load_file

TEMPLATE = "{% for message in messages %}<s>{{ message.content }}</s>{% endfor %}"
# Where the float16 factors lie in a block of each type that the package can decode but not encode.
FACTORS = {Type.Q4_K: slice(0, 4), Type.Q5_K: slice(0, 4), Type.Q6_K: slice(208, 210), Type.Q2_K: slice(80, 84)}
FACTORS |= {Type.Q3_K: slice(108, 110), Type.IQ1_M: slice(0, 0)}
FACTORS |= {kind: slice(0, 2) for kind in Type if kind.name.startswith("IQ") and kind not in FACTORS}


def write_gguf(path, folder, architecture="llama", kind=Type.F32, metadata=(), tensors=(), **writer_options):
    """`metadata` and `tensors` are put over what the folder gives; `...` leaves an entry out."""
    config = json.loads((folder / "config.json").read_text())
    writer = gguf.GGUFWriter(path, architecture, **writer_options)
    values = {f"{architecture}.{key}": value for key, value in _settings(config).items()}
    add_metadata(writer, values | tokenizer_metadata(folder / "tokenizer.json") | dict(metadata))
    for name, array in (_tensors(folder, config, architecture) | dict(tensors)).items():
        if array is not ...:
            own = kind if array.ndim > 1 else Type.F32
            writer.add_tensor(name, quantize(array, own), raw_dtype=own)
    finish(writer)
    return path


def add_metadata(writer, values):
    for key, value in values.items():
        if value is not ... and value is not None:
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind)


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def quantize(array, kind):
    """Types that the package cannot encode get random blocks, with factors that keep the weights small."""
    if kind not in FACTORS:
        return gguf.quantize(array, kind)
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    random = np.random.default_rng(array.view(np.uint32).sum())
    blocks = random.integers(0, 256, (len(array), array.shape[1] // weights, size), np.uint8)
    if kind == Type.IQ1_M:  # its factor's highest four bits are the block's last
        blocks[..., -1] &= 0x1F
    else:
        factors = blocks[..., FACTORS[kind]].view(np.float16)
        factors[:] = random.uniform(2e-5, 1e-4, factors.shape) * [1, 8][: factors.shape[-1]]
        factors[0, 0] = 0
    return blocks.reshape(len(array), -1)


def tokenizer_metadata(path, pre="gpt-2"):
    saved = json.loads(path.read_text())
    added = {token["content"]: token["id"] for token in saved["added_tokens"]}
    ids = saved["model"]["vocab"] | added
    tokens = sorted(ids, key=ids.get)
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in saved["model"]["merges"]]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": pre,
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [3 if token in added else 1 for token in tokens],
        "tokenizer.ggml.merges": merges,
        "tokenizer.ggml.bos_token_id": min(added.values()),
        "tokenizer.ggml.eos_token_id": max(added.values()),
        "tokenizer.chat_template": TEMPLATE,
    }


def _settings(config):
    rope = config["rope_parameters"].get("full_attention", config["rope_parameters"])
    kinds = config.get("layer_types") or []
    scaled = rope["rope_type"] in ("linear", "yarn")
    return {
        "block_count": config["num_hidden_layers"],
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config.get("intermediate_size"),
        "attention.head_count": config["num_attention_heads"],
        "attention.head_count_kv": config["num_key_value_heads"],
        "attention.key_length": config.get("head_dim"),
        "attention.layer_norm_rms_epsilon": config.get("rms_norm_eps", config.get("norm_eps")),
        "attention.sliding_window": config.get("sliding_window"),
        "attention.sliding_window_pattern": [kind == "sliding_attention" for kind in kinds]
        if "sliding_attention" in kinds
        else None,
        "attn_logit_softcapping": config.get("attn_logit_softcapping"),
        "final_logit_softcapping": config.get("final_logit_softcapping"),
        "attention.scale": config.get("attention_multiplier"),
        "embedding_scale": config.get("embedding_multiplier"),
        "residual_scale": config.get("residual_multiplier"),
        "logit_scale": config.get("logits_scaling"),
        "expert_count": config.get("num_local_experts", config.get("num_experts")),
        "expert_used_count": config.get("num_experts_per_tok"),
        "expert_feed_forward_length": config.get("moe_intermediate_size"),
        "rope.freq_base": rope["rope_theta"],
        "rope.scaling.type": rope["rope_type"] if scaled else None,
        "rope.scaling.factor": rope["factor"] if scaled else None,
        "rope.scaling.original_context_length": rope.get("original_max_position_embeddings") if scaled else None,
    }


def _tensors(folder, config, architecture):
    known = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(known, config["num_hidden_layers"])
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    tensors = {}
    for name, array in _experts_stacked(load_file(folder / "model.safetensors")).items():
        if architecture in ("llama", "granite", "smollm3", "mistral3") and (count := heads.get(name.split(".")[-2])):
            array = array.reshape(count, 2, -1, *array.shape[1:]).swapaxes(1, 2).reshape(array.shape)
        if architecture in ("gemma2", "gemma3", "qwen35", "qwen35moe") and re.search(r"(?<!attn\.)norm.weight", name):
            array = array + 1
        if ".linear_attn." in name:
            name, array = _delta_tensor(name, array, config)
        name = name.replace("layer_scalar", "layer_scalar.weight")
        tensors[names.get_name(name, try_suffixes=(".weight", ".bias"))] = array
    return tensors


def _delta_tensor(name, array, config):
    """Value heads are put in an order in which they take the key heads in rotation."""
    heads, keys = config["linear_num_value_heads"], config["linear_num_key_heads"]
    order = np.arange(heads).reshape(keys, -1).T.ravel()
    if not re.search("_[ab].weight|A_log|dt_bias", name):
        order = np.arange(heads * config["linear_value_head_dim"]).reshape(heads, -1)[order].ravel()
    if "out_proj" in name:
        array = np.ascontiguousarray(array[:, order])
    elif "norm" not in name:  # queries and keys come first, and stay
        array = np.concatenate([array[: -len(order)], array[-len(order) :][order]])
    return name.replace("dt_bias", "dt_proj.bias"), -np.exp(array) if "A_log" in name else array.squeeze()


def _experts_stacked(tensors):
    groups = {}
    for name in sorted(tensors, key=lambda name: (len(name), name)):
        groups.setdefault(re.sub(r"experts\.\d+", "experts", name), []).append(tensors[name])
    return {name: np.stack(arrays) if "experts" in name else arrays[0] for name, arrays in groups.items()}
