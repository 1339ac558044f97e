"""Families with unusual norms, caps or shared values can be traced, patched, explained and quantized like any other."""

import numpy as np
import pytest
from support.tiny import assert_close, in_float64, random_ids

import nextoken
from nextoken.checkpoint import open_checkpoint
from nextoken.probes import attribution
from nextoken.quant.stages import stages

UNUSUAL = ["olmo2", "gemma2", "gemma4", "gemma4-keys-as-values"]
IDS = random_ids(40)


@pytest.mark.parametrize("case", UNUSUAL[:3])
def test_taps_agree_between_back_ends_and_change_no_logit(written, case):
    model, reference = (nextoken.load(written(case), backend=backend) for backend in ("cpu", "reference"))
    fast, plain = model.trace(IDS, taps=["*"]), reference.trace(IDS, taps=["*"])
    for name in model.engine.editor.hooks:
        np.testing.assert_allclose(fast[name], plain[name], rtol=2e-3, atol=2e-3, err_msg=name)
    np.testing.assert_array_equal(fast.logits, model.logits(IDS))


@pytest.mark.parametrize(("case", "hooks"), [("olmo2", "blocks.0.attn.*"), ("gemma4", "blocks.2.*")])
def test_each_patch_takes_effect_as_on_the_reference(written, case, hooks):
    fast, plain = (nextoken.load(written(case), backend=backend) for backend in ("cpu", "reference"))
    before = fast.predict(IDS[:9]).logits
    for name in fast.engine.editor.match([hooks]):
        patches = {name: lambda value, positions: value * np.linspace(0.2, 0.9, value.shape[-1])}
        after = fast.predict(IDS[:9], patches=patches).logits
        assert not np.array_equal(after, before), name
        assert_close(after[None], plain.predict(IDS[:9], patches=patches).logits[None])


@pytest.mark.parametrize("case", UNUSUAL)
def test_the_parts_of_a_logit_difference_add_up(written, case):
    model = nextoken.load(written(case))
    trace = model.trace(IDS, attribution.TAPS)
    *parts, rounding = model.why(trace, 5, 6).parts
    assert sum(part.value for part in parts) == pytest.approx(trace.logits[-1, 5] - trace.logits[-1, 6], abs=1e-4)
    assert abs(rounding.value) < 1e-4
    assert len({part.label for part in parts}) == len(parts)
    assert sum(part.kind == "head" for part in parts) == 6 * len(model.architecture.blocks)
    assert model.weights["W_E"].shape == (258, 60)


def test_a_logit_at_the_cap_cannot_be_split(written):
    patches = {"ln_final.hook_normalized": lambda value, positions: value * 100}
    with pytest.raises(nextoken.NextokenError, match="soft cap"):
        nextoken.load(written("gemma2")).why(IDS, patches=patches)


@pytest.mark.parametrize("case", UNUSUAL[:3])
def test_the_lens_is_transformers_head_on_each_hidden_state(written, case):
    import torch

    original = in_float64(written(case))
    with torch.no_grad():
        run = original(torch.tensor([IDS]), output_hidden_states=True)
        logits = original.lm_head(original.model.norm(torch.stack(run.hidden_states[:-1])[:, 0, -1]))
    if cap := getattr(original.config, "final_logit_softcapping", None):
        logits = cap * torch.tanh(logits / cap)
    assert_close(nextoken.load(written(case)).lens(IDS).logits, torch.cat([logits, run.logits[0, -1:]]).numpy())


def test_a_sweep_over_layers_that_share_keys_equals_one_patched_run_for_each_cell(written):
    model, source = nextoken.load(written("gemma4")), [*IDS[:37], 7, *IDS[38:]]
    sweep = model.sweep(IDS, source, token=5, other=6)
    for layer in sweep.layers:
        name = f"blocks.{layer}.{sweep.hook}"
        copied = model.trace(source, taps=[name])[name]

        def patch(value, positions, row=copied[38]):
            value[38] = row
            return value

        logits = model.predict(IDS, patches={name: patch}).logits
        assert sweep.scores[layer, 38] == pytest.approx(logits[5] - logits[6], abs=1e-5)


def test_values_that_blocks_share_do_not_join_calibration_stages(written):
    every = list(stages(open_checkpoint(written("gemma4")).plan))
    assert len(every) == 1 + 3 * 5 + 1  # the blocks' embeddings, three sublayers in each block, and the head


@pytest.mark.parametrize("case", ["olmo2", "gemma4"])
def test_lossy_precisions_stay_near_exact(written, case):
    exact = nextoken.load(written(case)).logits(IDS)
    for precision, most in (("q8", 0.1), ("q4", 0.8)):
        error = np.linalg.norm(nextoken.load(written(case), precision).logits(IDS) - exact, axis=1)
        assert 0 < np.median(error / np.linalg.norm(exact, axis=1)) < most


@pytest.mark.parametrize(("case", "cause"), [("gemma2", "soft-capped attention"), ("gemma4", "per-layer embeddings")])
def test_cuda_names_what_it_has_no_kernel_for(written, case, cause):
    with pytest.raises(nextoken.OptionError, match=cause):
        nextoken.load(written(case), backend="cuda")
