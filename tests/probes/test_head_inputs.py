"""Each head's own input, and path patching on top of that."""

import numpy as np
import pytest
from support.probing import assert_near, assert_same, some_ids

import nextoken
from nextoken import copy_from, steer, zero_head
from nextoken.graph import ops
from nextoken.graph.edits import Edits


def attending(model):
    """The names of the last block that attends."""
    return [name for name in model.hooks if name.endswith("hook_attn_in")][-1].removesuffix("hook_attn_in")


def test_they_cost_nothing_until_patched(model):
    assert not any(isinstance(op, ops.Repeat | ops.HeadLinear) for op in model.engine.editor.prepare(Edits()).ops)
    trace = model.trace([1, 2, 3], ["*.1.hook_resid_pre", "*.1.hook_?_input", "*.1.hook_attn_in"], max_tokens=2)
    stream = trace["blocks.1.hook_resid_pre"]
    for name in list(trace)[1:]:
        assert np.shares_memory(trace[name], stream)
        np.testing.assert_array_equal(trace[name], np.stack([stream] * 6, 1))


def test_a_head_whose_input_is_unchanged_keeps_its_bits(any_model):
    ids, at = some_ids(any_model, 21), attending(any_model)
    plain = any_model.trace(ids, f"{at}attn.hook_[qkv]")
    assert_same(any_model, any_model.logits(ids, {f"{at}hook_attn_in": lambda value, _: value}), plain.logits)
    for letter in "qkv":
        trace = any_model.trace(ids, f"{at}attn.hook_[qkv]", {f"{at}hook_{letter}_input": zero_head(0)})
        for name in trace:
            changed = int(name.endswith(letter))
            if trace[name].shape[1] > changed:
                assert_same(any_model, trace[name][:, changed:], plain[name][:, changed:])
            assert not changed or np.abs(trace[name][:, 0] - plain[name][:, 0]).max() > 1e-3


def test_a_head_reads_its_input_as_it_would_the_stream(load, layout, backend):
    model = load(layout, backend)
    ids, at = some_ids(model, 9), attending(model)
    vector = np.random.default_rng(0).normal(size=model.architecture.width)
    moved = model.trace(ids, f"{at}attn.hook_z", {f"{at}hook_resid_pre": steer(vector)})[f"{at}attn.hook_z"]
    for pattern in ("hook_attn_in", "hook_?_input"):
        assert_same(model, model.trace(ids, "*attn.hook_z", {at + pattern: steer(vector)})[f"{at}attn.hook_z"], moved)


def by_hand(model, prompt, source, layer, head, receivers, positions):
    """As Wang et al. do: one run with the other sublayers frozen, and one with what the receivers then read."""
    base, name = model.trace(prompt), f"blocks.{layer}.attn.hook_result"
    frozen = {tap: copy_from(base) for tap in base if tap.endswith(("_attn_out", "_mlp_out"))}
    del frozen[f"blocks.{layer}.hook_attn_out"]
    seen = model.trace(prompt, receivers, frozen | {name: copy_from(model.trace(source, name), positions, head)})
    later = {tap: heads for tap, heads in receivers.items() if model.hooks.index(tap) > model.hooks.index(name)}
    logits = model.logits(prompt, {tap: copy_from(seen, positions, heads) for tap, heads in later.items()})[-1]
    return logits[3] - logits[4]


@pytest.mark.parametrize("positions", [None, -1])
def test_path_patching_equals_two_runs_by_hand(load, layout, positions):
    model = load(layout)
    prompt, last = some_ids(model, 7), f"blocks.{len(model.architecture.blocks) - 1}."
    source, at = prompt[:2] + some_ids(model, 5, 1), attending(model)
    inputs = {f"{at}hook_q_input": [0], f"{at}hook_v_input": 0, f"{last}hook_mlp_in": None}
    for receivers in (None, inputs):
        sweep = model.path_patch(prompt, source, 3, 4, receivers=receivers, positions=positions)
        named = receivers or {f"{last}hook_resid_post": None}
        heads = range(len(sweep.columns))[:3]
        wanted = [[by_hand(model, prompt, source, n, head, named, positions) for head in heads] for n in sweep.layers]
        np.testing.assert_allclose(sweep.scores[:, :3], wanted, atol=1e-4)
        assert np.abs(sweep.scores - sweep.baseline).max() > 1e-3


def test_path_patching_averages_prompts_of_any_lengths(model):
    prompts, sources = ([some_ids(model, length, seed) for length in (3, 70)] for seed in (0, 1))
    sweep = model.path_patch(prompts, sources, [3, 5], 4, receivers="*.1.hook_k_input")
    alone = [
        model.path_patch(*run, 4, receivers="*.1.hook_k_input") for run in zip(prompts, sources, (3, 5), strict=True)
    ]
    assert sweep.layers == [0]
    assert_near(sweep.each, [one.scores for one in alone])
    assert_near(sweep.scores, sweep.each.mean(0))


@pytest.mark.parametrize(
    ("receivers", "message"),
    [
        ("blocks.1.attn.hook_q", "reads the residual stream"),
        ("blocks.0.hook_q_input", "No attention head comes before"),
        ({"blocks.1.hook_q_input": 6}, "heads are 0 to 5"),
        ({"blocks.1.hook_mlp_in": 0}, "has no heads"),
        (["*.1.hook_q_input", "blocks.1.hook_q_input"], "Two receivers"),
        ([], "empty"),
        (7, "named by strings"),
    ],
)
def test_wrong_receivers_are_refused(load, receivers, message):
    with pytest.raises(nextoken.OptionError, match=message):
        load("pre").path_patch([1, 2], [1, 3], 5, receivers=receivers)
