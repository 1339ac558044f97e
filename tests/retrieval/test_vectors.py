"""Vectors and scores, against transformers' states pooled as sentence-transformers defines it."""

import numpy as np
import pytest
import torch
import transformers
from support.encoders import LENGTH, copied, letters, write_modules
from support.tiny import edit_json

import nextoken

TEXTS = [letters(count, count) for count in (0, 1, 14, 15, 62, 63, 255, 300, LENGTH - 2)]


def original(source, kind=transformers.AutoModel):
    """A function from a text, or a pair, to transformers' output."""
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(source), kind.from_pretrained(source).eval()

    def run(*texts, **options):
        with torch.no_grad():
            return model(**tokenizer(*([text] for text in texts), return_tensors="pt", **options))[0][0].numpy()

    return run


def unit(vector):
    return vector / np.linalg.norm(vector)


def close(got, wanted):
    np.testing.assert_allclose(got, wanted, atol=2e-5, rtol=0)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_an_encoder_matches(embedder_folder, backend):
    states, vectors = original(embedder_folder), nextoken.load(embedder_folder, backend=backend).embed(TEXTS)
    assert vectors.dtype == np.float32
    close(vectors, [unit(states(text).mean(0)) for text in TEXTS])


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_a_cross_encoder_matches(reranker_folder, backend):
    logit = original(reranker_folder, transformers.AutoModelForSequenceClassification)
    documents = [*TEXTS[1:-1], "a [SEP] b"]
    scores = nextoken.load(reranker_folder, backend=backend).rerank("x [SEP] y", documents)
    close(scores, [1 / (1 + np.exp(-logit("x [SEP] y", document)[0])) for document in documents])


def test_a_decoder_pools_its_last_token_after_its_prompt(decoder_folder):
    model, network = nextoken.load(decoder_folder), transformers.AutoModel.from_pretrained(decoder_folder)
    for name, prompt in (("query", "Find: "), (None, "")):
        ids = [model.encode(prompt + text) for text in TEXTS]
        assert {each[-1] for each in ids} == {257}
        wanted = [unit(network(torch.tensor([each]))[0][0, -1].detach().numpy()) for each in ids]
        close(model.embed(TEXTS, prompt_name=name), wanted)


def test_every_pooling_mode_with_a_prompt_left_out(embedder_folder, tmp_path):
    settings = {"prompts": {"lead": "p q "}, "default_prompt_name": "lead", "truncate_dim": 350}
    folder = copied(embedder_folder, tmp_path, {"config_sentence_transformers.json": settings})
    modes = ["lasttoken", "cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean"]
    write_modules(folder, "Pooling", pooling_mode=modes, include_prompt=False)
    rows = original(folder)("p q a b c")[3:]
    parts = rows[-1], rows[0], rows.max(0), rows.mean(0), rows.sum(0) / 2, np.average(rows, 0, [4, 5, 6, 7])
    close(nextoken.load(folder).embed("a b c"), np.concatenate(parts)[:350])


@pytest.mark.parametrize("kind", ["embedder_folder", "decoder_folder"])
def test_pooling_the_first_token_alone_changes_no_bit(kind, request, tmp_path):
    write_modules(copied(request.getfixturevalue(kind), tmp_path), "Pooling", pooling_mode_cls_token=True)
    model = nextoken.load(tmp_path)
    assert np.array_equal(model.embed(TEXTS), [model.trace(text, []).logits[0] for text in TEXTS])


@pytest.mark.parametrize("file", ["sentence_bert_config.json", "tokenizer_config.json"])
def test_lower_casing(embedder, embedder_folder, tmp_path, file):
    folder = copied(embedder_folder, tmp_path, {file: {"do_lower_case": True}})
    assert not np.array_equal(embedder.embed("A b"), embedder.embed("a b"))
    assert np.array_equal(nextoken.load(folder).embed("A b"), embedder.embed("a b"))


