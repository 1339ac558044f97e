"""What a checkpoint's quirks mean for the model that is loaded from it."""

import os

import numpy as np
import pytest
from safetensors.numpy import load_file, save
from support.tiny import edit_json, random_ids, write_tiny

import nextoken


@pytest.mark.parametrize("file", ["config.json", "generation_config.json"])
def test_any_end_id_in_either_config_stops(llama, file):
    prompt = random_ids(5)
    ids = nextoken.load(llama).generate(prompt, max_tokens=6).ids
    edit_json(llama / file, eos_token_id=[257, ids[-1]])
    reply = nextoken.load(llama).generate(prompt, max_tokens=6)
    assert (reply.ids, reply.finish_reason) == (ids[: ids.index(ids[-1])], "stop")


@pytest.mark.parametrize("options", [{}, {"temperature": 2.0, "top_k": 0, "top_p": 1.0, "seed": 0}])
def test_spare_rows_of_the_embedding_are_never_chosen(tmp_path, options):
    model = nextoken.load(write_tiny(tmp_path, "llama", vocab_size=2000))
    assert model.logits(random_ids(20)).argmax(axis=1).max() >= 258
    assert max(model.generate(random_ids(20), max_tokens=40, **options).ids) < 258


@pytest.mark.parametrize("precision", ["exact", "q8"])
def test_weights_changed_in_place_are_used(llama, precision):
    path, ids = llama / "model.safetensors", random_ids(5)
    before, status = nextoken.load(llama, precision=precision).logits(ids), path.stat()
    tensors = load_file(path)
    with path.open("r+b") as file:
        file.write(save(tensors | {"lm_head.weight": tensors["lm_head.weight"] * 2}, {"format": "pt"}))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))  # the size, inode and modified time are as they were
    np.testing.assert_allclose(nextoken.load(llama, precision=precision).logits(ids), before * 2, atol=1e-4)


def test_a_tokenizer_with_more_tokens_than_the_embedding_has_rows(tmp_path):
    """Gemma 3's text-only models keep the image token in their tokenizer."""
    model = nextoken.load(write_tiny(tmp_path, "llama", vocab_size=257, eos_token_id=2))
    assert len(model.generate("the", max_tokens=5, ignore_end=True, seed=0).ids) == 5
    with pytest.raises(nextoken.PromptError, match="257"):
        model.generate("</s>")


@pytest.mark.parametrize(("tied", "saved"), [(True, 25_165_824), (False, 0)])
def test_what_tying_saves(tmp_path, tied, saved):
    sizes = {"hidden_size": 768, "vocab_size": 32_768, "num_hidden_layers": 1}
    write_tiny(tmp_path, "llama", "bfloat16", tie_word_embeddings=tied, **sizes)
    assert nextoken.load(tmp_path, backend="reference").info()["parameters_saved"] == saved
