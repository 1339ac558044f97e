"""GGUF's names for tensors, and the few that it stores in another form than the original model does."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from nextoken.arrays import Array
from nextoken.checkpoint.stored import FLOATS, Entry
from nextoken.families.family import Stored, TensorTable
from nextoken.families.qwen_moe import MOST_EXPERTS

TENSORS: TensorTable = {
    "embed": "token_embd",
    "layer_embed.table": "per_layer_token_embd",
    "layer_embed.projection": "per_layer_model_proj",
    "layer_embed.norm": "per_layer_proj_norm",
    "blocks.*.ln1": "blk.*.attn_norm",
    "blocks.*.attn.q": "blk.*.attn_q",
    "blocks.*.attn.k": "blk.*.attn_k",
    "blocks.*.attn.v": "blk.*.attn_v",
    "blocks.*.attn.q_norm": "blk.*.attn_q_norm",
    "blocks.*.attn.k_norm": "blk.*.attn_k_norm",
    "blocks.*.attn.o": "blk.*.attn_output",
    **{f"blocks.*.conv.{part}": "blk.*.shortconv.in_proj" for part in ("in_gate", "out_gate", "v")},
    "blocks.*.conv.filter": "blk.*.shortconv.conv",
    "blocks.*.conv.o": "blk.*.shortconv.out_proj",
    **{f"blocks.*.delta.{part}": "blk.*.attn_qkv" for part in "qkv"},
    **{f"blocks.*.delta.{part}_filter": "blk.*.ssm_conv1d" for part in "qkv"},
    "blocks.*.delta.gate": "blk.*.attn_gate",
    "blocks.*.delta.beta": "blk.*.ssm_beta",
    "blocks.*.delta.dt": "blk.*.ssm_alpha",
    "blocks.*.delta.dt_offset": Stored("blk.*.ssm_dt.bias", bare=True),
    "blocks.*.delta.log_rate": Stored("blk.*.ssm_a", bare=True),
    "blocks.*.delta.z_norm": "blk.*.ssm_norm",
    "blocks.*.delta.o": "blk.*.ssm_out",
    "blocks.*.ln1_post": "blk.*.post_attention_norm",
    "blocks.*.ln2": "blk.*.ffn_norm",
    **{f"blocks.*.mlp.{part}": f"blk.*.ffn_{part}" for part in ("gate", "up", "down")},
    "blocks.*.mlp.router": "blk.*.ffn_gate_inp",
    **{f"blocks.*.mlp.experts.*.{part}": f"blk.*.ffn_{part}_exps.*" for part in ("gate", "up", "down")},
    "blocks.*.mlp.shared_gate": "blk.*.ffn_gate_inp_shexp",
    **{f"blocks.*.mlp.shared.{part}": f"blk.*.ffn_{part}_shexp" for part in ("gate", "up", "down")},
    "blocks.*.ln2_post": "blk.*.post_ffw_norm",
    "blocks.*.embed.gate": "blk.*.inp_gate",
    "blocks.*.embed.down": "blk.*.proj",
    "blocks.*.ln3_post": "blk.*.post_norm",
    "blocks.*.scale": Stored("blk.*.layer_output_scale", single=True),
    "ln_final": "output_norm",
    "unembed": "output",
}
PAIRED: TensorTable = {
    **TENSORS,
    "blocks.*.attn.q": Stored("blk.*.attn_q", paired=True),
    "blocks.*.attn.k": Stored("blk.*.attn_k", paired=True),
}
PHI3: TensorTable = {
    **TENSORS,
    **{f"blocks.*.attn.{part}": "blk.*.attn_qkv" for part in "qkv"},
    "blocks.*.mlp.gate": "blk.*.ffn_up",
}
LFM2: TensorTable = {**TENSORS, "ln_final": "token_embd_norm"}
QWEN3_5: TensorTable = {
    **TENSORS,
    **{f"blocks.*.attn.{part}": Stored("blk.*.attn_q", per_head=True) for part in ("q", "gate")},
    "blocks.*.ln2": "blk.*.post_attention_norm",
}
_FUSED = {  # tensors that only some converters write, and the modules that each stacks
    "attn_qkv_gate": ("delta.q", "delta.k", "delta.v", "delta.gate"),
    "ssm_beta_alpha": ("delta.beta", "delta.dt"),
    "ffn_gate_up_exps.*": ("mlp.experts.*.gate", "mlp.experts.*.up"),
}


def with_fused(table: TensorTable, entries: Mapping[str, Entry]) -> TensorTable:
    present = {name.split(".")[2] for name in entries if name.count(".") > 2}
    fused = {name: modules for name, modules in _FUSED.items() if name.removesuffix(".*") in present}
    return {**table, **{f"blocks.*.{module}": f"blk.*.{name}" for name in fused for module in fused[name]}}


def as_original(entry: Entry) -> list[Entry]:
    """A layer's experts share one tensor, and a rate of decay is stored as minus itself, not as its logarithm."""
    if entry.name.endswith(".ssm_a") and entry.encoding == FLOATS["F32"]:
        return [replace(entry, encoding=replace(FLOATS["F32"], decode=_log_rate))]
    if entry.name.endswith(".ssm_a"):
        raise entry.file.damaged(f"tensor {entry.name!r:.80} is not of type F32")
    if not entry.name.endswith("_exps.weight") or len(entry.shape) != 3:
        return [entry]
    count, stem = entry.shape[0], entry.name.removesuffix(".weight")
    if count > MOST_EXPERTS:
        raise entry.file.damaged(f"tensor {entry.name!r:.80} has {count:,} experts, and the limit is {MOST_EXPERTS:,}")
    one = replace(entry, size=entry.size // count, shape=entry.shape[1:])
    return [replace(one, name=f"{stem}.{n}.weight", offset=entry.offset + n * one.size) for n in range(count)]


def _log_rate(raw: Array) -> Array:
    with np.errstate(all="ignore"):  # a NaN is reported where a token is chosen
        return np.asarray(np.log(-raw.view(np.float32)))