@pytest.mark.parametrize("side", ["left", "right"])
def test_truncation_is_the_tokenizers(embedder_folder, reranker_folder, tmp_path, side):
    folders = [copied(folder, tmp_path / folder.name) for folder in (embedder_folder, reranker_folder)]
    for folder in folders:
        edit_json(folder / "tokenizer_config.json", model_max_length=20, truncation_side=side)
    edit_json(folders[1] / "config.json", sbert_ce_default_activation_function="torch.nn.modules.linear.Identity")
    texts = [letters(count, count) for count in (2, 8, 9, 12, 19, 30)]
    states = original(folders[0])
    close(nextoken.load(folders[0]).embed(texts, True), [unit(states(text, truncation=True).mean(0)) for text in texts])
    logit, model = original(folders[1], transformers.AutoModelForSequenceClassification), nextoken.load(folders[1])
    for query in texts[:4]:
        close(model.rerank(query, texts, truncate=True), [logit(query, text, truncation=True)[0] for text in texts])


@pytest.mark.parametrize("precision", ["exact", "q8"])
def test_a_vector_is_the_same_whatever_its_batch_mates(embedder_folder, precision):
    one, two = (nextoken.load(embedder_folder, precision, threads=threads) for threads in (1, 2))
    texts = [*TEXTS, TEXTS[-2] + " z", *TEXTS[::-1]]  # shared prefixes, which must not be reused
    assert np.array_equal(two.embed(texts), [one.embed(text) for text in texts])


def test_a_decoders_mean_is_the_same_however_it_is_chunked(decoder_folder, tmp_path):
    write_modules(folder := copied(decoder_folder, tmp_path), "Pooling", pooling_mode="mean")
    model = nextoken.load(folder)
    assert np.array_equal(model.embed(TEXTS), [model.embed(text) for text in TEXTS])
    close(model.embed(TEXTS[-1]), model.trace(TEXTS[-1], []).logits.mean(0))


def test_texts_share_steps_whole_and_with_no_padding(embedder_folder, monkeypatch):
    model, steps = nextoken.load(embedder_folder), []
    step = model.engine.backend.step
    monkeypatch.setattr(model.engine.backend, "step", lambda *given: steps.append(given[1]) or step(*given))
    model.embed(TEXTS * 2)
    ran = [(segment.start, segment.ids) for segments in steps for segment in segments]
    assert sorted(ran) == sorted((0, model.encode(text)) for text in TEXTS * 2)
    assert len(steps) <= 6


def test_an_encoder_is_traced_and_patched(embedder, reranker):
    trace = embedder.trace("a b c")
    pattern = trace["blocks.1.attn.hook_pattern"]
    assert pattern.shape == (3, 5, 5)
    assert pattern.min() > 0
    close(unit(trace["blocks.1.hook_resid_post"].mean(0)), embedder.embed("a b c"))

    silent = {"blocks.0.attn.hook_z": nextoken.zero_head(1)}
    unattending = {"blocks.0.attn.hook_pattern": lambda pattern, _: pattern * np.float32([1, 0, 1])[:, None, None]}
    patched = embedder.embed(TEXTS[:4], patches=silent)
    close(patched, embedder.embed(TEXTS[:4], patches=unattending))
    assert np.abs(patched - embedder.embed(TEXTS[:4])).max() > 0.01

    later = embedder.trace("a b c", "*.hook_pattern", start=2)
    assert np.array_equal(later["blocks.1.attn.hook_pattern"], pattern[:, 2:])

    pair = reranker.trace(("a b", "c"), "hook_token_type_embed")
    assert pair.tokens[-1].strip() == "[SEP]"
    assert [bool((row == pair["hook_token_type_embed"][0]).all()) for row in pair["hook_token_type_embed"]] == [
        *[True] * 4,
        *[False] * 2,
    ]
    close(1 / (1 + np.exp(-pair.logits[0])), reranker.rerank("a b", ["c"]))


def test_published_models():
    texts = ["Berlin has 3,520,031 inhabitants.", "Ünïcödé, 你好 🙂", "A cat sat on the mat. " * 50]
    name = "sentence-transformers/all-MiniLM-L6-v2"
    states = original(name)
    wanted = [unit(states(text, truncation=True, max_length=256).mean(0)) for text in texts]
    close(nextoken.load(name).embed(texts, truncate=True), wanted)
    assert (nextoken.load(name, "q8").embed(texts, truncate=True) * wanted).sum(1).min() > 0.999

    name, query = "cross-encoder/ms-marco-MiniLM-L6-v2", "How many people live in Berlin?"
    logit = original(name, transformers.AutoModelForSequenceClassification)
    close(nextoken.load(name).rerank(query, texts), [logit(query, text)[0] for text in texts])
