"""The model, written once. Running `forward` records the plan that every back end replays.

Each call names its result. Names with `hook_` in them are TransformerLens's, and can be tapped and patched.
"""

from nextoken.architecture import Architecture, Attention, Block, Experts, FeedForward, GatedDelta, ShortConvolution
from nextoken.mixers import gated_delta, short_convolution
from nextoken.plan import LOGITS, Plan
from nextoken.recorder import Recorder


def forward(model: Architecture) -> Plan:
    """Token ids → logits [tokens, vocabulary]."""
    ops = Recorder()
    x = ops.embed("embed.rows", "embed", model.vocabulary, model.width, by="id")
    x = ops.scale("hook_embed", x, model.embedding_scale)
    if model.positions:
        where = ops.embed("hook_pos_embed", "pos_embed", model.context, model.width, by="position")
        x = ops.add("embed.placed", x, where)

    for layer, spec in enumerate(model.blocks):
        x = block(ops, model, spec, layer, x)

    if model.layout != "post":
        x = ops.norm("ln_final", x, model.norm)
    scores = ops.linear("unembed.out", x, "embed" if model.tied else "unembed", (model.vocabulary,))
    ops.scale(LOGITS, scores, model.logit_scale)
    return ops.plan()


def block(ops: Recorder, model: Architecture, spec: Block, layer: int, x: str) -> str:
    """Two sublayers, each of which reads the residual stream and adds to it."""
    at = f"blocks.{layer}"

    def read(norm: str, stream: str) -> str:
        return stream if model.layout == "post" else ops.norm(f"{at}.{norm}", stream, model.norm)

    def write(norm: str, name: str, update: str, stream: str, result: str) -> str:
        if model.layout == "sandwich":
            update = ops.norm(f"{at}.{norm}_post", update, model.norm)
        update = ops.scale(f"{at}.{name}", update, model.residual_scale)
        stream = ops.add(f"{at}.{norm}_sum", stream, update)
        if model.layout == "post":
            stream = ops.norm(f"{at}.{norm}", stream, model.norm)
        return ops.alias(f"{at}.{result}", stream)

    def mix(y: str) -> str:
        match spec.mixer:
            case Attention():
                return attention(ops, model, spec.mixer, layer, y)
            case ShortConvolution():
                return short_convolution(ops, model, spec.mixer, f"{at}.conv", y)
            case GatedDelta():
                return gated_delta(ops, model, spec.mixer, f"{at}.delta", y)

    def think(y: str) -> str:
        if isinstance(spec.mlp, Experts):
            return experts(ops, model, spec.mlp, f"{at}.mlp", y)
        return feed_forward(ops, model, spec.mlp, f"{at}.mlp", y)

    parallel = model.layout == "parallel"
    before = ops.alias(f"{at}.hook_resid_pre", x)
    mixed = mix(read("ln1", before))
    middle = write("ln1", "hook_attn_out", mixed, before, "resid_sum" if parallel else "hook_resid_mid")
    thought = think(read("ln2", before if parallel else middle))
    return write("ln2", "hook_mlp_out", thought, middle, "hook_resid_post")


def attention(ops: Recorder, model: Architecture, spec: Attention, layer: int, x: str) -> str:
    """Each position asks (q) what earlier positions offer (k), and takes a weighted mean of what they hold (v)."""
    at = f"blocks.{layer}.attn"

    def project(letter: str, heads: int) -> str:  # [tokens, heads, head width]
        return ops.linear(f"{at}.hook_{letter}", x, f"{at}.{letter}", (heads, spec.head_width), spec.qkv_bias)

    def place(letter: str, y: str) -> str:
        if spec.qk_norm:
            y = ops.norm(f"{at}.{letter}_norm", y, model.norm)
        return ops.rotate(f"{at}.hook_rot_{letter}", y, spec.rotary) if spec.rotary else y

    q = place("q", project("q", spec.heads))
    keys = ops.remember(f"{at}.keys", place("k", project("k", spec.kv_heads)), layer, spec, "keys")
    values = ops.remember(f"{at}.values", project("v", spec.kv_heads), layer, spec, "values")
    z = ops.attend(f"{at}.hook_z", q, keys, values, layer, spec)
    if spec.gated:
        gate = ops.activate(f"{at}.gate_open", project("gate", spec.heads), "sigmoid")
        z = ops.multiply(f"{at}.hook_gated_z", z, gate)
    return ops.linear(f"{at}.out", z, f"{at}.o", (model.width,), spec.out_bias)


def feed_forward(ops: Recorder, model: Architecture, spec: FeedForward, at: str, x: str) -> str:
    """Widen, bend, narrow. A gated one multiplies the bent half by a straight one."""
    wide = (spec.width,)
    if spec.gated:
        gate = ops.linear(f"{at}.hook_pre", x, f"{at}.gate", wide, spec.bias)
        gate = ops.activate(f"{at}.gate_open", gate, spec.activation)
        up = ops.linear(f"{at}.hook_pre_linear", x, f"{at}.up", wide, spec.bias)
        hidden = ops.multiply(f"{at}.hook_post", gate, up)
    else:
        up = ops.linear(f"{at}.hook_pre", x, f"{at}.up", wide, spec.bias)
        hidden = ops.activate(f"{at}.hook_post", up, spec.activation)
    return ops.linear(f"{at}.out", hidden, f"{at}.down", (model.width,), spec.bias)


def experts(ops: Recorder, model: Architecture, spec: Experts, at: str, x: str) -> str:
    """A router picks a few of many gated feed-forward layers for each token, and weighs what they return."""
    scores = ops.linear(f"{at}.hook_router_logits", x, f"{at}.router", (spec.count,), delicate=True)
    weights = ops.route(f"{at}.hook_expert_weights", scores, spec)
    chosen = ops.largest(f"{at}.chosen", weights, spec.chosen, "places")
    shares = ops.largest(f"{at}.shares", weights, spec.chosen, "values")

    def project(name: str, y: str, part: str, width: int) -> str:  # [tokens, chosen, width]
        matrices = [f"{at}.experts.{expert}.{part}" for expert in range(spec.count)]
        return ops.expert_linear(f"{at}.{name}", y, chosen, matrices, width)

    gate, up = project("hook_pre", x, "gate", spec.width), project("hook_pre_linear", x, "up", spec.width)
    hidden = ops.multiply(f"{at}.hook_post", ops.activate(f"{at}.gate_open", gate, spec.activation), up)
    routed = ops.blend(f"{at}.routed", project("hook_expert_out", hidden, "down", model.width), shares)
    if not spec.shared:
        return routed
    share = ops.linear(f"{at}.shared_score", x, f"{at}.shared_gate", (1,), delicate=True)
    share = ops.activate(f"{at}.hook_shared_weight", share, "sigmoid")
    shared = ops.blend(f"{at}.shared_part", feed_forward(ops, model, spec.shared, f"{at}.shared", x), share)
    return ops.add(f"{at}.out", routed, shared)
