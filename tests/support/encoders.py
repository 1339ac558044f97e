"""Small random embedding models and cross-encoders, with the files that sentence-transformers saves."""

import functools
import json
import shutil
import string

import pytest
import tokenizers
from support.tiny import write_tiny

LENGTH = 600  # more than one step's budget, and than two of attention's partitions
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *string.ascii_letters, *(f"##{c}" for c in string.ascii_letters)]


@pytest.fixture(scope="session")
def embedder_folder(tmp_path_factory):
    return _write_bert(tmp_path_factory.getbasetemp() / "embedder", "BertModel")


@pytest.fixture(scope="session")
def reranker_folder(tmp_path_factory):
    return _write_bert(tmp_path_factory.getbasetemp() / "reranker", "BertForSequenceClassification")


@pytest.fixture(scope="session")
def decoder_folder(tmp_path_factory):
    """As Qwen3-Embedding is: an end token is appended, and its state is the vector."""
    folder = write_tiny(tmp_path_factory.mktemp("decoder"), "qwen3", head_dim=10, max_position_embeddings=2048)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 257)])
    tokenizer.save(str(folder / "tokenizer.json"))
    write_modules(folder, "Pooling", "Normalize", pooling_mode_lasttoken=True)
    write_json(folder / "config_sentence_transformers.json", {"prompts": {"query": "Find: ", "document": ""}})
    return folder


@functools.cache
def _write_bert(folder, kind):
    """A token for each letter, so a text's length is plain to see."""
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    sizes = {"hidden_size": 60, "intermediate_size": 76, "num_hidden_layers": 2, "num_attention_heads": 3}
    config = transformers.BertConfig(vocab_size=len(WORDS), max_position_embeddings=LENGTH, num_labels=1, **sizes)
    torch.manual_seed(0)
    model = getattr(transformers, kind)(config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            mean = float(name.endswith("LayerNorm.weight"))
            parameter.normal_(mean, 1.5 * parameter.shape[-1] ** -0.5 if parameter.ndim > 1 else 0.3)
    model.save_pretrained(folder)
    vocabulary = {word: id for id, word in enumerate(WORDS)}
    transformers.BertTokenizer(vocab=vocabulary, do_lower_case=False, mask_token=None).save_pretrained(folder)
    if kind == "BertModel":
        write_modules(folder, "Pooling", "Normalize", pooling_mode_mean_tokens=True)
    return folder


def write_json(path, value):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value))


def write_modules(folder, *names, **pooling):
    modules = [("Transformer", ""), *((name, f"{index}_{name}") for index, name in enumerate(names, 1))]
    listed = [{"name": name, "type": f"sentence_transformers.models.{name}", "path": path} for name, path in modules]
    write_json(folder / "modules.json", listed)
    write_json(folder / "1_Pooling" / "config.json", pooling)


def copied(folder, target, files=()):
    """A copy, with these JSON files written over it."""
    shutil.copytree(folder, target, dirs_exist_ok=True)
    for name, value in dict(files).items():
        write_json(target / name, value)
    return target


def letters(count, seed=0):
    """A text of so many tokens."""
    return " ".join(string.ascii_lowercase[(seed + index * index // 3) % 26] for index in range(count))
