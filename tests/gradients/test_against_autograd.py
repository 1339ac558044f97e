"""Gradients at every hook and weight against torch's autograd, for each dense family with random weights."""

import pytest
from support import autograd
from support.families import CASES
from support.tiny import assert_close, in_float64, logits_of, random_ids, write_tiny

import nextoken

IDS = random_ids(70)  # more than a page, and than any case's window


def passes(model):
    """The hooks that fused attention forms, and the others."""
    return [[name for name in model.hooks if (name in model.checkpoint.plan.named) == fused] for fused in (True, False)]


@pytest.mark.parametrize("case", CASES)
def test_every_hook_and_weight(tmp_path, case):
    folder = write_tiny(tmp_path / "model", CASES[case][0], **CASES[case][1])
    models = [nextoken.load(folder, backend=name, speculate=False, context=len(IDS)) for name in ("reference", "cpu")]
    original, hooks = in_float64(folder), {}
    for names in passes(models[0]):
        logits, found = autograd.hook_gradients(models[0], IDS, 5, None, names)
        assert_close(logits[None], logits_of(original, IDS)[-1:])
        hooks |= found
    hooks = {name: hooks[name] for name in models[0].hooks}
    texts = [IDS, IDS[3:9]]
    loss, weights = autograd.weight_gradients(original, texts, models[0], tmp_path / "gradients")
    for model in models:
        error, name = autograd.worst_error(model.gradients(IDS, 5), hooks)
        assert error < 1e-3, name
        got = model.weight_gradients(texts)
        assert got.loss == pytest.approx(loss, rel=1e-4)
        # Gemma 4 stores one scale for each block, which is held here as a vector.
        got = {name: value * 0 + value.sum() if name.endswith(".scale.w") else value for name, value in got.items()}
        error, name = autograd.worst_error(got, weights)
        assert error < 1e-3, name
