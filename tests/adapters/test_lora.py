"""Adapters that peft makes, against what peft computes with them."""

import json
import shutil

import numpy as np
import pytest
import tokenizers
from safetensors.numpy import load_file, save_file
from support.cli import run_cli
from support.gguf_files import Type, write_gguf
from support.tiny import assert_close, assert_same_model, edit_json, in_float64, logits_of, random_ids, write_tiny

import nextoken
from nextoken.backends.cpu.weights.store import Store
from nextoken.checkpoint import open_checkpoint
from nextoken.errors import CheckpointError, OptionError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # peft's, about what it saves
IDS = random_ids(40)
BASES = {
    "llama": ("llama", {}),
    "tied": ("llama", {"tie_word_embeddings": True, "hidden_size": 96, "intermediate_size": 128}),
    "gpt2": ("gpt2", {"num_key_value_heads": ..., "intermediate_size": ...}),
    "phi3": ("phi3", {}),
    "neox": ("gpt_neox", {"hidden_size": 48, "num_key_value_heads": ...}),
}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    root = tmp_path_factory.mktemp("bases")
    return lambda name: (
        root / name if (root / name).exists() else write_tiny(root / name, BASES[name][0], **BASES[name][1])
    )


def write_adapter(folder, source, grown=None, strength=0.1, **settings):
    """Save a random adapter, and return peft's model with it in float64."""
    import peft
    import torch

    torch.manual_seed(1)
    model = in_float64(source)
    if grown:
        model.resize_token_embeddings(grown, mean_resizing=False)
    settings = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear", "task_type": "CAUSAL_LM"} | settings
    model = peft.get_peft_model(model, peft.LoraConfig(**settings))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += strength * torch.randn_like(parameter)
    model.float().save_pretrained(folder)
    return model.double().eval()


