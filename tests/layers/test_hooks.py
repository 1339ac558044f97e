"""Values inside recurrent and expert layers can be tapped and patched, and the probes work on such models."""

import numpy as np
import pytest
from support.tiny import assert_close, in_float64, random_ids

import nextoken
from nextoken.probes import attribution

IDS = random_ids(90)


@pytest.mark.parametrize("kind", ["delta and experts", "biased convolutions"])
def test_taps_agree_between_back_ends_and_change_no_logit(tiny, kind):
    model = nextoken.load(tiny(kind), backend="cpu")
    fast, plain = model.trace(IDS, taps=["*"]), nextoken.load(tiny(kind), backend="reference").trace(IDS, taps=["*"])
    for name in model.engine.editor.hooks:
        np.testing.assert_allclose(fast[name], plain[name], rtol=1e-3, atol=1e-3, err_msg=name)
    np.testing.assert_array_equal(fast.logits, model.logits(IDS))


@pytest.mark.parametrize(
    ("kind", "hooks"), [("delta and experts", ["blocks.0.delta.*", "blocks.2.mlp.*"]), ("convolutions", ["*.2.conv.*"])]
)
def test_each_patch_takes_effect_as_on_the_reference(tiny, kind, hooks):
    fast, plain = (nextoken.load(tiny(kind), backend=backend) for backend in ("cpu", "reference"))
    before = fast.predict(IDS[:9]).logits
    for name in fast.engine.editor.match(hooks):
        patches = {name: lambda value, positions: value * np.linspace(0.2, 0.9, value.shape[-1])}
        after = fast.predict(IDS[:9], patches=patches).logits
        assert not np.array_equal(after, before), name
        assert_close(after[None], plain.predict(IDS[:9], patches=patches).logits[None])


def test_the_router_chooses_as_transformers_does(tiny):
    import torch

    original, seen = in_float64(tiny("experts")), []
    original.model.layers[1].mlp.gate.register_forward_hook(lambda module, inputs, output: seen.extend(output))
    with torch.no_grad():
        original(torch.tensor([IDS]))
    _, shares, chosen = (tensor.numpy() for tensor in seen)
    weights = nextoken.load(tiny("experts")).trace(IDS, taps=["*_weights"])["blocks.1.mlp.hook_expert_weights"]
    np.testing.assert_allclose(np.take_along_axis(weights, chosen, 1), shares, atol=1e-4)
    assert (np.count_nonzero(weights, axis=1) == 3).all()


def test_a_router_that_gives_no_numbers_is_reported(tiny):
    patches = {"blocks.0.mlp.hook_router_logits": lambda value, positions: value * np.nan}
    with pytest.raises(nextoken.NextokenError, match="NaN"):
        nextoken.load(tiny("experts")).generate(IDS, patches=patches)


@pytest.mark.parametrize("kind", ["delta and experts", "some windows"])
def test_a_sweep_equals_one_patched_run_for_each_cell(tiny, kind):
    model, source = nextoken.load(tiny(kind)), [*IDS[:85], 7, *IDS[86:]]
    sweep = model.sweep(IDS, source, token=5, other=6)
    name = f"blocks.1.{sweep.hook}"
    copied = model.trace(source, taps=[name])[name]

    def patch(value, positions):
        value[87] = copied[87]
        return value

    logits = model.predict(IDS, patches={name: patch}).logits
    assert sweep.scores[1, 87] == pytest.approx(logits[5] - logits[6], abs=1e-5)


def test_a_logit_difference_splits_into_parts_that_add_up(tiny):
    model = nextoken.load(tiny("delta and experts"))
    trace = model.trace(IDS, attribution.TAPS)
    parts = model.why(trace, 5, 6).parts
    assert sum(part.kind == "head" for part in parts) == 3 * 6  # delta layers have heads too
    explained = sum(part.value for part in parts if part.kind != "rounding")
    assert explained == pytest.approx(trace.logits[-1, 5] - trace.logits[-1, 6], abs=1e-3)
