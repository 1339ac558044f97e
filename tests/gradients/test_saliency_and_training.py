import runpy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from support import autograd
from support.cli import run_cli

import nextoken
from nextoken.errors import OptionError, PromptError
from nextoken.sampling import log_softmax

SENTENCE = "Explain RAG RAG is a retrieval method <eos>"


@pytest.fixture(scope="module")
def toy():
    return nextoken.load("toy", backend="reference")


def test_integrated_gradients_add_up():
    model = nextoken.load("HuggingFaceTB/SmolLM2-135M", threads=1, speculate=False)
    result, logits = model.saliency("Barack"), model.logits("Barack")[-1]
    assert result.text == model.decode([int(logits.argmax())])
    assert result.score == pytest.approx(log_softmax(logits).max(), abs=1e-3)
    assert result.parts.sum() == pytest.approx(result.score - result.baseline, rel=0.02)


def test_a_token_that_cannot_reach_the_last_has_no_part(toy):
    result = toy.saliency("Explain RAG is", "a", "is", {"*.attn.hook_z": nextoken.zero_head(0)})
    assert result.parts[:2].tolist() == [0, 0]
    assert result.parts[2] == pytest.approx(result.score - result.baseline, rel=0.02)


def test_the_command_and_the_notebook_show_the_parts(toy, capsys):
    wanted, arguments = toy.saliency("Explain RAG", "is"), ("saliency", "-m", "toy", "Explain RAG", "--token", "is")
    assert run_cli(capsys, *arguments, "--backend", "reference", "--json").json["parts"] == wanted.parts.tolist()
    assert f"{wanted.parts[0]:+.4f}" in run_cli(capsys, *arguments, "--backend", "reference").out
    page = replace(wanted, tokens=["<b>", "x"], text="<i>")._repr_html_()
    assert f"{wanted.parts[0]:+.3f}" in page
    assert "<b>" not in page
    assert "<i>" not in page


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_the_toy_matches_autograd(backend):
    """No other model has its post-norm blocks, or an epsilon outside the root."""
    model, ids = nextoken.load("toy", backend=backend), [0, 1, 2, 3]
    names = [name for name in model.hooks if name in model.checkpoint.plan.named]
    _, wanted = autograd.hook_gradients(model, ids, 4, None, names)
    assert autograd.worst_error(model.gradients(ids, 4, taps=names), wanted)[0] < 1e-3


def test_a_step_of_descent_gives_a_moved_copy(toy):
    before = toy.weight_gradients([SENTENCE])
    assert before.loss == pytest.approx(-toy.score(SENTENCE).mean())
    copy = toy.descend(before, 1e-4)
    learned = [name for name in before if name != "W_pos"]
    fall = 1e-4 * sum(np.square(before[name]).sum() for name in learned)
    assert before.loss - copy.weight_gradients([SENTENCE]).loss == pytest.approx(fall, rel=0.05)
    np.testing.assert_array_equal(copy.weights["W_pos"], toy.weights["W_pos"])
    assert toy.weight_gradients([SENTENCE]).loss == before.loss


def test_bad_training_input_is_refused(toy):
    for texts in (SENTENCE, [], ["RAG"]):
        with pytest.raises(PromptError):
            toy.weight_gradients(texts)
    for rate in (0, -1, float("nan"), "0.1", 1e300):
        with pytest.raises(OptionError, match="learning_rate"):
            toy.descend(toy.weight_gradients([SENTENCE]), rate)


def test_the_example_teaches_the_toy_its_sentence(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples/train_the_toy.py"))
    first, *_, last = capsys.readouterr().out.splitlines()
    assert "retrieval method" not in first
    assert last.endswith("it says: RAG is a retrieval method")
