"""Tokenizers to test with: two published ones, and a small one made here."""

from pathlib import Path

import pytest
import tokenizers
from huggingface_hub import snapshot_download
from tokenizers import decoders, pre_tokenizers, processors

from nextoken.text import Tokenizer


def download(name):
    return Path(snapshot_download(name, allow_patterns=["config.json", "tokenizer*.json", "special_tokens_map.json"]))


@pytest.fixture(scope="session")
def smol_folder():
    return download("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="session")
def gpt2_folder():
    return download("openai-community/gpt2")


@pytest.fixture(scope="session")
def smol(smol_folder):
    return Tokenizer.from_folder(smol_folder)


@pytest.fixture(scope="session")
def pieces():
    """A small tokenizer in the style of Llama 2 and Phi-3: ▁ for a space, byte fallback, and a start token added."""
    merges = [("▁", "a"), ("h", "i"), ("▁", "hi"), ("▁", "▁")]
    names = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *"abhi", *map("".join, merges)]
    vocabulary = {name: id for id, name in enumerate(names)}
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges, byte_fallback=True))
    inner.add_special_tokens(["<unk>", "<s>", "</s>", tokenizers.AddedToken("<|end|>", rstrip=True, normalized=False)])
    inner.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    inner.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    inner.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    )
    template = "{{ bos_token }}{% for message in messages %}{{ message.content }}<|end|>\n{% endfor %}"
    return Tokenizer(inner, start_id=1, end_ids=[2], chat_template=template, special_tokens={"bos_token": "<s>"})
