"""BERT: an encoder, with bidirectional attention and a norm after each sublayer. With a classifier, a cross-encoder."""

from nextoken.architecture import Architecture, Attention, Block, FeedForward, Norm
from nextoken.families import parts
from nextoken.families.config import Config
from nextoken.families.family import Family, TensorTable

_CLASSIFIER = "BertForSequenceClassification"
TENSORS: TensorTable = {
    "embed": "embeddings.word_embeddings",
    "pos_embed": "embeddings.position_embeddings",
    "type_embed": "embeddings.token_type_embeddings",
    "ln_embed": "embeddings.LayerNorm",
    "blocks.*.attn.q": "encoder.layer.*.attention.self.query",
    "blocks.*.attn.k": "encoder.layer.*.attention.self.key",
    "blocks.*.attn.v": "encoder.layer.*.attention.self.value",
    "blocks.*.attn.o": "encoder.layer.*.attention.output.dense",
    "blocks.*.ln1": "encoder.layer.*.attention.output.LayerNorm",
    "blocks.*.mlp.up": "encoder.layer.*.intermediate.dense",
    "blocks.*.mlp.down": "encoder.layer.*.output.dense",
    "blocks.*.ln2": "encoder.layer.*.output.LayerNorm",
    "pooler": "pooler.dense",
    "classifier": "classifier",
    "unembed": "cls.predictions.decoder",
}
DEFAULTS = {
    "vocab_size": 30_522,
    "hidden_size": 768,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "intermediate_size": 3072,
    "max_position_embeddings": 512,
}


def architecture(config: Config) -> Architecture:
    config.refuse("is_decoder", "add_cross_attention")
    config.choice("position_embedding_type", {"absolute": None}, "absolute")
    width, heads = config.count("hidden_size"), config.count("num_attention_heads")
    if width % heads:
        raise config.error(f"hidden_size ({width}) must be a multiple of num_attention_heads ({heads})")
    scores = _CLASSIFIER.lower() in str(config.values.get("architectures")).lower()
    if scores and (labels := config.count("num_labels", len(config.section("id2label").values) or 2)) != 1:
        raise config.error(f"this classifier has {labels} labels (id2label), and a cross-encoder that reranks has one")
    head_width = width // heads
    mixer = Attention(heads, heads, head_width, head_width**-0.5, qkv_bias=True, out_bias=True, causal=False)
    activation = config.choice("hidden_act", parts.ACTIVATIONS, "gelu")
    mlp = FeedForward(config.count("intermediate_size"), activation, bias=True)
    return Architecture(
        family="bert",
        vocabulary=config.count("vocab_size"),
        width=width,
        context=config.count("max_position_embeddings"),
        blocks=tuple(Block(mixer, mlp) for _ in parts.layers(config)),
        norm=Norm(centre=True, epsilon=config.number("layer_norm_eps", 1e-12), bias=True),
        layout="post",
        positions="learned",
        token_types=config.count("type_vocab_size", 2, least=2 if scores else 1),
        embedding_norm=True,
        task="rerank" if scores else "embed",
    )


BERT = Family("bert", ("BertModel", "BertForMaskedLM", _CLASSIFIER), architecture, TENSORS, DEFAULTS, ("bert.",))
