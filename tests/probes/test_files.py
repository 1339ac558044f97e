"""Saved traces."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file
from support.probing import assert_near

import nextoken

# Written by release 0.1 with the arguments of the `trace` fixture. It must stay as it is, and go on opening.
FORMAT_1 = Path(__file__).with_name("format-1.safetensors")


@pytest.fixture
def trace(toy):
    patches = {"blocks.0.attn.hook_z": nextoken.zero_head(0, positions=1)}
    taps = ["blocks.0.attn.hook_attn_scores", "*.hook_resid_p*"]
    return toy.trace("Explain RAG", taps, patches, max_tokens=2, seed=3, logit_bias={6: -np.inf})


@pytest.fixture
def saved(trace, tmp_path):
    trace.save(tmp_path / "run.safetensors")
    return tmp_path / "run.safetensors"


def rewrite(path, run=None, **metadata):
    with safe_open(path, "np") as file:
        metadata = file.metadata() | metadata
    save_file(load_file(path), path, metadata | {"run": json.dumps(json.loads(metadata["run"]) | (run or {}))})


def test_a_saved_trace_comes_back_whole(trace, saved, toy):
    loaded = nextoken.load_trace(saved)
    np.testing.assert_equal(vars(loaded), vars(trace))
    assert list(loaded) == list(trace)
    assert toy.explain(loaded, 1).decision == trace.decisions[1]


def test_the_first_format_opens(trace, toy):
    old = nextoken.load_trace(FORMAT_1)
    assert (old.tokens, old.reply, old.sampling, old.patched) == (
        trace.tokens,
        trace.reply,
        trace.sampling,
        trace.patched,
    )
    assert [one.by for one in old.decisions] == [one.by for one in trace.decisions]
    for name in trace:
        assert_near(old[name], trace[name])
    assert_near(toy.lens(old).logits[-1], old.logits[-1])


def test_keys_from_a_later_release_are_passed_over(saved, trace):
    rewrite(saved, {"novelty": 1, "decisions": [vars(trace.decisions[0]) | {"novelty": 1}]})
    assert nextoken.load_trace(saved).decisions == trace.decisions[:1]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), "no file"),
        (lambda path: path.write_bytes(path.read_bytes()[:-9]), "damaged"),
        (lambda path: path.write_bytes(b""), "damaged"),
        (lambda path: save_file({"w": np.ones(1)}, path), "not a trace"),
        (lambda path: rewrite(path, version="3"), "format 3.*Upgrade"),
        (lambda path: rewrite(path, {"ids": [1]}), "damaged"),
        (lambda path: rewrite(path, {"start": 1}), "damaged"),
        (lambda path: rewrite(path, {"taps": ["missing"]}), "damaged"),
        (lambda path: rewrite(path, {"sampling": 7}), "damaged"),
    ],
)
def test_a_bad_file_is_named(saved, damage, message):
    damage(saved)
    with pytest.raises(nextoken.NextokenError, match=message) as caught:
        nextoken.load_trace(saved)
    assert saved.name in str(caught.value)


def test_a_failed_save_leaves_the_old_file(saved, toy, monkeypatch):
    before = saved.read_bytes()

    def full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(nextoken.NextokenError, match="No space"):
        toy.trace("a").save(saved)
    assert (saved.read_bytes(), list(saved.parent.iterdir())) == (before, [saved])


@pytest.mark.skipif(os.name == "nt", reason="Windows has no permission bits")
def test_saving_again_keeps_a_files_permissions(saved, trace):
    saved.chmod(0o640)
    trace.save(saved)
    assert saved.stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize("name", ["", "missing/run.safetensors"])
def test_a_place_that_cannot_be_written_is_named(trace, tmp_path, name):
    with pytest.raises(nextoken.NextokenError, match=tmp_path.name):
        trace.save(tmp_path / name)
