"""Each block of the toy at the last position, as a chain of steps that a learner can follow with a calculator."""

import numpy as np

from nextoken.arrays import Array
from nextoken.explorer.lab import Answer, Lab, switched_off
from nextoken.explorer.questions import Pass
from nextoken.probes import Trace

KEYS = 12  # the last positions, whose keys and values are listed; the earlier ones are taken together


def blocks(lab: Lab, question: Pass) -> list[Answer]:
    with lab.alone:
        cached = lab.model.trace(question.ids, ["*.hook_k", "*.hook_v"], switched_off(question.off), logits="last")
    return [_block(lab, lab.trace(question), cached, layer) for layer in range(len(lab.model.architecture.blocks))]


def _block(lab: Lab, trace: Trace, cached: Trace, layer: int) -> Answer:
    prefix = f"blocks.{layer}."

    def last(hook: str) -> Array:
        return np.ravel(trace[prefix + hook][-1])

    def product(name: str, before: str, after: str) -> Answer:
        vector, results = last(before), last(after)
        matrix = lab.model.weights[prefix + name].reshape(len(vector), len(results))
        return _listed(vector=vector, matrix=matrix, results=results)

    def norm(stream: str, added: str, results: str) -> Answer:
        return _listed(stream=last(stream), added=last(added), results=last(results))

    keys, values = (cached[f"{prefix}attn.hook_{name}"][:, 0] for name in "kv")
    scores, pattern = (trace[f"{prefix}attn.hook_{name}"][0, -1] for name in ("attn_scores", "pattern"))
    first = max(len(keys) - KEYS, 0)
    weights, rows, rest = pattern[first:], values[first:], pattern[:first].sum(dtype=np.float64)
    if first:
        weights, rows = np.append(rest, weights), np.vstack([pattern[:first] @ values[:first] / rest, rows])
    looked_at = {
        "tokens": [{"position": at, "text": cached.tokens[at]} for at in range(first, len(keys))],
        "earlier": {"count": first, "weight": float(rest)},
    }
    matched = _listed(vector=last("attn.hook_q"), matrix=keys[first:].T, results=scores[first:], after=pattern[first:])
    return {
        "W_Q": product("attn.W_Q", "hook_resid_pre", "attn.hook_q"),
        "W_K": product("attn.W_K", "hook_resid_pre", "attn.hook_k"),
        "W_V": product("attn.W_V", "hook_resid_pre", "attn.hook_v"),
        "scores": matched | looked_at | {"root": keys.shape[1]},
        "blend": _listed(vector=weights, matrix=rows, results=pattern @ values) | looked_at,
        "W_O": product("attn.W_O", "attn.hook_z", "hook_attn_out"),
        "norm1": norm("hook_resid_pre", "hook_attn_out", "hook_resid_mid"),
        "W_in": product("mlp.W_in", "hook_resid_mid", "mlp.hook_pre") | _listed(after=last("mlp.hook_post")),
        "W_out": product("mlp.W_out", "mlp.hook_post", "hook_mlp_out"),
        "norm2": norm("hook_resid_mid", "hook_mlp_out", "hook_resid_post"),
    }


def _listed(**arrays: Array) -> Answer:
    return {name: values.astype(float).round(7).tolist() for name, values in arrays.items()}
