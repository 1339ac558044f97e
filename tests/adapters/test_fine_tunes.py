"""Whole models as training leaves them."""

import shutil

import numpy as np
import pytest
import tokenizers
from safetensors.numpy import load_file, save_file
from support.tiny import edit_json, write_tiny

import nextoken
from nextoken.checkpoint import open_checkpoint
from nextoken.errors import CheckpointError


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("original"), "llama", vocab_size=264)


@pytest.fixture
def step(original, tmp_path):
    return shutil.copytree(original, tmp_path / "checkpoint-10")


def rename(folder, change):
    path = folder / "model.safetensors"
    save_file({change(name): tensor for name, tensor in load_file(path).items()}, path)


@pytest.mark.parametrize(
    "change",
    [
        "_orig_mod.{}".format,
        "module.{}".format,
        "module._orig_mod.{}".format,
        lambda name: name.replace(".mlp.", "._checkpoint_wrapped_module.mlp._orig_mod."),
    ],
)
def test_wrappers_in_names_change_nothing(change, original, step):
    rename(step, change)
    assert open_checkpoint(step).identity == open_checkpoint(original).identity


def test_a_vocabulary_that_outgrew_its_config(original, step):
    tokenizer = tokenizers.Tokenizer.from_file(str(step / "tokenizer.json"))
    tokenizer.add_tokens(["<new>"])
    tokenizer.save(str(step / "tokenizer.json"))
    edit_json(step / "config.json", vocab_size=258)
    np.testing.assert_array_equal(nextoken.load(step).logits("<new>"), nextoken.load(original).logits([258]))


def test_a_checkpoint_takes_its_runs_tokenizer(original, step):
    (step / "tokenizer.json").rename(step.parent / "tokenizer.json")
    assert open_checkpoint(step).identity == open_checkpoint(original).identity


def test_errors_name_the_cause(step):
    def refused(folder, words):
        with pytest.raises(CheckpointError, match=words):
            open_checkpoint(folder)

    (step.parent / "checkpoint-9").mkdir()
    refused(step.parent, "the latest, .*checkpoint-10")
    rename(step, "student.{}".format)
    refused(step, "student.model.embed_tokens.weight.*inside another module")
    (step / "model.safetensors").rename(step / "best.safetensors")
    refused(step, "best.safetensors.*rename")
    (step / "best.safetensors").unlink()
    (step / "global_step10").mkdir()
    refused(step, "DeepSpeed")
