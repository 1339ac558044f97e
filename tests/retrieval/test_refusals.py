import numpy as np
import pytest
from support.encoders import LENGTH, copied, letters, write_modules
from support.tiny import edit_json

import nextoken
from nextoken import CheckpointError, NextokenError, OptionError, PromptError
from nextoken.checkpoint import open_checkpoint
from nextoken.engine.stream import AHEAD

SHORT = {"sentence_bert_config.json": {"max_seq_length": 10}}


def test_a_long_text_is_refused_with_both_lengths_before_any_work(embedder_folder, reranker, tmp_path, monkeypatch):
    model = nextoken.load(copied(embedder_folder, tmp_path, SHORT))
    monkeypatch.setattr(model.engine, "step", None)
    with pytest.raises(
        PromptError, match=rf"text at index {AHEAD + 5} has 11 tokens.* at most 10\b.*truncate"
    ) as raised:
        model.embed([letters(8)] * (AHEAD + 5) + [letters(9)])
    assert raised.value.code == "context_length_exceeded"
    with pytest.raises(PromptError, match=f"document at index 1 have {LENGTH + 4} tokens.* {LENGTH}"):
        reranker.rerank("a", ["b", letters(LENGTH)])
    assert not reranker.engine.busy


def test_context_may_raise_the_length_up_to_the_networks(embedder, embedder_folder, tmp_path):
    longer = nextoken.load(copied(embedder_folder, tmp_path, SHORT), context=40)
    assert np.array_equal(longer.embed(letters(38)), embedder.embed(letters(38)))


@pytest.mark.parametrize("method", ["generate", "chat", "logits", "score", "predict", "lens", "why"])
def test_an_encoder_has_no_next_token(embedder, method):
    with pytest.raises(OptionError, match="is an embedding model, so it can embed but cannot predict a next token"):
        getattr(embedder, method)("a")


def test_each_task_needs_its_kind_of_model(embedder, reranker, embedder_folder):
    toy = nextoken.load("toy")
    for model in (toy, embedder):
        with pytest.raises(OptionError, match=r"cannot rerank\. That needs a cross-encoder"):
            model.rerank("a", ["b"])
    for model in (toy, reranker):
        with pytest.raises(OptionError, match=r"cannot embed\. That needs an embedding model"):
            model.embed(["a"])
    for options, cause in (
        ({"backend": "cuda"}, "does not run bidirectional attention"),
        ({"precision": "q6"}, "Use q8"),
        ({"precision": "q4"}, "Use q8"),
        ({"draft": "toy"}, "cannot take a draft model"),
    ):
        with pytest.raises(OptionError, match=cause):
            nextoken.load(embedder_folder, **options)


def test_bad_arguments(embedder, reranker):
    assert embedder.embed([]).shape == (0, 60)
    assert reranker.rerank("a", []).shape == (0,)
    for call, cause in (
        (lambda: embedder.embed(["a", None]), "text at index 1 must be text, not NoneType"),
        (lambda: embedder.embed([["a", "b"]]), "text at index 0 must be text, not list"),
        (lambda: embedder.embed(["\ud800"]), "text at index 0 is not valid Unicode"),
        (lambda: embedder.embed([[2, 5000]]), "outside the vocabulary"),
        (lambda: embedder.embed(7), "texts must be a list"),
        (lambda: embedder.embed("a", truncate="no"), "truncate must be True or False"),
        (lambda: embedder.embed("a", prompt_name="qeury"), "one of query, document"),
        (lambda: embedder.embed("a", patches={"hook_embed": lambda x, _: x * np.nan}), "not finite"),
        (lambda: embedder.trace("a", max_tokens=3), "max_tokens is for generating"),
        (lambda: reranker.rerank("a", "b"), "documents must be a list of texts, not str"),
        (lambda: reranker.rerank(["a"], ["b"]), "The query must be text"),
    ):
        with pytest.raises(NextokenError, match=cause):
            call()


@pytest.mark.parametrize(
    ("file", "value", "cause"),
    [
        ("modules.json", {}, "a list of modules"),
        ("modules.json", [{"type": "custom.Transformer"}], "the modules are custom.Transformer"),
        ("1_Pooling/config.json", {"pooling_mode": "attention"}, "pooling_mode is 'attention'"),
        ("sentence_bert_config.json", {"tokenizer_args": {"add_eos_token": True}}, "tokenizer_args"),
        ("sentence_bert_config.json", {"modality_config": {"message": {"method": "forward"}}}, "message"),
        ("config_sentence_transformers.json", {"model_type": "SparseEncoder"}, "SparseEncoder"),
        ("config_sentence_transformers.json", {"default_prompt_name": "lost"}, "default_prompt_name is 'lost'"),
        ("config_sentence_transformers.json", {"prompts": {"query": 1}}, "prompts must map"),
    ],
)
def test_what_would_change_a_vector_is_refused_by_name(embedder_folder, tmp_path, file, value, cause):
    with pytest.raises(CheckpointError, match=cause):
        open_checkpoint(copied(embedder_folder, tmp_path, {file: value}))


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ({"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ({"is_decoder": True}, "is_decoder"),
        ({"id2label": {"0": "no", "1": "yes"}}, "has 2 labels"),
        ({"sentence_transformers": {"activation_fn": "torch.nn.Tanh"}}, "activation_fn is 'torch.nn.Tanh'"),
    ],
)
def test_what_would_change_a_score_is_refused_by_name(reranker_folder, tmp_path, setting, cause):
    edit_json(copied(reranker_folder, tmp_path) / "config.json", **setting)
    with pytest.raises(CheckpointError, match=cause):
        open_checkpoint(tmp_path)


def test_pooling_is_part_of_the_identity_and_a_dense_layer_is_refused(embedder, embedder_folder, tmp_path):
    write_modules(copied(embedder_folder, tmp_path), "Pooling", pooling_mode="cls")
    assert open_checkpoint(tmp_path).identity != embedder.checkpoint.identity
    write_modules(tmp_path, "Pooling", "Dense", "Normalize")
    with pytest.raises(CheckpointError, match="the modules are Transformer, Pooling, Dense, Normalize"):
        open_checkpoint(tmp_path)


def test_a_decoder_saved_as_a_cross_encoder_stays_a_language_model(decoder_folder, tmp_path):
    folder = copied(decoder_folder, tmp_path, {"config_sentence_transformers.json": {"model_type": "CrossEncoder"}})
    write_modules(folder, "LogitScore")
    assert open_checkpoint(folder).architecture.task == "generate"
