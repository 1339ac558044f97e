"""A trace is only put through the weights that made it."""

import shutil
from dataclasses import replace

import pytest
from safetensors.numpy import load_file, save_file
from support.probing import assert_near

import nextoken
from nextoken import OptionError, copy_from

IDS, STREAM = [5, 6, 7, 8], "blocks.1.hook_resid_pre"


@pytest.fixture(scope="module")
def tuned(load, tmp_path_factory):
    """The "pre" model with one matrix changed."""
    folder = shutil.copytree(load.source("pre"), tmp_path_factory.mktemp("tuned") / "model")
    tensors = load_file(folder / "model.safetensors")
    tensors["transformer.h.0.mlp.c_proj.weight"] *= 1.05
    save_file(tensors, folder / "model.safetensors")
    return nextoken.load(folder, backend="cpu")


def test_another_model_of_the_same_shape_is_refused(load, tuned, tmp_path):
    load("pre").trace(IDS).save(tmp_path / "run")
    trace = nextoken.load_trace(tmp_path / "run")
    for probe in (tuned.why, tuned.lens, tuned.explain):
        with pytest.raises(OptionError, match="Load that model"):
            probe(trace)
        with pytest.raises(OptionError, match="has changed since"):
            probe(replace(trace, model=tuned.name))
    assert load("pre", "reference").why(trace).token == load("pre").why(IDS).token


def test_copying_from_another_model_must_be_asked_for(load, tuned):
    source = load("pre").trace(IDS, STREAM)
    with pytest.raises(OptionError, match="across_models"):
        tuned.predict(IDS, patches={STREAM: copy_from(source)})
    patched = tuned.predict(IDS, patches={STREAM: copy_from(source, across_models=True)})
    assert_near(patched.logits, source.logits[-1])  # the two differ only before the patch


def test_another_precision_is_refused_where_weights_are_applied(load):
    quantized, trace = load("pre", precision="q8"), load("pre").trace(IDS)
    for probe in (quantized.why, quantized.lens):
        with pytest.raises(OptionError, match="precision='exact'"):
            probe(trace)
    assert_near(quantized.explain(trace).logits, trace.logits[-1])
    assert_near(quantized.trace(IDS, STREAM, {STREAM: copy_from(trace)})[STREAM], trace[STREAM])


@pytest.mark.parametrize("patches", [None, {"blocks.1.attn.hook_z": nextoken.zero_head(2)}])
def test_a_trace_without_an_identity_is_checked_by_running_it_again(load, tuned, patches):
    trace = load("pre").trace(IDS, patches=patches, max_tokens=2, start=1)
    old = replace(trace, identity=None)
    assert load("pre").why(old) == load("pre").why(trace)
    assert_near(load("pre", "reference").lens(old).logits[-1], trace.logits[-1])
    for probe in (tuned.why, tuned.lens):
        with pytest.raises(OptionError, match="Load that model"):
            probe(old)
