"""Small random checkpoints that transformers writes, and the comparison with what transformers computes from them."""

import functools
import json

import numpy as np
import tokenizers

import nextoken
from nextoken.engine.stream import Stream

SPECIAL = ["<s>", "</s>"]  # ids 256 and 257
SIZES = {  # awkward on purpose: no size is a multiple of a vector's length
    "vocab_size": 258,
    "hidden_size": 60,
    "intermediate_size": 76,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "bos_token_id": 256,
    "eos_token_id": 257,
    "pad_token_id": None,
}


def write_tiny(folder, model_type, dtype="float32", shard_size="1GB", **settings):
    """Save a random model with a byte tokenizer. `settings` go to its config, over `SIZES`; `...` leaves one out."""
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    given = settings if "text_config" in settings else SIZES | settings
    config = transformers.AutoConfig.for_model(model_type, **{k: v for k, v in given.items() if v is not ...})
    torch.manual_seed(0)
    model = _model_class(config).from_config(config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.ndim > 1:  # large enough that attention is sharp and every term shows in the logits
                parameter.normal_(0, 1.5 * parameter.shape[-1] ** -0.5)
            else:
                parameter.normal_(0 if name.endswith("bias") else 1, 0.3)
        for name, buffer in model.named_buffers():
            if name.endswith("layer_scalar"):
                buffer.uniform_(0.5, 1.5)
    model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size=shard_size)
    write_byte_tokenizer(folder)
    return folder


def write_byte_tokenizer(folder):
    """One token for each byte, but for one rare byte, which makes way for the merge "th"."""
    tokens = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "th"]
    tokens.remove("ÿ")  # 0xFF is in no UTF-8 text
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({text: id for id, text in enumerate(tokens)}, [("t", "h")]))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.save(str(folder / "tokenizer.json"))


def edit_json(path, **changes):
    """Set keys of a JSON file; `...` removes one."""
    values = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in values.items() if value is not ...}))


def random_ids(count, seed=0):
    return np.random.default_rng(seed).integers(0, 256, count).tolist()


def in_float64(source):
    """transformers' own model of a folder or hub id."""
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.from_pretrained(source)
    options = {"attn_implementation": "sdpa", "experts_implementation": "eager"}  # eager attention drops to float32
    if getattr(config, "attn_logit_softcapping", None):  # but sdpa cannot cap scores
        options["attn_implementation"] = "eager"
    return _model_class(config).from_pretrained(source, dtype=torch.float64, **options).eval()


def logits_of(model, ids):
    import torch

    with torch.no_grad():
        return model(torch.tensor([ids]), use_cache=False).logits[0].numpy()


def assert_close(logits, expected):
    """The promise of `exact`, at every position."""
    assert logits.shape == expected.shape
    for got, wanted in zip(logits.astype(np.float64), expected, strict=True):
        np.testing.assert_array_less(np.abs(got - wanted).max(), 2e-3 + 3e-4 * np.abs(wanted).max())
        np.testing.assert_array_less(np.abs(_log_softmax(got) - _log_softmax(wanted)).max(), 2e-3)


def assert_matches_transformers(folder, backend, length=150, decoded=24, **options):
    """Decode the last `decoded` of `length` tokens from the cache, then run them all as one prompt."""
    model = nextoken.load(folder, backend=backend, speculate=False, **options)
    assert_same_model(model, _kept_in_float64(folder), random_ids(length - decoded), decoded)


def assert_same_model(model, original, prompt, decoded):
    steps = []
    request = model.request(prompt, max_tokens=decoded, ignore_end=True, seed=0)
    request.on_choice = lambda sampler, logits, token: steps.append(logits.copy())
    ids = prompt + Stream(model.engine, request).reply.ids
    expected = logits_of(original, ids)
    assert_close(np.stack(steps), expected[len(prompt) - 1 : -1])
    assert_close(model.logits(ids), expected)


_kept_in_float64 = functools.lru_cache(1)(in_float64)


def _model_class(config):
    import transformers

    multimodal = hasattr(config, "vision_config")
    return transformers.AutoModelForImageTextToText if multimodal else transformers.AutoModelForCausalLM


def _log_softmax(row):
    row = row - row.max()
    return row - np.log(np.exp(row).sum())
