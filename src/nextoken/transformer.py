"""The model, written once. Running `forward` records the plan that every back end replays.

Each call names its result. Names with `hook_` in them are TransformerLens's, and can be tapped and patched.
A `role` tells quantization and the probes what an operation is for.
"""

from dataclasses import replace

from nextoken.architecture import (
    Architecture,
    Attention,
    Block,
    Experts,
    FeedForward,
    GatedDelta,
    LayerEmbeddings,
    Norm,
    ShortConvolution,
)
from nextoken.graph.ops import Role
from nextoken.graph.plan import LOGITS, Plan
from nextoken.graph.recorder import Recorder

_ROLES: dict[str, Role] = {"q": "query", "k": "key", "v": "value", "gate": "gate"}


def forward(model: Architecture) -> Plan:
    """Token ids → logits [tokens, vocabulary]; or, by the model's task, final states or scores."""
    ops = Recorder()
    x = ops.embed("embed.rows", "embed", model.vocabulary, model.width, by="id")
    x = ops.scale("hook_embed", x, model.embedding_scale, role="embedding")
    if model.positions:
        where = ops.embed("hook_pos_embed", "pos_embed", model.context, model.width, by="position", role="position")
        x = ops.add("embed.placed", x, where)
    if model.token_types:
        types = ops.embed("hook_token_type_embed", "type_embed", model.token_types, model.width, by="type")
        x = ops.add("embed.typed", x, types)
    if model.embedding_norm:
        x = ops.norm("ln_embed", x, model.norm)

    own = layer_embeddings(ops, model, model.layer_embeddings, x) if model.layer_embeddings else None
    for layer, spec in enumerate(model.blocks):
        ops.block = layer
        x = block(ops, model, spec, layer, x, own)
    ops.block = None

    if model.layout != "post":
        x = ops.norm("ln_final", x, model.norm)
    if model.task != "generate":
        return ops.plan(output=ops.alias(LOGITS, classifier(ops, model, x) if model.task == "rerank" else x))
    scores = ops.linear("unembed.out", x, "embed" if model.tied else "unembed", (model.vocabulary,), role="head")
    if cap := model.logit_cap:
        scores = ops.activate("unembed.capped", ops.scale("unembed.scaled", scores, model.logit_scale / cap), "tanh")
    return ops.plan(output=ops.scale(LOGITS, scores, cap or model.logit_scale))


def classifier(ops: Recorder, model: Architecture, x: str) -> str:
    """BERT's pooler, then one output. A pair's score is that of its first token."""
    x = ops.linear("pooler.out", x, "pooler", (model.width,), bias=True, keep_precision=True)
    x = ops.activate("pooler.hook_pooler_out", x, "tanh")
    return ops.linear("classifier.out", x, "classifier", (1,), bias=True, keep_precision=True)


def block(ops: Recorder, model: Architecture, spec: Block, layer: int, x: str, embeddings: str | None) -> str:
    """Two sublayers, each of which reads the residual stream and adds to it."""
    at = f"blocks.{layer}"

    def read(norm: str, stream: str) -> str:
        return stream if model.layout in ("post", "reordered") else ops.norm(f"{at}.{norm}", stream, model.norm)

    def write(norm: str, name: str, role: Role, update: str, stream: str) -> str:
        if model.layout in ("sandwich", "reordered"):
            update = ops.norm(f"{at}.{norm}_post", update, model.norm)
        update = ops.scale(f"{at}.{name}", update, model.residual_scale, role)
        stream = ops.add(f"{at}.{norm}_sum", stream, update)
        return ops.norm(f"{at}.{norm}", stream, model.norm) if model.layout == "post" else stream

    def mixer(y: str) -> str:
        match spec.mixer:
            case Attention():
                return attention(ops, model, spec.mixer, layer, y)
            case ShortConvolution():
                return short_convolution(ops, model, spec.mixer, f"{at}.conv", y)
            case GatedDelta():
                return gated_delta(ops, model, spec.mixer, f"{at}.delta", y)

    def mlp(y: str) -> str:
        if isinstance(spec.mlp, Experts):
            return experts(ops, model, spec.mlp, f"{at}.mlp", y)
        return feed_forward(ops, model, spec.mlp, f"{at}.mlp", y)

    parallel = model.layout == "parallel"
    before = ops.alias(f"{at}.hook_resid_pre", x)
    x = write("ln1", "hook_attn_out", "mixer_update", mixer(read("ln1", before)), before)
    x = ops.alias(f"{at}.resid_sum" if parallel else f"{at}.hook_resid_mid", x)
    mlp_in = ops.alias(f"{at}.hook_mlp_in", before if parallel else x)
    x = write("ln2", "hook_mlp_out", "mlp_update", mlp(read("ln2", mlp_in)), x)
    if model.layer_embeddings and embeddings:
        update = gated_embedding(ops, model, model.layer_embeddings, layer, x, embeddings)
        x = write("ln3", "hook_layer_embed", "layer_embedding", update, x)
    return ops.alias(f"{at}.hook_resid_post", ops.gain(f"{at}.scale", x) if spec.scaled else x)


