"""Gradients at every hook and weight against torch's autograd: each dense family with random weights, and GPT-2."""

import pytest
from support import autograd
from support.families import CASES
from support.tiny import assert_close, in_float64, logits_of, random_ids, write_tiny

import nextoken

# The first case of each family, and those that have an operation which it lacks.
FIRSTS = {model_type: case for case, (model_type, _) in reversed(CASES.items())}
CHOSEN = {*FIRSTS.values(), "phi4-mini", "gemma4-keys-as-values"} - {"gemma3-multimodal", "gemma4-multimodal"}
COMPILED = {"gemma2", "gemma4", "olmo2", "phi4-mini", "pythia"}  # between them, they use every backward kernel


def assert_matches_autograd(models, source, ids, texts, folder):
    first, original, hooks = models[0], in_float64(source), {}
    for fused in (True, False):
        names = [name for name in first.hooks if (name in first.checkpoint.plan.named) == fused]
        logits, found = autograd.hook_gradients(first, ids, 5, None, names)
        assert_close(logits[None], logits_of(original, ids)[-1:])  # so torch has differentiated the right model
        hooks |= found
    for model in models:
        error, name = autograd.worst_error(model.gradients(ids, 5), {name: hooks[name] for name in first.hooks})
        assert error < 1e-3, name

    loss, weights = autograd.weight_gradients(original, texts, first, folder)
    for model in models:
        got = model.weight_gradients(texts)
        assert got.loss == pytest.approx(loss, rel=1e-4)
        # Gemma 4 stores one scale for each block, which is held here as a vector.
        got = {name: value * 0 + value.sum() if name.endswith(".scale.w") else value for name, value in got.items()}
        error, name = autograd.worst_error(got, weights)
        assert error < 1e-3, name


@pytest.mark.parametrize("case", sorted(CHOSEN))
def test_dense_families(tmp_path, case):
    folder = write_tiny(tmp_path / "model", CASES[case][0], **CASES[case][1])
    ids = random_ids(70)  # more than a page, and than any case's window
    backends = ["reference", "cpu"] if case in COMPILED else ["reference"]
    models = [nextoken.load(folder, backend=name, speculate=False, context=len(ids)) for name in backends]
    assert_matches_autograd(models, folder, ids, [ids, ids[3:9]], tmp_path / "gradients")


def test_gpt2(tmp_path):
    """Only a real vocabulary is long enough to show a careless sum in the head's backward matmul."""
    source = "openai-community/gpt2"
    model = nextoken.load(source, speculate=False)
    ids = model.encode("The Eiffel Tower is in")
    assert_matches_autograd([model], source, ids, [ids], tmp_path)
