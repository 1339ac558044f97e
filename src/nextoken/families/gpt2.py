"""GPT-2: learned positions, LayerNorm, and matrices stored as [inputs, outputs]."""

from nextoken.architecture import Architecture, Attention, Block, FeedForward, Norm
from nextoken.families.config import MOST_LAYERS, Config
from nextoken.families.family import Family, Stored, TensorTable
from nextoken.families.parts import ACTIVATIONS

_QKV = Stored("h.*.attn.c_attn", transposed=True)
TENSORS: TensorTable = {
    "embed": "wte",
    "pos_embed": "wpe",
    "blocks.*.ln1": "h.*.ln_1",
    "blocks.*.attn.q": _QKV,
    "blocks.*.attn.k": _QKV,
    "blocks.*.attn.v": _QKV,
    "blocks.*.attn.o": Stored("h.*.attn.c_proj", transposed=True),
    "blocks.*.ln2": "h.*.ln_2",
    "blocks.*.mlp.up": Stored("h.*.mlp.c_fc", transposed=True),
    "blocks.*.mlp.down": Stored("h.*.mlp.c_proj", transposed=True),
    "ln_final": "ln_f",
    "unembed": "lm_head",
}
DEFAULTS = {"vocab_size": 50_257, "n_positions": 1024, "n_embd": 768, "n_layer": 12, "n_head": 12}
_ALIASES = {  # transformers takes the usual names too, and prefers them
    "hidden_size": "n_embd",
    "max_position_embeddings": "n_positions",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
}


def architecture(config: Config) -> Architecture:
    config.refuse("add_cross_attention")
    config = config.changed(**{own: config.count(usual) for usual, own in _ALIASES.items() if config.has(usual)})
    width, heads = config.count("n_embd"), config.count("n_head")
    if width % heads:
        raise config.error(f"n_embd ({width}) must be a multiple of n_head ({heads})")
    scale = (width // heads) ** -0.5 if config.flag("scale_attn_weights", True) else 1.0
    activation = config.choice("activation_function", ACTIVATIONS, "gelu_new")
    mlp = FeedForward(config.count("n_inner", 4 * width), activation, bias=True)

    def block(layer: int) -> Block:
        damping = layer + 1 if config.flag("scale_attn_by_inverse_layer_idx") else 1
        return Block(Attention(heads, heads, width // heads, scale / damping, qkv_bias=True, out_bias=True), mlp)

    return Architecture(
        family="gpt2",
        vocabulary=config.count("vocab_size"),
        width=width,
        context=config.count("n_positions"),
        blocks=tuple(map(block, range(config.count("n_layer", most=MOST_LAYERS)))),
        norm=Norm(centre=True, epsilon=config.number("layer_norm_epsilon", 1e-5), bias=True),
        positions="learned",
        tied=config.flag("tie_word_embeddings", True),
    )


GPT2 = Family("gpt2", ("GPT2LMHeadModel", "GPT2Model"), architecture, TENSORS, DEFAULTS, prefixes=("transformer.",))