@pytest.fixture(scope="module")
def adapted(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    return base("tied"), folder, write_adapter(folder, base("tied"))


@pytest.fixture
def adapter(adapted, tmp_path):
    """A copy that a test may damage."""
    return shutil.copytree(adapted[1], tmp_path / "adapter")


TABLES = ["embed_tokens", "lm_head"]
CASES = {
    "plain": ("llama", {}),
    "rslora": ("llama", {"use_rslora": True, "r": 40}),
    "patterns": ("llama", {"rank_pattern": {"k_proj": 7, r"layers\.1\..*proj": 1}, "alpha_pattern": {"up_proj": 20}}),
    "some layers": ("llama", {"target_modules": ["v_proj", "up_proj"], "layers_to_transform": [1]}),
    "transposed, with biases": ("gpt2", {"bias": "all"}),
    "fused": ("phi3", {}),
    "fused by head": ("neox", {}),
    "saved tables and norms": ("llama", {"modules_to_save": [*TABLES, "norm", "input_layernorm"]}),
    "saved projection": ("gpt2", {"target_modules": ["c_fc"], "modules_to_save": ["c_attn"]}),
    "saved head, tied": ("tied", {"modules_to_save": ["lm_head"]}),
    "saved embedding, tied": ("tied", {"modules_to_save": ["embed_tokens"]}),
    "tie kept": ("tied", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "grown": ("llama", {"grown": 270, "modules_to_save": TABLES}),
    "grown, tied": ("tied", {"grown": 270}),
    "grown, tied, saved head": ("tied", {"grown": 270, "modules_to_save": ["lm_head"]}),
    "adapted head, tied": ("tied", {"target_modules": ["lm_head", "q_proj"]}),
    "adapted tables, grown": ("tied", {"target_modules": TABLES, "grown": 270}),
    "adapted tables, tie kept": ("tied", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
}


@pytest.mark.parametrize("case", CASES)
def test_an_adapter_matches_peft(case, base, tmp_path):
    name, settings = CASES[case]
    original = write_adapter(tmp_path, base(name), **settings)
    ids = [*IDS, settings.get("grown", 1) - 1]
    assert_same_model(nextoken.load(base(name), adapter=tmp_path, speculate=False), original, ids, 4)
    assert_close(nextoken.load(tmp_path, backend="reference").logits(ids), logits_of(original, ids))


def test_an_adapter_beside_its_base_weights(adapted, adapter):
    shutil.copytree(adapted[0], adapter, dirs_exist_ok=True)
    edit_json(adapter / "adapter_config.json", base_model_name_or_path="/gone")
    assert_close(nextoken.load(adapter).logits(IDS), logits_of(adapted[2], IDS))
    with pytest.raises(CheckpointError, match="adapter of its own"):
        nextoken.load(adapter, adapter=adapted[1])


@pytest.mark.parametrize(("kind", "precision"), [(None, "q8"), (None, "q4"), (Type.Q8_0, None)])
def test_quantized_weights_are_not_packed_again(kind, precision, adapted, tmp_path, monkeypatch):
    source, folder, original = adapted
    expected, unadapted = logits_of(original, IDS), nextoken.load(source).logits(IDS)
    if kind:
        write_gguf(tmp_path / "base.gguf", source, kind=kind)
        source = tmp_path / "base.gguf"
    base_error = np.linalg.norm(nextoken.load(source, precision).logits(IDS) - unadapted)
    packed, fill = [], Store.fill
    monkeypatch.setattr(
        Store, "fill", lambda self, weights, *rest: (packed.extend(weights.tensors), fill(self, weights, *rest))
    )
    error = np.linalg.norm(nextoken.load(source, precision, adapter=folder).logits(IDS) - expected)
    assert packed
    assert all(".lora_" in name for name in packed)
    assert error < 2 * base_error
    assert error < np.linalg.norm(unadapted - expected) / 2


def test_saved_tables_run_quantized(base, tmp_path):
    expected = logits_of(write_adapter(tmp_path, base("tied"), grown=270, modules_to_save=TABLES), IDS)
    assert np.linalg.norm(nextoken.load(tmp_path, "q8").logits(IDS) - expected) < 0.1 * np.linalg.norm(expected)


@pytest.mark.parametrize("precision", ["exact", "q8"])
def test_the_bits_do_not_depend_on_threads_chunks_taps_or_drafts(precision, adapted):
    one = nextoken.load(adapted[1], precision, threads=1, speculate=False)
    many = nextoken.load(adapted[1], precision, threads=3)
    many.warm()
    ids = random_ids(130)
    logits = one.logits(ids)
    np.testing.assert_array_equal(many.logits(ids), logits)
    np.testing.assert_array_equal(many.logits(ids[:1]), logits[:1])
    np.testing.assert_array_equal(many.trace(ids).logits, logits)
    options = {"max_tokens": 30, "seed": 0, "ignore_end": True}
    assert many.generate_many([IDS, ids], **options)[0].ids == one.generate(IDS, **options).ids


def test_probes_include_the_adapter(adapted):
    import torch

    model, layer = nextoken.load(adapted[1]), adapted[2].base_model.model.model.layers[1].self_attn
    seen = []
    with layer.q_proj.register_forward_hook(lambda module, inputs, output: seen.append(output[0].numpy())):
        logits_of(adapted[2], IDS)
    trace = model.trace(IDS, ["blocks.1.attn.hook_q", "blocks.1.attn.hook_result", "blocks.1.hook_attn_out"])
    np.testing.assert_allclose(trace["blocks.1.attn.hook_q"].reshape(len(IDS), -1), seen[0], atol=1e-3)
    np.testing.assert_allclose(trace["blocks.1.attn.hook_result"].sum(1), trace["blocks.1.hook_attn_out"], atol=1e-4)
    with torch.no_grad():
        merged = (layer.o_proj.weight + layer.o_proj.get_delta_weight("default")).numpy()
    np.testing.assert_allclose(model.weights["blocks.1.attn.W_O"].reshape(96, 96), merged.T, atol=1e-5)
    assert abs(model.why(IDS).parts[-1].value) < 1e-3


def test_gradients_flow_through_the_adapter(adapted):
    import torch

    original, hook = adapted[2], "blocks.0.hook_resid_pre"
    embedded = original.get_input_embeddings()(torch.tensor([IDS])).requires_grad_()
    logits = original(inputs_embeds=embedded).logits[0, -1]
    expected = torch.autograd.grad(logits[5] - logits[6], embedded)[0][0].numpy()
    found = nextoken.load(adapted[1]).gradients(IDS, 5, 6, taps=[hook])[hook]
    np.testing.assert_allclose(found, expected, atol=1e-3 * np.abs(expected).max())


def test_an_adapter_is_part_of_the_identity(adapted, adapter):
    identity = open_checkpoint(adapter).identity
    assert identity == open_checkpoint(adapted[0], adapter=adapted[1]).identity != open_checkpoint(adapted[0]).identity
    edit_json(adapter / "adapter_config.json", lora_alpha=7)
    assert open_checkpoint(adapter).identity != identity
    with pytest.raises(nextoken.NextokenError):
        nextoken.load(adapted[0]).why(nextoken.load(adapter).trace(IDS))


def test_commands_and_batch_jobs_apply_it(adapted, capsys, tmp_path):
    options = "-m", adapted[0], "--adapter", adapted[1], "--max-tokens", "8"
    expected = nextoken.load(adapted[0], adapter=adapted[1]).generate("Hello", max_tokens=8)
    assert expected.ids != nextoken.load(adapted[0]).generate("Hello", max_tokens=8).ids
    assert json.loads(run_cli(capsys, "generate", "Hello", "--json", *options).out)["ids"] == expected.ids
    (rows := tmp_path / "in.jsonl").write_text('{"prompt": "Hello"}\n')
    run_cli(capsys, "batch", rows, answers := tmp_path / "out.jsonl", *options)
    assert json.loads(answers.read_text("utf-8"))["ids"] == expected.ids
    assert "model" in run_cli(capsys, "batch", rows, answers, *options[:2], *options[4:]).err  # it does not resume


def test_an_adapter_brings_its_template_and_its_tokenizer(adapted, adapter):
    (adapter / "chat_template.jinja").write_text("<new>{{ messages[0].content }}")
    assert open_checkpoint(adapter).tokenizer.chat_template.startswith("<new>")
    tokenizer = tokenizers.Tokenizer.from_file(str(adapted[0] / "tokenizer.json"))
    tokenizer.add_tokens(["<new>"])
    tokenizer.save(str(adapter / "tokenizer.json"))
    assert open_checkpoint(adapter).tokenizer.encode("<new>") == [258]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"lora_bias": True}, "lora_bias"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights is 'pissa'"),
        ({"layer_replication": [[0, 1]]}, "layer_replication"),
        ({"not_invented_yet": 1}, "not_invented_yet"),
        ({"peft_type": "IA3"}, "peft_type"),
        ({"task_type": "SEQ_CLS"}, "task_type"),
        ({"r": 5}, "rank 5"),
        ({"rank_pattern": {"(": 1}}, "not a regular expression"),
        ({"rank_pattern": {"(.*)*x": 1}}, "repeats"),
        ({"base_model_name_or_path": None}, "does not name its base"),
        ({"base_model_name_or_path": "/gone/away"}, "/gone/away.*as the adapter"),
    ],
)
def test_settings_are_refused_by_name(change, words, adapter):
    edit_json(adapter / "adapter_config.json", **change)
    with pytest.raises(CheckpointError, match=words):
        open_checkpoint(adapter)


@pytest.mark.parametrize(
    "name",
    ["model.layers.0.mlp.up_proj.lora_magnitude_vector", "model.layers.2.mlp.up_proj.lora_A.weight", "score.weight"],
)
def test_tensors_are_refused_by_name(name, adapter):
    path = adapter / "adapter_model.safetensors"
    save_file(load_file(path) | {f"base_model.model.{name}": np.ones((4, 96), np.float32)}, path)
    with pytest.raises(CheckpointError, match=name):
        open_checkpoint(adapter)


def test_the_wrong_base_file_or_back_end_is_refused(base, adapter):
    with pytest.raises(CheckpointError, match="trained on"):
        open_checkpoint(base("llama"), adapter=adapter)
    with pytest.raises(OptionError, match="cuda back end does not run adapters"):
        nextoken.load(adapter, backend="cuda")
    (adapter / "adapter_model.safetensors").rename(adapter / "adapter_model.bin")
    with pytest.raises(CheckpointError, match="pickle"):
        open_checkpoint(adapter)
