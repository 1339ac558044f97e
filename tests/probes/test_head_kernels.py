"""The cpu's kernels for each head's own values, against NumPy on the same cache and weights."""

import numpy as np
import pytest
from support.bfloat import multiply_in_bfloat16
from support.families import CASES
from support.probing import assert_near, some_ids
from support.tiny import write_tiny

import nextoken

TAPS = ["*.hook_attn_scores", "*.hook_pattern", "*.hook_result"]


def assert_as_numpy(model, monkeypatch, patches=None, **options):
    ids = some_ids(model, 83)
    fast = model.trace(ids, TAPS, patches, **options)
    with monkeypatch.context() as patch:
        patch.setattr(model.engine.backend, "host_kernel", lambda *_: None)
        plain = model.trace(ids, TAPS, patches, **options)
    for name in plain:
        assert_near(fast[name], plain[name], 2e-5, name)


@pytest.mark.parametrize("precision", ["exact", "q8", "q4"])
@pytest.mark.parametrize("layout", ["pre", "sandwich", "delta"])
def test_at_each_precision(load, layout, precision, monkeypatch):
    assert_as_numpy(load(layout, precision=precision), monkeypatch, max_tokens=2, start=60)


@pytest.mark.parametrize("case", ["gemma2", "gemma4", "gemma4-keys-as-values"])
def test_soft_caps_and_shared_keys(tmp_path, case, monkeypatch):
    model = nextoken.load(write_tiny(tmp_path, CASES[case][0], **CASES[case][1]))
    assert_as_numpy(model, monkeypatch, {"*.hook_?_input": nextoken.zero_head(0, positions=5)})
    ids = some_ids(model, 9)
    plain, trace = model.trace(ids), model.trace(ids, None, {"blocks.0.hook_k_input": nextoken.zero_head(0)})
    np.testing.assert_array_equal(trace["blocks.0.attn.hook_v"], plain["blocks.0.attn.hook_v"])
    whole = model.path_patch(ids, ids[::-1], 3, 4, receivers="*.hook_attn_in")
    assert np.isfinite(whole.scores).all()
    assert (whole.scores != whole.baseline).all()


def test_a_pattern_has_the_same_bits_however_its_prompt_is_split(load):
    model = load("pre")
    whole, tail = (model.trace(some_ids(model, 83), TAPS, start=start) for start in (0, 70))
    head = model.trace(some_ids(model, 83)[:21], TAPS)
    for name in model.engine.editor.match(TAPS[:2]):
        np.testing.assert_array_equal(tail[name], whole[name][:, 70:])
        np.testing.assert_array_equal(head[name], whole[name][:, :21, :21])


def test_at_bf16_a_head_whose_input_is_unchanged_keeps_its_bits(load, monkeypatch):
    multiply_in_bfloat16(monkeypatch)
    model = load("pre", precision="bf16")
    ids = some_ids(model, 9)
    np.testing.assert_array_equal(model.logits(ids, {"*.hook_attn_in": lambda value, _: value}), model.logits(ids))