def attention(ops: Recorder, model: Architecture, spec: Attention, layer: int, x: str) -> str:
    """Self-attention: each query weighs the values of the positions that it sees, by its product with their keys."""
    at = f"blocks.{layer}.attn"

    def project(letter: str, heads: int) -> str:  # [tokens, heads, head width]
        shape = heads, spec.head_width
        return ops.linear(f"{at}.hook_{letter}", x, f"{at}.{letter}", shape, spec.qkv_bias, role=_ROLES[letter])

    def place(letter: str, y: str, heads: int) -> str:
        if spec.qk_norm_whole:
            y = ops.alias(f"{at}.{letter}_whole", y, (heads * spec.head_width,))
            y = ops.norm(f"{at}.{letter}_norm", y, model.norm)
            y = ops.alias(f"{at}.{letter}_heads", y, (heads, spec.head_width))
        elif spec.qk_norm:
            y = ops.norm(f"{at}.{letter}_norm", y, model.norm)
        if not spec.rotary:
            return y
        rotary = spec.rotary if letter == "q" else replace(spec.rotary, growth=None)
        return ops.rotate(f"{at}.hook_rot_{letter}", y, rotary)

    q = place("q", project("q", spec.heads), spec.heads)
    if spec.kv_layer is None:
        k = project("k", spec.kv_heads)
        keys = ops.kv_write(f"{at}.keys", place("k", k, spec.kv_heads), layer, spec, "keys")
        v = ops.alias(f"{at}.hook_v", k) if spec.values_from_keys else project("v", spec.kv_heads)
        if spec.value_norm:
            v = ops.norm(f"{at}.v_norm", v, replace(model.norm, gain=False))
        values = ops.kv_write(f"{at}.values", v, layer, spec, "values")
    else:
        layer = spec.kv_layer
        keys, values = f"blocks.{layer}.attn.keys", f"blocks.{layer}.attn.values"
    z = ops.attend(f"{at}.hook_z", q, keys, values, layer, spec)
    if spec.gated:
        gate = ops.activate(f"{at}.gate_open", project("gate", spec.heads), "sigmoid")
        z = ops.multiply(f"{at}.hook_gated_z", z, gate)
    return ops.linear(f"{at}.out", z, f"{at}.o", (model.width,), spec.out_bias, role="output")


def short_convolution(ops: Recorder, model: Architecture, spec: ShortConvolution, at: str, x: str) -> str:
    """A short causal convolution of each channel, between an input gate and an output gate."""
    shape = (model.width,)
    in_gate, out_gate, value = (
        ops.linear(f"{at}.hook_{part}", x, f"{at}.{part}", shape, spec.bias, role=_ROLES.get(part))
        for part in ("in_gate", "out_gate", "v")
    )
    gated = ops.multiply(f"{at}.hook_pre_conv", in_gate, value)
    convolved = ops.convolve(f"{at}.hook_post_conv", gated, f"{at}.filter", spec.length, spec.bias)
    z = ops.multiply(f"{at}.hook_z", convolved, out_gate)
    return ops.linear(f"{at}.out", z, f"{at}.o", shape, spec.bias, role="output")


def gated_delta(ops: Recorder, model: Architecture, spec: GatedDelta, at: str, x: str) -> str:
    """Gated DeltaNet: each head's state maps keys to values. A token decays it, moves it towards k → v, and reads q."""
    keys, values = (spec.key_heads, spec.key_width), (spec.heads, spec.value_width)
    parts = {"q": keys, "k": keys, "v": values}
    raw = {
        part: ops.linear(f"{at}.hook_{part}_pre_conv", x, f"{at}.{part}", shape, role=_ROLES[part])
        for part, shape in parts.items()
    }
    gate = ops.linear(f"{at}.hook_gate", x, f"{at}.gate", values, role="gate")
    beta_logit = ops.linear(f"{at}.beta_logit", x, f"{at}.beta", (spec.heads,), keep_precision=True)
    dt_logit = ops.linear(f"{at}.dt_logit", x, f"{at}.dt", (spec.heads,), keep_precision=True)

    q, k, v = (ops.convolve(f"{at}.{part}_convolved", raw[part], f"{at}.{part}_filter", spec.length) for part in "qkv")

    def direction(part: str, y: str, length: float) -> str:  # a root mean square of 1 is a length of √width
        y = ops.activate(f"{at}.{part}_activated", y, spec.activation)
        y = ops.norm(f"{at}.{part}_norm", y, Norm(centre=False, epsilon=1e-6 / spec.key_width, gain=False))
        return ops.scale(f"{at}.hook_{part}", y, length * spec.key_width**-0.5)

    q, k = direction("q", q, spec.key_width**-0.5), direction("k", k, 1)
    v = ops.activate(f"{at}.hook_v", v, spec.activation)
    beta = ops.activate(f"{at}.hook_beta", beta_logit, "sigmoid")
    decay = ops.decay(f"{at}.hook_decay", dt_logit, f"{at}.dt_offset", f"{at}.log_rate")
    z = ops.delta_rule(f"{at}.hook_z", q, k, v, beta, decay, at, spec)
    z = ops.norm(f"{at}.z_norm", z, replace(model.norm, gain_offset=0.0))
    z = ops.multiply(f"{at}.hook_gated_z", z, ops.activate(f"{at}.gate_open", gate, "silu"))
    return ops.linear(f"{at}.out", z, f"{at}.o", (model.width,), role="output")


