"""One value that says everything the forward function needs to know about a model."""

from dataclasses import dataclass
from typing import Literal

Activation = Literal["relu", "silu", "gelu", "gelu_tanh", "sigmoid", "tanh"]
# What a model gives for each token: the next one's logits, its final state, or a cross-encoder's score.
Task = Literal["generate", "embed", "rerank"]


@dataclass(frozen=True)
class Norm:
    centre: bool  # subtract the mean first (LayerNorm) or not (RMSNorm)
    epsilon: float
    gain: bool = True
    bias: bool = False
    gain_offset: float = 0.0  # the stored gain is applied as gain_offset + gain
    epsilon_outside: bool = False  # std + epsilon, not sqrt(variance + epsilon)


@dataclass(frozen=True)
class Rotary:
    """Dimension `i` of a head pairs with `i + len(frequencies)`; dimensions past the pairs do not turn."""

    frequencies: tuple[float, ...]  # radians per position, one for each pair
    gain: float = 1.0  # some long-context scalings also stretch the turned vector
    growth: tuple[float, int] | None = None  # (β, n): queries are stretched by 1 + β · ln(1 + position // n)


@dataclass(frozen=True)
class Attention:
    heads: int
    kv_heads: int
    head_width: int
    scale: float  # multiplies the scores
    rotary: Rotary | None = None
    window: int | None = None  # a token sees this many positions, its own included
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: bool = False  # each head's query and key pass through the model's norm
    gated: bool = False  # a sigmoid of the input scales what the heads return
    causal: bool = True  # False: a token sees the whole text
    qk_norm_whole: bool = False  # that norm takes all of a token's heads together
    value_norm: bool = False  # each head's value passes through the model's norm, with no gain
    values_from_keys: bool = False  # one projection makes both
    score_cap: float | None = None  # a scaled score s becomes cap · tanh(s / cap)
    kv_layer: int | None = None  # it has no keys and values of its own, and reads this earlier layer's


@dataclass(frozen=True)
class ShortConvolution:
    length: int  # a token sees this many positions, its own included
    bias: bool = False


@dataclass(frozen=True)
class GatedDelta:
    heads: int
    key_heads: int  # queries have as many
    key_width: int
    value_width: int
    length: int  # of the convolution that queries, keys and values pass through
    activation: Activation  # after that convolution
    interleaved: bool = False  # heads take the key heads in rotation; otherwise neighbours share one


@dataclass(frozen=True)
class FeedForward:
    width: int
    activation: Activation
    gated: bool = False
    bias: bool = False


@dataclass(frozen=True)
class Experts:
    """`count` gated feed-forward layers, of which a router picks `chosen` for each token."""

    count: int
    chosen: int
    width: int  # of each
    activation: Activation
    rescaled: bool  # the chosen experts' weights are made to sum to one
    shared: FeedForward | None = None  # one more, that every token passes through


@dataclass(frozen=True)
class Block:
    mixer: Attention | ShortConvolution | GatedDelta  # moves information between positions
    mlp: FeedForward | Experts  # works on each position alone
    scaled: bool = False  # a learned factor multiplies the stream that leaves the block


@dataclass(frozen=True)
class LayerEmbeddings:
    """Each block has a narrow embedding of its own for every token, which it gates and adds to the stream."""

    width: int
    activation: Activation  # of the gate


@dataclass(frozen=True)
class Architecture:
    family: str
    vocabulary: int  # rows of the embedding, which may be more than the tokenizer has tokens
    width: int
    context: int
    blocks: tuple[Block, ...]
    norm: Norm
    # "pre": norm, sublayer, add. "post": sublayer, add, norm, and no final norm.
    # "sandwich": as "pre", and each sublayer's output is normed too. "parallel": both sublayers read the block's input.
    # "reordered": sublayer, norm, add.
    layout: Literal["pre", "post", "sandwich", "parallel", "reordered"] = "pre"
    positions: Literal["learned", "sinusoidal"] | None = None  # a table added to the embedding
    tied: bool = False  # the head is the embedding
    embedding_scale: float = 1.0
    residual_scale: float = 1.0  # multiplies each sublayer's output
    logit_scale: float = 1.0
    token_types: int = 0  # rows of a table added to the embedding, which tells the two texts of a pair apart
    embedding_norm: bool = False
    task: Task = "generate"
    logit_cap: float | None = None  # a scaled logit s becomes cap · tanh(s / cap)
    layer_embeddings: LayerEmbeddings | None = None
