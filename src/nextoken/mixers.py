"""Two ways to move information between positions that, unlike attention, keep a state of fixed size."""

from dataclasses import replace

from nextoken.architecture import Architecture, GatedDelta, Norm, ShortConvolution
from nextoken.recorder import Recorder


def short_convolution(ops: Recorder, model: Architecture, spec: ShortConvolution, at: str, x: str) -> str:
    """Each channel is blended with its last few positions, between a gate on the way in and one on the way out."""
    shape = (model.width,)
    in_gate, out_gate, value = (
        ops.linear(f"{at}.hook_{part}", x, f"{at}.{part}", shape, spec.bias) for part in ("in_gate", "out_gate", "v")
    )
    gated = ops.multiply(f"{at}.hook_pre_conv", in_gate, value)
    blended = ops.convolve(f"{at}.hook_post_conv", gated, f"{at}.filter", spec.length, spec.bias)
    z = ops.multiply(f"{at}.hook_z", blended, out_gate)
    return ops.linear(f"{at}.out", z, f"{at}.o", shape, spec.bias)


def gated_delta(ops: Recorder, model: Architecture, spec: GatedDelta, at: str, x: str) -> str:
    """Each head has a matrix that maps keys to values. A token fades it, corrects it towards k → v, and asks it q."""
    keys, values = (spec.key_heads, spec.key_width), (spec.heads, spec.value_width)
    parts = {"q": keys, "k": keys, "v": values}
    raw = {part: ops.linear(f"{at}.hook_{part}_pre_conv", x, f"{at}.{part}", shape) for part, shape in parts.items()}
    gate = ops.linear(f"{at}.hook_gate", x, f"{at}.gate", values)
    strength = ops.linear(f"{at}.strength", x, f"{at}.beta", (spec.heads,), delicate=True)
    pace = ops.linear(f"{at}.pace", x, f"{at}.dt", (spec.heads,), delicate=True)

    q, k, v = (ops.convolve(f"{at}.{part}_blended", raw[part], f"{at}.{part}_filter", spec.length) for part in "qkv")

    def direction(part: str, y: str, length: float) -> str:  # a root mean square of 1 is a length of √width
        y = ops.activate(f"{at}.{part}_bent", y, spec.activation)
        y = ops.norm(f"{at}.{part}_norm", y, Norm(centre=False, epsilon=1e-6 / spec.key_width, gain=False))
        return ops.scale(f"{at}.hook_{part}", y, length * spec.key_width**-0.5)

    q, k = direction("q", q, spec.key_width**-0.5), direction("k", k, 1)
    v = ops.activate(f"{at}.hook_v", v, spec.activation)
    beta = ops.activate(f"{at}.hook_beta", strength, "sigmoid")
    decay = ops.decay(f"{at}.hook_decay", pace, f"{at}.dt_offset", f"{at}.log_rate")
    z = ops.delta_rule(f"{at}.hook_z", q, k, v, beta, decay, at, spec)
    z = ops.norm(f"{at}.z_norm", z, replace(model.norm, gain_offset=0.0))
    z = ops.multiply(f"{at}.hook_gated_z", z, ops.activate(f"{at}.gate_open", gate, "silu"))
    return ops.linear(f"{at}.out", z, f"{at}.o", (model.width,))