def feed_forward(ops: Recorder, model: Architecture, spec: FeedForward, at: str, x: str) -> str:
    """The MLP: up projection, activation, down projection. A gated MLP multiplies an activated gate by the up one."""
    wide = (spec.width,)
    if spec.gated:
        gate = ops.linear(f"{at}.hook_pre", x, f"{at}.gate", wide, spec.bias, role="gate")
        gate = ops.activate(f"{at}.gate_open", gate, spec.activation)
        up = ops.linear(f"{at}.hook_pre_linear", x, f"{at}.up", wide, spec.bias, role="up")
        hidden = ops.multiply(f"{at}.hook_post", gate, up)
    else:
        up = ops.linear(f"{at}.hook_pre", x, f"{at}.up", wide, spec.bias, role="up")
        hidden = ops.activate(f"{at}.hook_post", up, spec.activation)
    return ops.linear(f"{at}.out", hidden, f"{at}.down", (model.width,), spec.bias, role="down")


def layer_embeddings(ops: Recorder, model: Architecture, spec: LayerEmbeddings, x: str) -> str:
    """[tokens, blocks, width]: half from a table of their own, and half projected from the main embedding."""
    at, shape = "layer_embed", (len(model.blocks), spec.width)
    rows = ops.embed(f"{at}.rows", f"{at}.table", model.vocabulary, shape[0] * spec.width, by="id")
    rows = ops.scale(f"{at}.stored", ops.alias(f"{at}.by_block", rows, shape), spec.width**0.5)
    x = ops.scale(f"{at}.scaled", ops.linear(f"{at}.projected", x, f"{at}.projection", shape), model.width**-0.5)
    return ops.scale(f"{at}.out", ops.add(f"{at}.sum", ops.norm(f"{at}.norm", x, model.norm), rows), 0.5**0.5)


def gated_embedding(ops: Recorder, model: Architecture, spec: LayerEmbeddings, layer: int, x: str, rows: str) -> str:
    """A gated MLP in which the block's own embedding stands in for the up projection."""
    at = f"blocks.{layer}.embed"
    own = ops.slice(f"{at}.hook_rows", rows, layer)
    gate = ops.linear(f"{at}.hook_pre", x, f"{at}.gate", (spec.width,), role="gate")
    hidden = ops.multiply(f"{at}.hook_post", ops.activate(f"{at}.gate_open", gate, spec.activation), own)
    return ops.linear(f"{at}.out", hidden, f"{at}.down", (model.width,), role="down")


def experts(ops: Recorder, model: Architecture, spec: Experts, at: str, x: str) -> str:
    """A mixture of experts: a router picks the top few of many gated MLPs for each token, and weighs their outputs."""
    scores = ops.linear(f"{at}.hook_router_logits", x, f"{at}.router", (spec.count,), keep_precision=True)
    weights = ops.route(f"{at}.hook_expert_weights", scores, spec)
    chosen = ops.top_k(f"{at}.chosen", weights, spec.chosen, "places")
    shares = ops.top_k(f"{at}.shares", weights, spec.chosen, "values")

    def project(name: str, y: str, part: Role, width: int) -> str:  # [tokens, chosen, width]
        matrices = [f"{at}.experts.{expert}.{part}" for expert in range(spec.count)]
        return ops.expert_linear(f"{at}.{name}", y, chosen, matrices, width, role=part)

    gate, up = project("hook_pre", x, "gate", spec.width), project("hook_pre_linear", x, "up", spec.width)
    hidden = ops.multiply(f"{at}.hook_post", ops.activate(f"{at}.gate_open", gate, spec.activation), up)
    routed = ops.blend(f"{at}.routed", project("hook_expert_out", hidden, "down", model.width), shares)
    if not spec.shared:
        return routed
    share = ops.linear(f"{at}.shared_score", x, f"{at}.shared_gate", (1,), keep_precision=True)
    share = ops.activate(f"{at}.hook_shared_weight", share, "sigmoid")
    shared = ops.blend(f"{at}.shared_part", feed_forward(ops, model, spec.shared, f"{at}.shared", x), share)
    return ops.add(f"{at}.out", routed, shared)
